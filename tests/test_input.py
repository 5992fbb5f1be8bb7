"""Data as users have it gives the clean result, and bad input gets an error that names it."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_trees_close, groups
from scipy import sparse

import jaxem

X = np.round(10 * groups()[0]) + 50


def changed(row, column, value, dtype=float):
    x = X.astype(dtype)
    x[row, column] = value
    return x


FORMS = {
    "list": lambda x: x.tolist(),
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "uint8": lambda x: x.astype(np.uint8),
    "big-endian": lambda x: x.astype(">f8"),
    "object": lambda x: x.astype(object),
    "records": lambda x: np.rec.fromarrays(x.T),
    "jax": lambda x: jnp.asarray(x.astype(np.int32)),
    "pandas": lambda x: pd.DataFrame(x, columns=["a", "b"]).astype({"a": "Int64"}),
    "pandas without names": pd.DataFrame,
    "polars": lambda x: pl.DataFrame(x, schema=["a", "b"]).cast({"a": pl.Int16}),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_fit(form):
    clean, fit = jaxem.fit(jaxem.GMM(2), X), jaxem.fit(jaxem.GMM(2), FORMS[form](X))
    assert_trees_close(fit.params, clean.params, rtol=1e-12)
    np.testing.assert_allclose(fit.log_prob(FORMS[form](X)), clean.log_prob(X), rtol=1e-12)


def test_precision_follows_the_input():
    for x, dtype, expected in [
        (X.astype(np.float32), None, np.float32),
        (X.astype(np.float16), None, np.float32),
        (X + 1.7e9, np.float32, np.float32),
        (X.astype(np.float32), np.float64, np.float64),
    ]:
        fit = jaxem.fit(jaxem.GMM(2), x, dtype=dtype)
        assert fit.log_prob(x).dtype == fit.sample(2).dtype == expected
        assert fit.log_likelihood == pytest.approx(jaxem.fit(jaxem.GMM(2), X).log_likelihood, 1e-6)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_whose_squares_do_not_fit_is_widened(scale):
    fit = jaxem.fit(jaxem.KMeans(2), (X * scale).astype(np.float32))
    assert fit.inertia / scale**2 == pytest.approx(jaxem.fit(jaxem.KMeans(2), X).inertia, 1e-5)


@pytest.mark.parametrize("model", [jaxem.GMM(2), jaxem.KMeans(2), jaxem.KDE(1.0)], ids=repr)
def test_the_callers_arrays_are_neither_changed_nor_kept(model):
    x, w = X.copy(), np.ones(len(X))
    fit = jaxem.fit(model, x, weights=w)
    assert (x == X).all() and (w == 1).all()
    x[:], w[:] = 0, 5
    clean = jaxem.fit(model, X, weights=np.ones(len(X)))
    fit = pickle.loads(pickle.dumps(fit))
    assert fit.log_likelihood == clean.log_likelihood
    np.testing.assert_array_equal(fit.log_prob(X), clean.log_prob(X))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    fit = jaxem.fit(jaxem.GMM(2), frame)
    np.testing.assert_array_equal(fit.predict(frame[["b", "a"]]), fit.predict(X))
    assert "mean[a]" in str(fit)
    with pytest.raises(ValueError, match="column 'b' was in the fit"):
        fit.predict(frame.rename(columns={"b": "c"}))


def test_nulls_and_masks_are_missing_cells():
    x = changed(7, 1, np.nan)
    frame = pd.DataFrame(x, columns=["a", "b"]).astype("Int64")
    expected = jaxem.fit(jaxem.GMM(2), x).log_likelihood
    for data in (frame, np.ma.masked_array(X, np.isnan(x)), pl.DataFrame(x).fill_nan(None)):
        fit = jaxem.fit(jaxem.GMM(2), data)
        assert fit.log_likelihood == pytest.approx(expected) and "1 missing cell" in str(fit)


ONES = np.ones(len(X))
BAD = [
    ({"data": changed(17, 1, np.inf)}, "column 1 is infinite in row 17"),
    ({"data": pd.DataFrame(changed(3, 0, -np.inf), columns=["age", "b"])}, "'age' .* row 3"),
    ({"data": changed(4, 0, 1e200)}, "column 0 is too large .* row 4"),
    ({"data": X * 1e-170}, "varies by too little"),
    ({"data": changed(5, 1, "n/a", object)}, r"column 1 is text in row 5 \('n/a'\)"),
    ({"data": [[1, 2], [3, "4"]]}, "column 1 is text in row 1"),
    ({"data": pd.DataFrame({"a": [1, 2], "city": ["x", "y"]})}, "column 'city' is text in row 0"),
    ({"data": "data.csv"}, "array or a data frame, not str"),
    ({"data": X + 1j}, "real numbers"),
    ({"data": np.zeros(4, "datetime64[s]")}, "real numbers"),
    ({"data": sparse.eye(4)}, "sparse"),
    ({"data": X[:0]}, "empty"),
    ({"data": X[:, :0]}, "empty"),
    ({"data": X[None]}, r"shape \(1, 272, 2\)"),
    ({"data": [[1, 2], [3]]}, "same length"),
    ({"data": changed(slice(None), 1, np.nan)}, "column 1 is NaN in every row"),
    ({"data": changed(7, 1, np.nan), "model": jaxem.KMeans(2)}, "column 1 is NaN in row 7"),
    ({"data": changed(7, 1, np.nan), "model": jaxem.KDE()}, "column 1 is NaN in row 7"),
    ({"data": np.tile(X[:2], (300, 1)), "model": jaxem.GMM(3)}, "3 distinct rows.* only 2"),
    ({"weights": np.r_[1.0, np.zeros(271)]}, "2 distinct rows.* only 1"),
    ({"weights": np.r_[ONES[:9], -1, ONES[10:]]}, "weight of row 9 is -1"),
    ({"weights": np.r_[np.nan, ONES[1:]]}, "weight of row 0 is nan"),
    ({"weights": 0 * ONES}, "all weights are zero"),
    ({"weights": ONES[1:]}, r"shape \(271,\), but there are 272 rows"),
    ({"labels": 2 * ONES}, "labels is 2 in row 0"),
    ({"labels": ONES / 2}, "labels is 0.5 in row 0"),
    ({"init": 0 * ONES}, "no row to component 1"),
    ({"init": np.zeros((3, 2))}, r"shape \(3, 2\), but needs \(2, 2\)"),
    ({"init": {"means": X[:2]}}, "init has .'means'."),
    ({"init": {"weights": [0.5, 0.7]}}, "weights.* sum to 1"),
    ({"init": {"covariance": -np.ones((2, 2, 2))}}, "positive definite"),
    ({"tol": -1}, "tol must be"),
    ({"max_iter": 1.5}, "max_iter must be a whole number"),
    ({"n_init": 0}, "n_init must be at least 1"),
    ({"algorithm": "newton"}, "algorithm must be one of"),
    ({"dtype": int}, "float32 or float64"),
    ({"model": jaxem.GMM}, "the class GMM"),
    ({"model": jaxem.KDE([1, 2, 3])}, "for 2 columns"),
    ({"model": jaxem.GMM(2, fixed={"sd": 1})}, "cannot fix 'sd'"),
    ({"model": jaxem.GMM(2, fixed={"weights": [0.7, 0.7]})}, "sum to 1"),
    ({"model": jaxem.GMM(2, prior=jaxem.Prior(dof=0.5))}, "dof must be above 1"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxem.fit(**{"model": jaxem.GMM(2), "data": X} | arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxem.GMM(0), "at least 1"),
        (lambda: jaxem.KMeans(2.5), "whole number"),
        (lambda: jaxem.GMM(2, "round"), "covariance must be one of"),
        (lambda: jaxem.GMM(2, temperature=-1), "temperature"),
        (lambda: jaxem.KDE(0), "positive"),
        (lambda: jaxem.Mixture(jaxem.families.Gaussian, 2), "instance of a Family"),
    ],
)
def test_bad_models_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_prediction_checks_its_input():
    fit = jaxem.fit(jaxem.KMeans(2), X)
    for data, message in [
        (np.ones((4, 3)), "has 2 columns, but this data has 3"),
        (X[0], "1-D array is one column"),
        (changed(2, 0, np.inf), "infinite in row 2"),
        (changed(2, 0, np.nan), "NaN in row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(data)
