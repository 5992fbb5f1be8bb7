"""What a user knows beforehand: priors, labels and fixed parameters."""

import numpy as np
import pytest
from helpers import assert_local_maximum, groups, log_joint, log_likelihood, same_partition
from scipy import stats
from scipy.special import gammaln, logsumexp, multigammaln

import jaxem

X, Z = groups(gap=3.0)
X = X @ [[1, 0.5], [0, 1]]
NAN = np.nan


def test_map_maximises_the_likelihood_times_scipys_priors():
    prior = jaxem.Prior(mean=[1, 2], shrinkage=5, dof=9, scale=[[4, 1], [1, 3]])
    fit = jaxem.fit(jaxem.GMM(2, prior=prior, concentration=20), X, tol=1e-14)

    def log_posterior(params):
        total = log_likelihood(params, X) + stats.dirichlet.logpdf(params["weights"], [20, 20])
        for mean, cov in zip(params["mean"], params["covariance"], strict=True):
            total += stats.invwishart.logpdf(cov, 9, prior.scale)
            total += stats.multivariate_normal.logpdf(mean, prior.mean, cov / 5)
        return total

    assert_local_maximum(log_posterior, fit.params, list(fit.params))
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, X))


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_the_default_prior_scales_with_the_data_and_prevents_a_collapse(kind):
    x, scale = np.column_stack([Z, X[:, 1]]), np.array([1e-4, 1e3])
    a, b = (jaxem.fit(jaxem.GMM(2, kind, prior=True), data, init=Z) for data in (x, x * scale))
    np.testing.assert_allclose(a.params["mean"] * scale, b.params["mean"], rtol=1e-6)
    assert a.model.describe(a.params)["sd"].min() > 0.01


def test_the_variational_mixture_prunes_what_it_does_not_need(faithful):
    for seed in range(3):
        fit = jaxem.fit(jaxem.BayesianGMM(6), faithful, seed=seed)
        assert (fit.params["weights"] > 1e-4).sum() == 2 and fit.n_params == 11
    assert (np.diff(fit.history) > -1e-9).all()
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.params, faithful))


def test_the_elbo_is_the_exact_evidence_once_the_labels_are_certain():
    x, z = groups(gap=100.0)
    mean, kappa, dof, scale, alpha = np.array([50.0, 0.0]), 0.001, 4.0, np.diag([2.0, 3.0]), 0.5
    model = jaxem.BayesianGMM(2, concentration=alpha, prior=jaxem.Prior(mean, kappa, dof, scale))
    evidence = gammaln(2 * alpha) - gammaln(272 + 2 * alpha)
    for rows in (x[z == 0], x[z == 1]):
        n, gap = len(rows), rows.mean(axis=0) - mean
        scatter = scale + n * np.cov(rows.T, ddof=0) + kappa * n / (kappa + n) * np.outer(gap, gap)
        evidence += gammaln(n + alpha) - gammaln(alpha) - n * np.log(np.pi)
        evidence += multigammaln((dof + n) / 2, 2) - multigammaln(dof / 2, 2)
        evidence += dof / 2 * np.log(6) - (dof + n) / 2 * np.linalg.slogdet(scatter)[1]
        evidence += np.log(kappa / (kappa + n))
    assert jaxem.fit(model, x, init=z).objective == pytest.approx(evidence, abs=1e-7)


def test_partial_labels_maximise_the_semi_supervised_likelihood():
    labels = np.where(np.arange(272) < 30, 1 - Z, -1)

    def objective(params):
        joint = log_joint(params, X)
        return joint[np.arange(30), labels[:30]].sum() + logsumexp(joint[30:], axis=1).sum()

    fit = jaxem.fit(jaxem.GMM(2), X, labels=labels, tol=1e-14)
    assert fit.log_likelihood == pytest.approx(objective(fit.params))
    assert_local_maximum(objective, fit.params, list(fit.params))
    assert (fit.predict(X) == 1 - Z).mean() > 0.9


def test_full_labels_give_k_means_the_class_means():
    fit = jaxem.fit(jaxem.KMeans(2), X, labels=Z)
    np.testing.assert_allclose(fit.params["mean"], [X[::2].mean(axis=0), X[1::2].mean(axis=0)])


@pytest.mark.parametrize(
    ("fixed", "n_params"),
    [
        ({"weights": [0.3, NAN], "mean": [[0.5, 0.5], [NAN, 2.0]]}, 7),
        ({"covariance": [2 * np.eye(2), np.full((2, 2), NAN)]}, 8),
    ],
    ids=["weights and means", "one covariance"],
)
def test_the_other_parameters_are_the_best_given_the_fixed_ones(fixed, n_params):
    fit = jaxem.fit(jaxem.GMM(2, fixed=fixed), X, tol=1e-14)
    free = {name: np.isnan(value) for name, value in fixed.items()}
    for name, value in fixed.items():
        np.testing.assert_array_equal(fit.params[name][~free[name]], np.array(value)[~free[name]])
    names = [name for name in fit.params if name != "weights" or name not in fixed]
    assert_local_maximum(lambda p: log_likelihood(p, X), fit.params, names, free)
    assert fit.n_params == n_params


def test_a_fixed_centre_stays():
    x, z = groups()
    fit = jaxem.fit(jaxem.KMeans(2, fixed={"mean": [[NAN, NAN], [1.0, 1.0]]}), x)
    np.testing.assert_allclose(fit.params["mean"], [x[1::2].mean(axis=0), [1, 1]])
    assert same_partition(fit.predict(x), z)
