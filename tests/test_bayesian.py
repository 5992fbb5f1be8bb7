"""The variational mixture's covariance families and weight priors, and a GMM's absolute floor."""

import numpy as np
import pytest
from helpers import groups, matrices
from scipy.special import betaln, multigammaln

import jaxem

MEAN, KAPPA, DOF, ALPHA = np.array([50.0, 0.0]), 0.001, 4.0, 0.5
SCALE = np.diag([2.0, 3.0])


def wishart_evidence(n, dof, scale, scatter):
    """log ∫ Π N(xᵢ | 0, Σ) InverseWishart(Σ | dof, scale) dΣ, for n rows with this scatter."""
    scale, scatter = np.atleast_2d(scale, scatter)
    d = len(scale)
    total = multigammaln((dof + n) / 2, d) - multigammaln(dof / 2, d) - n * d / 2 * np.log(np.pi)
    log_dets = np.linalg.slogdet([scale, scale + scatter])[1]
    return total + dof / 2 * log_dets[0] - (dof + n) / 2 * log_dets[1]


@pytest.mark.parametrize(
    "kind, process", [("full", True), ("tied", False), ("diag", False), ("spherical", True)]
)
def test_the_elbo_is_the_exact_evidence_once_the_labels_are_certain(kind, process):
    x, z = groups(gap=100.0)
    x, z = np.vstack([x[z == 0], x[z == 1][:100], x[z == 0][:36] * 0.5]), np.zeros(272, int)
    z[136:236] = 1
    sizes, scatters = np.bincount(z), []
    for n, rows in zip(sizes, (x[z == 0], x[z == 1]), strict=True):
        gap = rows.mean(axis=0) - MEAN
        scatters.append(n * np.cov(rows.T, ddof=0) + KAPPA * n / (KAPPA + n) * np.outer(gap, gap))
    pairs = list(zip(sizes, scatters, strict=True))
    wisharts = {
        "full": [(n, DOF, SCALE, s) for n, s in pairs],
        "tied": [(272, 2 * DOF, 2 * SCALE, sum(scatters))],
        "diag": [(n, DOF, SCALE[j, j], s[j, j]) for n, s in pairs for j in range(2)],
        "spherical": [(2 * n, 2 * DOF, SCALE.trace(), s.trace()) for n, s in pairs],
    }
    evidence = sum(wishart_evidence(*one) for one in wisharts[kind])
    evidence += np.log(KAPPA / (KAPPA + sizes)).sum()
    if process:
        evidence += (betaln(1 + sizes, ALPHA + np.array([sizes[1], 0])) - betaln(1, ALPHA)).sum()
    else:
        evidence += betaln(*(sizes + ALPHA)) - betaln(ALPHA, ALPHA)

    prior = jaxem.Prior(MEAN, KAPPA, DOF, SCALE)
    model = jaxem.BayesianGMM(2, kind, concentration=ALPHA, process=process, prior=prior)
    assert jaxem.fit(model, x, init=z).objective == pytest.approx(evidence, abs=1e-7)

    # Where the labels are uncertain, the check on every step tests the E-step against the M-step.
    soft = jaxem.fit(model.replace(min_variance=1.2), groups(gap=3.0)[0], init=groups()[1])
    assert soft.converged and soft.n_iter > 3
    assert np.linalg.eigvalsh(matrices(soft.params)).min() == pytest.approx(1.2, rel=0.3)
    assert np.linalg.eigvalsh(matrices(soft.params)).min() > 1.2 - 1e-9


@pytest.mark.slow
def test_components_may_outnumber_the_distinct_rows():
    x = np.tile([1.0, 2.0], (272, 1))
    fit = jaxem.fit(jaxem.BayesianGMM(2, process=True), x)
    np.testing.assert_allclose(fit.params["count"], [272, 0], atol=1e-6)


def test_min_variance_raises_only_the_eigenvalues_below_it():
    x, z = groups(gap=100.0)
    x = x @ [[1, 0.3], [1, 0.4]]
    fit = jaxem.fit(jaxem.GMM(2, min_variance=0.5), x, init=z)
    assert not fit.degenerate
    for k in range(2):
        values, axes = np.linalg.eigh(np.cov(x[z == k].T, ddof=0))
        assert values[0] < 0.5 < values[1]
        expected = axes * np.maximum(values, 0.5) @ axes.T
        np.testing.assert_allclose(fit.params["covariance"][k], expected, rtol=1e-9)


def test_a_start_from_means_alone_has_the_scatter_about_them():
    x, z = groups()
    means = np.array([[0.0, 0.0], [12.0, 0.0]])
    with pytest.warns(jaxem.ConvergenceWarning):
        start = jaxem.fit(jaxem.GMM(2), x, init={"mean": means}, max_iter=0).params
    np.testing.assert_array_equal(start["mean"], means)
    gaps = x - means[z]
    np.testing.assert_allclose(start["covariance"][1], gaps.T @ gaps / 272, atol=1e-4)
