"""PCA and PPCA, against an SVD, scikit-learn's figures and the closed form."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_trees_close, count_compilations
from scipy.stats import multivariate_normal

import jaxem
from jaxem import PCA, PPCA
from jaxem.models import spectrum


def signal(n=200, d=6, rank=3, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(rank, d)) * 0.7 ** np.arange(rank)[:, None]
    return rng.normal(size=(n, rank)) @ loadings + noise * rng.normal(size=(n, d)) + np.arange(d)


def with_holes(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.15, np.nan, x)


def assert_matches_svd(fit, x, rtol=1e-8):
    x = np.asarray(x, float)
    centred = x - x[0] - (x - x[0]).mean(axis=0)
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    k, params = len(fit.params["components"]), fit.params
    np.testing.assert_allclose(params["explained_variance"], sizes[:k] ** 2 / (len(x) - 1), rtol)
    ratios = sizes[:k] ** 2 / (sizes**2).sum()
    np.testing.assert_allclose(params["explained_variance_ratio"], ratios, rtol)
    axes = axes[:k] * np.sign(axes[np.arange(k), np.abs(axes[:k]).argmax(axis=1)])[:, None]
    np.testing.assert_allclose(params["components"], axes, atol=100 * rtol)


@pytest.mark.parametrize("name", ["raw", "standardised", "raw_with_quality"])
def test_wine(load, references, name):
    x, expected = load("wine_red.csv", 11 + ("quality" in name)), references["wine_pca"][name]
    params = jaxem.fit(PCA(), x if "raw" in name else x / x.std(axis=0)).params
    for key in ("explained_variance", "explained_variance_ratio"):
        np.testing.assert_allclose(params[key], expected[key], rtol=1e-9)
    np.testing.assert_allclose(params["components"][:2], expected["first_two_components"], 0, 1e-10)


@pytest.mark.parametrize("shape", [(20_000, 5), (30, 400), (700, 600), (600, 700)])
@pytest.mark.parametrize("wanted", [3, 0.9])
def test_every_shape_matches_an_svd(shape, wanted):
    x = signal(*shape, rank=5)
    with count_compilations() as compilations:
        fit = jaxem.fit(PCA(wanted), x)
    assert_matches_svd(fit, x)
    assert not compilations
    if wanted == 0.9:
        ratios = fit.params["explained_variance_ratio"]
        assert ratios[:-1].sum() < 0.9 <= ratios.sum()


@pytest.mark.parametrize("wanted", [4, 0.3])
def test_large_data_needs_only_vectors_even_with_a_flat_spectrum(monkeypatch, wanted):
    monkeypatch.setattr(spectrum, "_LARGEST_SIDE", 10)
    monkeypatch.setattr(spectrum, "_directly", None)
    x = signal(300, 320, rank=25, noise=1.5)
    assert_matches_svd(jaxem.fit(PCA(wanted), x), x)


def test_large_data_keeps_its_faint_components_and_its_rank(monkeypatch):
    monkeypatch.setattr(spectrum, "_LARGEST_SIDE", 10)
    monkeypatch.setattr(spectrum, "_directly", None)
    x = signal(300, 320, rank=5) + 1e8 * signal(300, 320, rank=1, noise=0, seed=1)
    assert_matches_svd(jaxem.fit(PCA(4), x), x, rtol=1e-6)
    params = jaxem.fit(PCA(5), signal(300, 320, noise=0)).params
    assert (params["whitening"] > 0).tolist() == [True] * 3 + [False] * 2
    np.testing.assert_allclose(params["components"] @ params["components"].T, np.eye(5), atol=1e-12)


def test_wide_data_builds_no_matrix_of_columns_by_columns():
    x = signal(20, 20_000)
    tracemalloc.start()
    jaxem.fit(PCA(3), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * x.nbytes


@pytest.mark.parametrize("shape", [(10_000, 4), (20, 50)])
def test_small_components_survive_offsets_float32_and_large_ones(shape):
    rng = np.random.default_rng(0)
    axes, z = np.linalg.qr(rng.normal(size=(shape[1], 4)))[0].T, rng.normal(size=(shape[0], 4))
    x = z * [3, 1, 0.3, 0.01] @ axes
    for data in (x + 1.7e9, (x + 1e3).astype(np.float32), z * [1e8, 1e4, 3, 1] @ axes):
        assert_matches_svd(jaxem.fit(PCA(4), data), data, rtol=1e-6)


def test_a_heavy_row_that_the_summary_missed_costs_no_digits():
    x, weights = signal(50_000), np.ones(50_000)
    x[:3] += 1e7
    weights[:3] = 1e30
    found = jaxem.fit(PCA(2), x, weights=weights).params["explained_variance"]
    expected = np.linalg.eigvalsh(np.cov(x[:3].T, ddof=0))[:-3:-1]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(200, 6), (20, 50)])
def test_weights_are_counts_and_frames_are_arrays(shape):
    x = signal(*shape)
    counts = np.arange(len(x)) % 4
    weighted = jaxem.fit(PCA(3), pd.DataFrame(x), weights=counts)
    repeated = jaxem.fit(PCA(3), x.repeat(counts, axis=0))
    assert_trees_close(weighted.params, repeated.params, atol=1e-10)
    assert weighted.bic == pytest.approx(repeated.bic, rel=1e-12)


def test_signs_do_not_depend_on_row_order_where_entries_tie():
    x, rng = signal(d=2), np.random.default_rng(0)
    x /= x.std(axis=0)
    found = [jaxem.fit(PCA(2), rng.permutation(x)).params["components"] for _ in range(20)]
    assert np.ptp(found, axis=0).max() < 1e-12


@pytest.mark.parametrize("x", [np.tile(np.eye(5), (7, 1)), signal(noise=0), signal(8, 20)])
def test_tied_and_null_axes_do_not_depend_on_row_order(x):
    rng = np.random.default_rng(0)
    found = [jaxem.fit(PCA(), rng.permutation(x)).params for _ in range(5)]
    assert np.ptp([params["components"] for params in found], axis=0).max() < 1e-9
    covariance = np.cov(found[0]["components"] @ x.T)
    np.testing.assert_allclose(covariance, np.diag(found[0]["explained_variance"]), atol=1e-12)


@pytest.mark.parametrize(("dtype", "offset"), [(float, 0), (float, 1.7e9), (np.float32, 100)])
def test_whitening_respects_rank(dtype, offset):
    x = (signal(noise=0) + offset).astype(dtype)
    fit = jaxem.fit(PCA(whiten=True), x)
    z = fit.transform(x)
    assert z.dtype == dtype
    np.testing.assert_allclose(np.cov(z.T), np.diag([1, 1, 1, 0, 0, 0]), atol=1e-5)
    np.testing.assert_allclose(fit.inverse_transform(z) - offset, x - offset, atol=1e-4)


@pytest.mark.slow
def test_whitening_respects_rank_with_missing_cells():
    x = signal(noise=0)
    z = jaxem.fit(PCA(whiten=True), with_holes(x)).transform(x)
    np.testing.assert_allclose(z.std(axis=0, ddof=1), [1, 1, 1, 0, 0, 0], atol=0.02)


def test_transform_projects_and_the_density_is_the_closed_form():
    x = signal()
    fit = jaxem.fit(PCA(2), x)
    axes, mean = fit.params["components"], x.mean(axis=0)
    np.testing.assert_allclose(z := fit.transform(x), (x - mean) @ axes.T, atol=1e-12)
    np.testing.assert_allclose(fit.inverse_transform(z), z @ axes + mean)
    values, vectors = np.linalg.eigh(np.cov(x.T, ddof=0))
    values[:4] = values[:4].mean()
    expected = multivariate_normal(mean, vectors * values @ vectors.T).logpdf(x)
    np.testing.assert_allclose(fit.log_prob(x), expected)
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=1e-12)
    assert fit.n_params == 6 + 11 + 1
    with pytest.raises(ValueError, match="has 2 components, but z has shape"):
        fit.inverse_transform(x)


@pytest.mark.parametrize("shape", [(3000, 6), (40, 300)])
def test_a_stream_is_decomposed_over_all_its_rows(monkeypatch, shape):
    monkeypatch.setattr("jaxem.core.outline.STAND_IN_CELLS", 1000)
    x = signal(*shape)
    assert_matches_svd(jaxem.fit(PCA(3), lambda: iter(np.array_split(x, 7))), x)


def test_the_engines_passes_are_exact_too_however_flat_the_spectrum():
    x = (signal(noise=100) + 1e4).astype(np.float32)
    fit = jaxem.fit(PCA(3), x, init={"loadings": np.eye(6, 3)})
    assert fit.history[0] < fit.history[1] == pytest.approx(fit.objective, rel=1e-7)
    assert_matches_svd(fit, x, rtol=1e-7)


def test_ppca_by_em_reaches_the_closed_form_from_a_random_start():
    x = signal()
    direct, start = jaxem.fit(PCA(3), x), PPCA(3).init(jax.random.key(0), x)
    fit = jaxem.fit(PPCA(3), x, init=start, tol=1e-14, algorithm="em")
    assert fit.history[0] < fit.history[-1] - 100
    assert fit.log_likelihood == pytest.approx(direct.log_likelihood, rel=1e-12)
    assert_trees_close(fit.params, {name: direct.params[name] for name in fit.params}, atol=1e-5)


@pytest.mark.slow
def test_missing_cells_are_fitted_by_em_and_imputed_before_projecting():
    x = signal(noise=0.01)
    holed = with_holes(x)
    fit, whole = jaxem.fit(PCA(3), holed), jaxem.fit(PCA(3), x)
    assert fit.n_iter > 2
    np.testing.assert_allclose(fit.params["components"], whole.params["components"], atol=0.03)
    assert np.median(np.abs(fit.impute(holed) - x)[np.isnan(holed)]) < 0.03
    np.testing.assert_allclose(fit.transform(holed), fit.transform(fit.impute(holed)), atol=1e-10)


@pytest.mark.slow
def test_a_share_with_missing_cells_keeps_the_fewest_that_reach_it():
    x = with_holes(signal())
    fit = jaxem.fit(PCA(0.85), x)
    ratios = fit.params["explained_variance_ratio"]
    assert ratios[:-1].sum() < 0.85 <= ratios.sum()
    assert fit.log_likelihood == pytest.approx(fit.log_prob(x).sum())


@pytest.mark.slow
def test_every_component_with_missing_cells_is_the_saturated_gaussian(load, references):
    expected = references["airquality_missing"]
    fit = jaxem.fit(PCA(), load("airquality.csv", 4))
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-5)
    assert fit.n_params == expected["n_params"]
    variances = np.linalg.eigvalsh(expected["covariance"])[::-1] * 153 / 152
    np.testing.assert_allclose(fit.params["explained_variance"], variances, rtol=1e-4)


@pytest.mark.slow
def test_the_standard_error_of_a_variance_is_andersons():
    x = signal()
    fit = jaxem.fit(PCA(2), x)
    expected = fit.params["explained_variance"] * np.sqrt(2 / len(x))
    with pytest.warns(jaxem.StandardErrorWarning, match="not identified: loadings"):
        errors = jaxem.standard_errors(fit, x)
    np.testing.assert_allclose(errors["explained_variance"], expected, 1e-4)


def test_select_finds_the_rank():
    best = jaxem.select([PCA(k) for k in range(1, 6)], signal(noise=0.1)).best
    assert best.model.n_factors == 3


@pytest.mark.slow
@pytest.mark.parametrize(("model", "damage"), [(PCA(2), np.asarray), (PPCA(2), with_holes)])
def test_check_model(model, damage):
    jaxem.testing.check_model(model, damage(signal()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PCA(0), ValueError, "at least 1"),
        (lambda: PCA(1.0), ValueError, "share between 0 and 1"),
        (lambda: PCA(True), TypeError, "whole number"),
        (lambda: PCA(2, whiten="no"), TypeError, "whiten must be"),
        (lambda: PPCA(0.9), TypeError, "whole number"),
        (lambda: jaxem.fit(PCA(7), signal()), ValueError, "ask for at most 6"),
        (lambda: jaxem.fit(PCA(4), signal(3)), ValueError, "ask for at most 3"),
        (lambda: jaxem.fit(PCA(), with_holes(signal(500, 500))), ValueError, "room for 366"),
        (lambda: jaxem.fit(PCA(1), np.full((9, 2), 0.1)), ValueError, "every column is constant"),
        (lambda: jaxem.fit(PCA(1), signal(), labels=[0] * 200), TypeError, "discrete latent"),
        (lambda: jaxem.fit(PPCA(1), signal(), init=[0] * 200), TypeError, "discrete latent"),
        (lambda: jaxem.fit(PPCA(1), signal(), init={"noise_variance": -1}), ValueError, "positive"),
        (lambda: jaxem.fit(PPCA(1), signal(), init={"mean": [0]}), ValueError, "has shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
