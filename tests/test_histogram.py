"""Histogram against NumPy."""

import numpy as np
import pytest

import jaxem
from jaxem import Histogram
from jaxem.core.reading import read
from jaxem.testing import check_model

RNG = np.random.default_rng(0)
X = np.c_[RNG.gamma(2, size=300), RNG.integers(0, 4, 300)]
W = RNG.integers(0, 5, 300)


def bins_of(model, x, weights=None):
    return model.first_start(read(x, weights=weights), RNG).params["bins"]


@pytest.mark.parametrize(
    "rule", ["auto", "fd", "doane", "scott", "stone", "rice", "sturges", "sqrt"]
)
def test_the_rules_are_numpys_and_weights_are_counts(rule):
    whole = np.round(X[:, 0]).astype(int)
    for x, span in [(X[:, 0], None), (X[:, 0], (-1, 20)), (1e9 + X[:, 0], None), ([2.5], None)]:
        found = bins_of(Histogram(rule, range=span), x)[0]
        np.testing.assert_array_equal(found, np.histogram_bin_edges(x, rule, span))
    if rule != "stone":  # NumPy warns where that rule wants the most bins.
        expected = np.histogram_bin_edges(X[:, 0].repeat(W), rule)
        np.testing.assert_array_equal(bins_of(Histogram(rule), X[:, 0], W)[0], expected)
    assert np.diff(bins_of(Histogram(rule), whole)[0]).min() >= 0.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_density_matches_numpy_with_values_on_the_edges(dtype):
    x, edges = (np.round(4 * X[:, 0]) / 4).astype(dtype), [0, 0.5, 1, 2, 5, X[:, 0].max().round()]
    x = np.minimum(x, dtype(edges[-1]))
    fit = jaxem.fit(Histogram(edges), x, weights=W)
    expected = np.histogram(x, edges, weights=W, density=True)[0]
    found = np.exp(fit.log_prob([*edges, -0.01, 99]))
    np.testing.assert_allclose(found, [*expected, expected[-1], 0, 0], rtol=1e-6)
    assert fit.converged and fit.n_params == 4
    assert fit.log_likelihood == pytest.approx(W @ fit.log_prob(x), rel=1e-6)


def test_discrete_values_have_their_frequencies():
    fit = jaxem.fit(Histogram(), [3, 1, 3, 7, 3, 1.0])
    np.testing.assert_allclose(np.exp(fit.log_prob([1, 3, 7, 2, 3.5])), np.r_[2, 3, 1, 0, 0] / 6)
    assert set(fit.sample(200, seed=0).ravel()) == {1, 3, 7} and "values" in repr(fit)
    assert jaxem.fit(Histogram(), [4, 4]).log_likelihood == 0
    assert len(bins_of(Histogram(), np.arange(0, 3000, 10))[0]) < 20
    assert len(bins_of(Histogram(discrete=True), X[:, 0])[0]) == 300


def test_a_table_mixes_bins_and_values_and_samples_them():
    fit = jaxem.fit(Histogram(6, discrete=[False, True]), X)
    edges = [fit.params["bins"][0], np.arange(5) - 0.5]
    expected = np.histogramdd(X, edges)[0] / 300
    np.testing.assert_allclose(fit.params["probs"], expected)
    drawn = fit.sample(40_000, seed=0)
    np.testing.assert_allclose(np.histogramdd(drawn, edges)[0] / 40_000, expected, atol=0.006)
    within = (drawn[:, 0] - edges[0][0]) / np.diff(edges[0])[0] % 1
    assert within.var() == pytest.approx(1 / 12, rel=0.03)
    np.testing.assert_allclose(fit.marginal([1, 0]).params["probs"], expected.T)
    np.testing.assert_allclose(np.exp(fit.marginal(1).log_prob([0, 1, 2, 3])), expected.sum(0))


def test_whole_numbers_are_counts_for_each_column_or_else_edges():
    assert [len(b) for b in bins_of(Histogram([3, 5]), X)] == [4, 6]
    assert bins_of(Histogram([1, 2, 9]), [1.5, 3])[0].tolist() == [1, 2, 9]
    assert [len(b) for b in bins_of(Histogram([2, [0, 1, 2, 3]]), X)] == [3, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Histogram("best"), "one of 'auto'"),
        (lambda: Histogram(0), "at least 1"),
        (lambda: Histogram([0, 2, 1]), "increase"),
        (lambda: Histogram(3, discrete=True), "one or the other"),
        (lambda: jaxem.fit(Histogram(range=(0, 1)), [0.5, 2]), "2.0 in row 1, outside the range"),
        (lambda: jaxem.fit(Histogram([0, 1]), [0.5, 2]), "outside the bins"),
        (lambda: jaxem.fit(Histogram("fd"), np.r_[X[:, 0], 1e15]), "the limit is"),
        (lambda: jaxem.fit(Histogram(300), np.tile(X, 2)), "the limit is"),
        (lambda: jaxem.fit(Histogram(), 1e9 + X[:, 0], dtype="float32"), "cannot tell"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_it_passes_check_model():
    check_model(Histogram(), X)


def test_a_frames_labels_are_counted():
    frame = pytest.importorskip("pandas").DataFrame({"city": ["b", "a", "b", "b"]})
    fit = jaxem.fit(Histogram(), frame)
    np.testing.assert_allclose(np.exp(fit.log_prob(frame[1:3])), [0.25, 0.75])
