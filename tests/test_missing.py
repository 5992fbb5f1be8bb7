"""Missing cells: the observed-data likelihood is maximised exactly."""

import numpy as np
import pytest
from helpers import assert_local_maximum, log_joint, log_likelihood, matrices
from scipy.special import logsumexp, softmax

import jaxem


def with_holes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 4)) + 5 * (np.arange(300) % 2)[:, None]
    x[rng.random(x.shape) < 0.25] = np.nan
    x[0] = np.nan
    return x


def test_airquality_matches_its_reference(references, load):
    expected, fit = (
        references["airquality_missing"],
        jaxem.fit(jaxem.GMM(1), load("airquality.csv", 4)),
    )
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-6, rel=0)
    np.testing.assert_allclose(fit.params["mean"][0], expected["mean"], rtol=1e-5)
    np.testing.assert_allclose(fit.params["covariance"][0], expected["covariance"], rtol=1e-3)
    assert fit.n_params == expected["n_params"] and fit.n_missing == 44


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_fitting_scoring_and_imputing_match_the_textbook(kind):
    x = with_holes()
    fit = jaxem.fit(jaxem.GMM(2, kind), x, tol=1e-13, n_init=4)
    joint = log_joint(fit.params, x)
    np.testing.assert_allclose(fit.log_prob(x), logsumexp(joint, axis=1), atol=1e-10)
    assert_local_maximum(lambda p: log_likelihood(p, x), fit.params, list(fit.params), n_trials=6)

    filled, variance = fit.impute(x, return_variance=True)
    np.testing.assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
    assert not variance[~np.isnan(x)].any()
    for i in range(30):
        m, r, means, variances = np.isnan(x[i]), softmax(joint[i]), [], []
        for mean, cov in zip(fit.params["mean"], matrices(fit.params), strict=True):
            slope = np.linalg.solve(cov[~m][:, ~m], cov[~m][:, m]).T
            means.append(mean[m] + slope @ (x[i, ~m] - mean[~m]))
            variances.append(np.diag(cov[m][:, m] - slope @ cov[~m][:, m]))
        np.testing.assert_allclose(filled[i, m], r @ means, atol=1e-9)
        np.testing.assert_allclose(variance[i, m], r @ (variances + (means - r @ means) ** 2))


def test_float32_agrees_with_float64():
    x = (with_holes() + 1000).astype(np.float32)
    a, b = (jaxem.fit(jaxem.GMM(2), x, dtype=dtype, n_init=4) for dtype in ("f4", "f8"))
    assert a.log_likelihood == pytest.approx(b.log_likelihood, abs=0.01)
