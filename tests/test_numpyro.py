"""NumPyro distributions as families."""

import subprocess
import sys

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxem
from jaxem import Mixture
from jaxem.families import Gamma, from_numpyro


def test_a_univariate_one_reaches_the_built_in_optimum_with_missing_cells():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.gamma([2, 30], 1, (150, 2)), rng.gamma([20, 3], 2, (250, 2))])
    x[::7, 0] = np.nan
    fit, exact = (
        jaxem.fit(Mixture(f, 2), x, n_init=2) for f in (from_numpyro(dist.Gamma), Gamma())
    )
    assert_allclose(fit.log_likelihood, exact.log_likelihood, rtol=0, atol=1e-4)
    assert fit.n_params == exact.n_params
    assert sorted(fit.params) == ["concentration", "rate", "weights"]
    mean = fit.params["weights"] @ (fit.params["concentration"] / fit.params["rate"])
    assert_allclose(fit.sample(4000, seed=0).mean(axis=0), mean, rtol=0.05)


def test_a_multivariate_one_applies_to_the_row_through_numpyros_constraint(faithful):
    model = Mixture(from_numpyro(dist.MultivariateStudentT, df=5.0), 1)
    fit = jaxem.fit(model, faithful, init={"weights": [1]})
    loc, factor = fit.params["loc"][0], fit.params["scale_tril"][0]
    scale = factor @ factor.T
    expected = stats.multivariate_t(loc, scale, 5).logpdf(faithful).sum()
    assert_allclose(fit.log_likelihood, expected, rtol=1e-10)
    # The likelihood equations of a t distribution with known degrees of freedom.
    gaps = faithful - loc
    u = 7 / (5 + (gaps @ np.linalg.inv(scale) * gaps).sum(axis=1))
    assert_allclose(u @ faithful / u.sum(), loc, rtol=1e-5)
    assert_allclose(u * gaps.T @ gaps / len(u), scale, rtol=1e-4)
    assert fit.n_params == 5


def test_a_function_that_picks_a_class_works_with_a_constant_per_column():
    x = np.random.default_rng(0).binomial([5, 50], [0.2, 0.7], (100, 2))
    family = from_numpyro(dist.Binomial, total_count=np.array([5, 50]))
    fit = jaxem.fit(Mixture(family, 1), x.astype(np.float32), init={"weights": [1]})
    assert_allclose(fit.params["probs"], [x.mean(axis=0) / [5, 50]], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "learned"),
    [
        (dist.StudentT, {"df": 4.0}, ["loc", "scale"]),
        (dist.MultivariateNormal, {}, ["loc", "covariance_matrix"]),
        (dist.MultivariateNormal, {"scale_tril": np.eye(2)}, ["loc"]),
        (dist.TruncatedNormal, {"low": 0.0}, ["loc", "scale"]),
        (dist.Categorical, {"shapes": {"probs": 3}}, ["probs"]),
        (dist.ZeroInflatedPoisson, {}, ["gate", "rate"]),
    ],
)
def test_what_is_learned(make, options, learned):
    assert list(from_numpyro(make, **options).constraints) == learned


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (dist.Gamma, {}, "column 1 is -1 in row 1, but Gamma needs"),
        (dist.Dirichlet, {}, "in row 1, but Dirichlet needs each row as a whole"),
        (dist.Pareto, {}, "support of Pareto depends on scale"),
        (dist.Uniform, {}, "low of Uniform cannot be learned"),
        (dist.Wishart, {"concentration": 5.0}, "describes matrices"),
        (dist.Categorical, {}, "needs the length of probs"),
        (dist.Gamma, {"scale": 1.0}, "no argument 'scale'"),
        (dist.Gamma, {"rate": -1.0}, "rate of Gamma must be in Positive"),
        (dist.Exponential, {"rate": 1.0}, "nothing to learn"),
        (dist.Normal(), {}, "takes the class"),
        (dict, {}, "dict is not one"),
    ],
)
def test_what_is_refused(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxem.fit(Mixture(from_numpyro(make, **options), 1), [[0.5, 0.5], [3, -1]])


def test_numpyro_is_not_imported_until_it_is_needed():
    code = "import sys, jaxem.families; sys.exit('numpyro' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
