"""`fit(algorithm="online")` against batch EM, on rows that are sorted by cluster."""

import numpy as np
import pytest
from helpers import assert_trees_close, log_likelihood
from scale_cases import in_batches
from test_online import CENTRES, START, draw

import jaxem
from jaxem.core import outline, source
from jaxem.core.reading import read
from jaxem.fitting import batches

N = 2**16
SAMPLE = 1024


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """So that little data is far more than a start is found on."""
    monkeypatch.setattr(batches, "_SAMPLE_ROWS", SAMPLE)


@pytest.fixture(scope="module")
def rows():
    x, z = draw(N)
    return x[np.argsort(z, kind="stable")]


@pytest.fixture(scope="module")
def best(rows):
    return jaxem.fit(jaxem.GMM(3), rows, init=START).log_likelihood / N


def online(data, model=None, **options):
    options = {"init": START, "batch_size": SAMPLE, **options}
    return jaxem.fit(model or jaxem.GMM(3), data, algorithm="online", **options)


def test_one_pass_over_sorted_rows_is_enough(rows, best):
    fit = online(rows, init=None, n_init=2)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, rows), rel=1e-12)
    assert 0 < best - fit.log_likelihood / N < 1e-3
    assert (fit.converged, fit.n_passes, fit.n_iter, fit.n_observations) == (True, 2, 65, N)
    assert "not monotone" in str(fit) and "a full pass" in str(fit)
    assert (np.diff(fit.history) < 0).any()
    assert_trees_close(fit.params, online(rows, init=None, n_init=2).params, rtol=0)


def test_held_out_rows_save_the_second_pass(rows):
    held_out = draw(SAMPLE, seed=1)[0]
    with pytest.warns(jaxem.ConvergenceWarning):
        fit = online(rows, held_out=held_out, tol=0, max_iter=2)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, held_out), rel=1e-12)
    assert (fit.n_passes, fit.n_iter) == (2, 129) and "1,024 held-out rows" in str(fit)


def test_a_prior_counts_as_in_batch_em(rows):
    model, weights = jaxem.GMM(3, concentration=N), np.tile([1, 3], N // 2)
    fit, batch = (
        online(rows, model, weights=weights),
        jaxem.fit(model, rows, weights=weights, init=START),
    )
    np.testing.assert_allclose(fit.params["weights"], batch.params["weights"], atol=0.015)
    assert 0 < batch.objective - fit.objective < 1e-3 * weights.sum()


def test_a_small_component_survives_batches_that_lack_it():
    centres = CENTRES * [[1], [1], [10]]
    x, z = draw(N // 2, (0.5, 0.49, 0.01), centres)
    fit = online(x[np.argsort(z)], init=centres, batch_size=32)
    assert fit.params["weights"][2] == pytest.approx(np.mean(z == 2), rel=0.2)
    np.testing.assert_allclose(fit.params["covariance"][2], np.cov(x[z == 2].T), atol=0.5)


def test_mini_batch_kmeans(rows):
    fit = online(rows, jaxem.KMeans(3), init=CENTRES)
    assert 1 <= fit.inertia / jaxem.fit(jaxem.KMeans(3), rows, init=CENTRES).inertia < 1.001


@pytest.mark.slow
def test_sequences_sorted_by_regime():
    rng = np.random.default_rng(0)
    flips = rng.random((512, 32)) < np.where(np.arange(512) < 256, 0.02, 0.2)[:, None]
    x = (3 * (flips.cumsum(axis=1) % 2) + rng.normal(size=flips.shape))[..., None]
    model = jaxem.HMM(jaxem.families.Gaussian(), 2)
    fit = online(x, model, init=None, n_init=1)
    batch = jaxem.fit(model, x, init=fit)
    assert fit.n_iter == 17 and 0 < batch.log_likelihood - fit.log_likelihood < 1e-3 * x.size


@pytest.mark.slow
def test_factors_whose_fit_holds_more_than_the_m_step_gives():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(N, 6))
    fit, exact = online(x, jaxem.PCA(2), init=None), jaxem.fit(jaxem.PCA(2), x)
    assert 0 < exact.log_likelihood - fit.log_likelihood < 1e-3 * N
    np.testing.assert_allclose(fit.params["components"], exact.params["components"], atol=0.03)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("kind", ["function", "memmap"])
def test_a_stream_in_any_order(kind, is_sorted, rows, best, monkeypatch, tmp_path):
    monkeypatch.setattr(outline, "STAND_IN_CELLS", 0)
    monkeypatch.setattr(source, "CHUNK_CELLS", 2**14)
    monkeypatch.setattr(source, "MOST_CELLS_LOADED", N // 2)
    x = rows if is_sorted else np.random.default_rng(0).permutation(rows)
    np.save(tmp_path / "x.npy", x)
    fit = online(in_batches(x) if kind == "function" else np.load(tmp_path / "x.npy", "r"))
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, x), rel=1e-12)
    assert best - fit.log_likelihood / N < 0.002 and fit.converged
    assert ("not alike" in str(fit)) == is_sorted == (fit.n_iter < 65)


def test_batches_are_alike_unless_something_is_sorted():
    rng, n = np.random.default_rng(0), 2**14
    x, rare = rng.standard_t(2, (n, 3)), np.arange(n) < 8

    def alike(x, labels):
        return batches.are_alike(read(x), labels, n, 256)

    assert all(alike(rng.permutation(x), rng.permutation(rare)) for _ in range(20))
    assert not alike(x, rare)
    assert not alike(x * np.linspace(1, 2, n)[:, None], None)
    assert not alike(x + np.arange(n)[:, None] // 256 % 2 / 2, None)


def refilled(x, size=1000):
    return in_batches(x, size)()


def test_an_iterator_in_random_order(rows, best):
    fit = online(refilled(np.random.default_rng(0).permutation(rows)))
    assert best - log_likelihood(fit.params, rows) / N < 1e-3
    assert fit.n_passes == 1 and "held-out" in str(fit) and "misled" not in str(fit)


def test_a_sorted_iterator_falls_back_on_its_sample(rows, best, monkeypatch):
    monkeypatch.setattr(batches, "_SAMPLE_ROWS", 4 * SAMPLE)
    fit = online(refilled(rows), init=None, n_init=2)
    assert best - log_likelihood(fit.params, rows) / N < 0.02 and "misled" in str(fit)


def test_a_short_iterator_is_fitted_whole(rows):
    x = rows[:: N // SAMPLE]
    assert_trees_close(online(refilled(x, 100)).params, online(x).params, rtol=0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([]), {}, "gave no batch"),
        (iter([CENTRES, [[0, np.inf]]]), {}, "in batch 1, column 1 is infinite in row 0"),
        (iter([CENTRES]), {"weights": [1, 1, 1]}, "cannot carry weights"),
        (CENTRES, {"held_out": [1, 2]}, "in held_out, the fit has 2 columns"),
        (CENTRES, {"batch_size": 0}, "batch_size must be at least 1"),
        (CENTRES, {"anneal": [2]}, "anneal"),
        (CENTRES, {"model": jaxem.KDE()}, "needs every row"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        online(data, **options)


def test_batch_em_refuses_online_options():
    with pytest.raises(ValueError, match="need algorithm='online'"):
        jaxem.fit(jaxem.GMM(2), CENTRES, batch_size=2)
