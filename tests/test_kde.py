"""KDE against the formula, written out in float64."""

import numpy as np
import pytest
from helpers import assert_local_maximum, groups
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxem


def as_matrix(bandwidth, n_columns):
    return bandwidth if np.ndim(bandwidth) == 2 else np.diag(np.ones(n_columns) * bandwidth**2)


def log_kernels(queries, x, bandwidth):
    normal = multivariate_normal(cov=as_matrix(np.asarray(bandwidth), x.shape[1]))
    return normal.logpdf(queries[:, None].astype(float) - x[None])


def leave_one_out(x, w, bandwidth):
    others = w * (1 - np.eye(len(x)))
    return w @ logsumexp(log_kernels(x, x, bandwidth), b=others / others.sum(1)[:, None], axis=1)


@pytest.mark.parametrize(("key", "file"), [("faithful_eruptions", "faithful"), ("galaxies",) * 2])
def test_the_learned_bandwidth_matches_the_references(key, file, references, load):
    expected = references["bandwidths"][key]["loo_likelihood"]
    fit = jaxem.fit(jaxem.KDE(), load(f"{file}.csv", 1))
    assert fit.params["bandwidth"] == pytest.approx(expected["bandwidth"], rel=1e-4)
    assert fit.log_likelihood == pytest.approx(expected["loglik"])


@pytest.mark.parametrize(("kind", "n_params"), [("spherical", 1), ("diag", 2), ("full", 3)])
def test_em_maximises_the_weighted_leave_one_out_likelihood(kind, n_params):
    x, w = groups(gap=3.0)[0] @ [[1, 0.5], [0, 2]], np.arange(272) % 3
    fit = jaxem.fit(jaxem.KDE(covariance=kind), x, weights=w, tol=1e-13)
    name = "covariance" if kind == "full" else "bandwidth"
    params = {name: fit.params["bandwidth"][None], "weights": np.ones(1)}

    def objective(params):
        return leave_one_out(x[w > 0], w[w > 0], params[name][0])

    assert fit.log_likelihood == pytest.approx(objective(params)) and fit.n_params == n_params
    assert_local_maximum(objective, params, [name], n_trials=6)


@pytest.mark.parametrize("bandwidth", [0.2, [0.1, 0.5], [[0.05, 0.03], [0.03, 0.1]]], ids=str)
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-5), (np.float64, 1e-9)])
def test_densities_are_exact_in_the_far_tails(bandwidth, dtype, rtol):
    x = (groups()[0] + 1e4).astype(dtype)
    fit = jaxem.fit(jaxem.KDE(bandwidth), x)
    for reach in (0.1, 100):
        queries = (x + reach * groups(seed=1)[0]).astype(dtype)
        expected = logsumexp(log_kernels(queries, x, bandwidth), axis=1) - np.log(len(x))
        np.testing.assert_allclose(fit.log_prob(queries), expected, rtol=rtol)


def test_samples_add_the_kernel_to_the_data():
    x, kernel = groups(gap=3.0)[0], np.array([[2.0, -1.0], [-1.0, 1.0]])
    fit = jaxem.fit(jaxem.KDE(kernel), x)
    expected = np.cov(x.T, ddof=0) + kernel
    np.testing.assert_allclose(np.cov(fit.sample(40_000, seed=0).T), expected, atol=0.1)
    assert fit.n_iter == 0 and fit.log_likelihood == pytest.approx(
        leave_one_out(x, np.ones(272), kernel)
    )


def test_units_ties_copies_and_outliers_do_not_spoil_the_bandwidth():
    x = np.random.default_rng(0).normal(size=272)

    def learned(values):
        return jaxem.fit(jaxem.KDE(), values).params["bandwidth"][0]

    h = learned(x)
    assert learned(x * 1e-6) == pytest.approx(h * 1e-6, rel=1e-3)
    assert learned(np.r_[x[:-1], 99999]) == pytest.approx(h, rel=0.1)
    assert learned(np.repeat(x, 2)) == pytest.approx(h, rel=1e-3)
    assert 0.5 <= learned(np.round(3 * x)) < 2
    assert learned(np.r_[np.zeros(220), np.round(3 * x[:51]), 99999]) < 2


def test_one_row_needs_a_bandwidth():
    fit = jaxem.fit(jaxem.KDE(2.0), [5.0])
    assert fit.log_prob([5.0]) == pytest.approx(-np.log(2 * np.sqrt(2 * np.pi)))
    with pytest.raises(ValueError, match="2 distinct rows"):
        jaxem.fit(jaxem.KDE(), [5.0, 5.0])
