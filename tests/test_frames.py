"""Data frames: names, categories, and columns matched by name wherever data goes."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_trees_close

import jaxem
from jaxem.core.convert import names_for, to_matrix
from jaxem.families import (
    Bernoulli,
    Categorical,
    Gaussian,
    LinearRegression,
    Poisson,
    Product,
    Union,
    predict_responses,
)

RNG = np.random.default_rng(0)
GROUP = np.arange(120) % 2
CITIES = np.array(["Lima", "Oslo", "Pune"])
CODES = np.column_stack(
    [
        RNG.normal(4 * GROUP),
        np.where(RNG.random(120) < 0.3, RNG.integers(3, size=120), 2 * GROUP),
        RNG.random(120) < 0.2 + 0.6 * GROUP,
        RNG.normal(-3 * GROUP),
    ]
)
FRAME = pd.DataFrame(CODES, columns=["age", "city", "member", "size"]).astype({"member": bool})
FRAME["city"] = CITIES[CODES[:, 1].astype(int)]
NUMBERS = FRAME[["age", "size"]]


def mixed(numbers=("age", "size"), city="city", member="member", n_categories=None):
    parts = {"body": (Gaussian(), numbers), "home": (Categorical(n_categories), city)}
    return jaxem.Mixture(Product(**parts, club=(Bernoulli(), member)), 2)


def polars(frame):
    return pl.DataFrame({name: column.tolist() for name, column in frame.items()})


@pytest.fixture(scope="module")
def fit():
    return jaxem.fit(mixed(), FRAME, init=GROUP)


@pytest.fixture(scope="module")
def gmm():
    return jaxem.fit(jaxem.GMM(2), NUMBERS, init=GROUP)


FORMS = {
    "pandas text": lambda f: f,
    "pandas objects": lambda f: f.astype(object),
    "pandas nullable": lambda f: f.convert_dtypes(),
    "pandas categorical": lambda f: f.astype({"city": "category"}),
    "polars text": polars,
    "polars categorical": lambda f: polars(f).cast({"city": pl.Categorical}),
    "polars enum": lambda f: polars(f).cast({"city": pl.Enum(CITIES.tolist())}),
}


def test_labels_and_names_give_the_fit_of_codes_and_positions(fit):
    plain = jaxem.fit(mixed([0, 3], 1, 2, 3), CODES, init=GROUP)
    assert_trees_close(fit.params, plain.params, rtol=1e-12)
    assert fit.bic == pytest.approx(plain.bic) and fit.categories == {"city": tuple(CITIES)}
    for same in (FRAME, CODES, FRAME.to_numpy(), FRAME.to_records(index=False)[[*FRAME][::-1]]):
        np.testing.assert_allclose(fit.log_prob(same), plain.log_prob(CODES), rtol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_column_reads_alike(form):
    pl.Series(
        ["Quito", "Pune"], dtype=pl.Categorical
    )  # Another column's categories must not count.
    data = FORMS[form](FRAME)
    x, names = to_matrix(data, names_for([mixed()], data))
    np.testing.assert_array_equal(x, CODES)
    assert names == tuple(FRAME)
    holes = FRAME.astype(object).where(np.arange(120)[:, None] != np.arange(4), None)
    expected = np.where(holes.isna(), np.nan, CODES)
    np.testing.assert_array_equal(to_matrix(FORMS[form](holes), names)[0], expected)


def test_categories_are_matched_by_label_in_any_order_or_subset(fit):
    some = (FRAME["city"] != "Lima").to_numpy()
    other = pd.CategoricalDtype(["unused", "Pune", "Oslo"])
    rows = FRAME[some].astype({"city": other}).assign(extra="text").iloc[:, ::-1]
    for data in (rows, polars(rows).cast({"city": pl.Enum(["Pune", "Oslo"])})):
        np.testing.assert_array_equal(fit.log_prob(data), fit.log_prob(CODES[some]))
    with pytest.raises(ValueError, match=r"'city' is 'Quito' in row 1, .*'Lima', 'Oslo', 'Pune'"):
        fit.predict(FRAME[:2].assign(city=["Oslo", "Quito"]))
    with pytest.raises(ValueError, match=r"'city' is 0 in row 0, which is not among"):
        fit.predict(FRAME.assign(city=0))


def test_declared_categories_keep_their_order_and_any_label_works():
    data = pd.DataFrame(
        {
            "band": pd.cut(FRAME["age"], [-9, 2, 9]),
            "stars": pd.Categorical(CODES[:, 1].astype(int) + 1, [3, 2, 1, 5]),
            "member": FRAME["member"],
        }
    )
    fit = jaxem.fit(jaxem.Mixture(Categorical(), 1), data)
    assert fit.categories == {
        "band": ("(-9, 2]", "(2, 9]"),
        "stars": (3, 2, 1, 5),
        "member": (False, True),
    }
    shares = data["stars"].value_counts(normalize=True, sort=False)
    np.testing.assert_allclose(fit.params["probs"][0, 1], shares, atol=1e-12)
    np.testing.assert_array_equal(fit.log_prob(data.astype({"stars": float})), fit.log_prob(data))
    with pytest.raises(TypeError, match=r"'stars' has the categories .* those or their codes"):
        fit.log_prob([[0, 1, 0]])
    labelled = fit.to_frame([[0, 1, 0], [1, np.nan, 1]], "polars")
    assert labelled.rows() == [("(-9, 2]", 2, False), ("(2, 9]", None, True)]
    assert np.isfinite(fit.log_prob(labelled)).all()
    with pytest.raises(ValueError, match=r"'band' is 2 in row 0, .* codes 0 to 1"):
        fit.to_frame([[2, 0, 0]])


def test_a_series_is_one_named_column():
    data = FRAME["city"]
    names = names_for([jaxem.Mixture(Categorical(), 1)], data)
    np.testing.assert_array_equal(to_matrix(pl.Series("other", ["Pune"]), names)[0], [[2]])
    assert to_matrix(FRAME["age"])[1] == ("age",) and to_matrix(pd.Series([1.0]))[1] is None


def test_float32_stays_beside_booleans_and_categories():
    data = FRAME.astype({"age": np.float32, "size": np.float32})
    assert to_matrix(data, names_for([mixed()], data))[0].dtype == np.float32
    assert to_matrix(FRAME[["member"]])[0].dtype == np.float64


CATEGORICAL = FRAME.astype({"city": "category"})
LATENT_CLASSES = jaxem.Mixture(Categorical(), 2)
REFUSED = [
    (jaxem.GMM(2), FRAME, "column 'city' is text in row 0"),
    (jaxem.GMM(2), CATEGORICAL, "column 'city' is categorical, but GMM"),
    (jaxem.KDE(), pd.Series([1, 2, 5], dtype="category", name="n"), "'n' is categorical"),
    (jaxem.KMeans(2), FORMS["polars enum"](FRAME), "column 'city' is categorical"),
    (mixed(["age", "city"], "size"), FRAME, "column 'city' is text"),
    (mixed(member="city", city="member"), CATEGORICAL, "column 'city' is categorical"),
    (jaxem.Mixture(Union(Categorical(3), Poisson())), FRAME[["city"]], "'city' is text"),
    (jaxem.MixtureOfExperts(Categorical(), 2, covariates="city"), FRAME, "'city' is text"),
    (mixed(["age", "sise"]), FRAME, "no column 'sise'; the data has .'age', 'city'"),
    (mixed("age"), FRAME, r"columns \['size'\] are in no part"),
    (mixed(["age", 0, "size"]), FRAME, "has a column twice"),
    (mixed(), CODES, "'age' is chosen by name, but the data has no names"),
    (mixed(n_categories=2), FRAME, "'city' has 3 categories, .* n_categories is 2"),
    (LATENT_CLASSES, CODES[:, 1:3], "for columns of codes, give n_categories"),
    (LATENT_CLASSES, pd.DataFrame({"id": map(str, range(10_001))}), "'id' has 10,001 categories"),
    (jaxem.GMM(2), NUMBERS.set_axis([1, "1"], axis=1), "more than one column '1'"),
    (jaxem.GMM(2), NUMBERS.astype(pd.SparseDtype(float)), "column 'age' is sparse"),
    (jaxem.GMM(2), NUMBERS.assign(day=pd.Timestamp(0)), "'day' is not a real number in row 0"),
    (jaxem.GMM(2), polars(NUMBERS).lazy(), r"call \.collect"),
]


@pytest.mark.parametrize(("model", "data", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_unusable_columns_are_named(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxem.fit(model, data)


def test_select_refuses_categories_that_any_model_takes_as_numbers():
    with pytest.raises(TypeError, match="'city' is categorical, but GMM"):
        jaxem.select([mixed(), jaxem.GMM(2)], CATEGORICAL)


def test_a_column_may_be_named_like_a_method():
    data = NUMBERS.set_axis(["toarray", "to_frame"], axis=1)
    assert to_matrix(data)[1] == ("toarray", "to_frame")


def test_reordered_columns_are_matched_wherever_data_goes(gmm):
    swapped = NUMBERS[["size", "age"]]
    assert float(jaxem.elbo(gmm.model, gmm.params, swapped)) == pytest.approx(gmm.log_likelihood)
    again = jaxem.fit(jaxem.GMM(2), swapped, init=gmm, tol=1.0)
    assert again.names == gmm.names and again.history[0] == pytest.approx(gmm.log_likelihood)
    centres = gmm.to_frame(gmm.params["mean"])[["size", "age"]]
    assert_trees_close(jaxem.fit(jaxem.GMM(2), NUMBERS, init=centres).params, gmm.params, rtol=1e-4)
    np.testing.assert_array_equal(
        gmm.marginal("size").log_prob(swapped), gmm.marginal(1).log_prob(CODES[:, 3])
    )


@pytest.mark.slow
def test_analyses_take_labelled_and_reordered_frames(fit):
    reordered = FRAME.iloc[:, ::-1]
    errors = jaxem.standard_errors(fit, reordered)
    assert_trees_close(errors, jaxem.standard_errors(fit, CODES), rtol=1e-9)
    assert float(jaxem.elbo(fit.model, fit.params, reordered)) == pytest.approx(fit.log_likelihood)
    ran = jaxem.run(fit.model, fit.params, reordered, max_iter=1)
    assert float(ran.objective) == pytest.approx(fit.log_likelihood)
    refitted = jaxem.fit(fit.model, reordered, init=GROUP)
    assert_trees_close(refitted.params, fit.params, rtol=1e-9)
    models = [jaxem.Mixture(mixed().family, k) for k in (1, 2)]
    assert jaxem.select(models, FRAME, "cv", folds=2, n_init=1).best.model.n_components == 2
    assert jaxem.likelihood_ratio_test(*models, FRAME, n_boot=2).p_value == pytest.approx(1 / 3)


@pytest.mark.slow
def test_experts_choose_columns_by_name():
    options = {"init": GROUP, "tol": 1e-3}
    data, codes = FRAME[["city", "size", "age"]], CODES[:, [1, 3, 0]]
    by_name = jaxem.MixtureOfExperts(Categorical(), 2, covariates="age", columns="city")
    by_place = jaxem.MixtureOfExperts(Categorical(3), 2, covariates=2, columns=0)
    fit = jaxem.fit(by_name, data, **options)
    assert_trees_close(fit.params, jaxem.fit(by_place, codes, **options).params, rtol=1e-9)
    np.testing.assert_array_equal(fit.predict(FRAME), fit.predict(codes))
    assert "gate[age]" in str(fit) and "probs[city=Oslo]" in str(fit)


def test_covariates_are_matched_by_name():
    data = FRAME[["age", "member", "size"]]
    fit = jaxem.fit(jaxem.Mixture(LinearRegression(), 1), data)
    design = np.column_stack([np.ones(120), CODES[:, [0, 2]]])
    expected = design @ np.linalg.lstsq(design, CODES[:, 3])[0]
    np.testing.assert_allclose(predict_responses(fit, FRAME[["member", "age"]]), expected)
    assert "coefficients[intercept]  coefficients[age]" in str(fit)


@pytest.mark.slow
def test_cross_validation_holds_out_whole_sequences_of_labels():
    parts = [FRAME[["city"]][start : start + 40] for start in (0, 40, 80)]
    model, weights = jaxem.HMM(Categorical(), 1), [1.5, 1, 1]
    found = jaxem.select([model], FRAME[["city"]], "cv", folds=3, lengths=[40] * 3, weights=weights)
    counts = np.array(
        [w * p["city"].value_counts()[CITIES] for w, p in zip(weights, parts, strict=True)]
    )
    others = counts.sum(axis=0) - counts
    expected = -2 * (counts * np.log(others / others.sum(axis=1, keepdims=True))).sum()
    assert found.table["cv"] == [pytest.approx(expected)]
    with pytest.raises(ValueError, match="5 folds need at least 5 sequences, not 3"):
        jaxem.select([model], parts, "cv")
