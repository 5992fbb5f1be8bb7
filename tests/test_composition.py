"""Products over columns, unions of components, and weights that depend on covariates."""

import jax
import numpy as np
import pytest
from jax.scipy.stats import expon, norm
from scipy import optimize, special, stats

import jaxem
from jaxem import Mixture
from jaxem.core.constraints import positive, real
from jaxem.families import Gaussian, LinearRegression, LogNormal, Poisson, sample_responses
from jaxem.families.independent import Independent
from jaxem.families.known import Constant, Uniform
from jaxem.families.product import Product
from jaxem.families.union import Union
from jaxem.models.experts import MixtureOfExperts

N = 500
Z = np.random.default_rng(1).random(N) < 0.4


class Normal(jaxem.Family):
    constraints = {"loc": real(), "scale": positive()}

    def log_prob(self, params, x):
        return norm.logpdf(x, params["loc"], params["scale"]).sum()


class Waiting(jaxem.Family):
    constraints = {"mean": positive()}

    def log_prob(self, params, x):
        return expon.logpdf(x, scale=params["mean"]).sum()

    def m_step(self, params, stats):
        return {"mean": stats.total / stats.count}

    def sample(self, key, params):
        return params["mean"] * jax.random.exponential(key, params["mean"].shape)


def assert_is_maximum(fit, log_joint, theta):
    """SciPy's likelihood at the fit's θ is the fit's, and no θ nearby is better."""

    def loss(t):
        return -special.logsumexp(log_joint(*t), axis=0).sum()

    theta = np.concatenate([np.ravel(a) for a in theta])
    assert fit.converged and fit.n_params == len(theta)
    assert -loss(theta) == pytest.approx(fit.log_likelihood, abs=1e-7)
    with np.errstate(invalid="ignore"):
        assert loss(theta) - optimize.minimize(loss, theta).fun < 1e-4


def with_gaps(rng, *columns):
    x = np.column_stack(columns).astype(float)
    return np.where(rng.random(x.shape) < 0.2, np.nan, x)


def test_a_product_with_missing_cells_is_exact_and_samples_each_column():
    rng = np.random.default_rng(0)
    waits = rng.exponential(1 + 4 * Z, (2, N))
    x = with_gaps(rng, waits[0], rng.poisson(2 + 5 * Z), waits[1], rng.normal(3 * Z))
    parts = Product((Poisson(), 1), (Gaussian(), 3), wait=(Independent(Waiting()), [0, 2]))
    assert parts.is_exact({})
    fit = jaxem.fit(Mixture(parts, 2), x, n_init=4)

    def log_joint(w, *rest):
        rate, mean, variance, *wait = np.reshape(rest, (5, 2, 1))
        cells = [stats.expon.logpdf(x[:, 2 * j], scale=wait[j]) for j in range(2)]
        cells += [stats.poisson.logpmf(x[:, 1], rate)]
        cells += [stats.norm.logpdf(x[:, 3], mean, np.sqrt(variance))]
        return np.log([[w], [1 - w]]) + np.nansum(cells, axis=0)

    p = fit.params
    own = [p["poisson.rate"], p["gaussian.mean"], p["gaussian.covariance"], p["wait.mean"].T]
    assert_is_maximum(fit, log_joint, [p["weights"][0], *own])
    np.testing.assert_allclose(fit.sample(20_000, seed=0).mean(0), np.nanmean(x, 0), rtol=0.1)
    assert "wait.mean[1]" in str(fit)


def test_a_product_mixes_numerical_and_exact_parts_with_a_shared_parameter():
    rng = np.random.default_rng(0)
    x = with_gaps(rng, rng.normal(1e3 + 3 * Z), rng.poisson(2 + 5 * Z))
    model = Mixture(Product((Normal(), 0), (Poisson(), 1)), 2, shared="normal.scale")
    fit = jaxem.fit(model, x, n_init=2)

    def log_joint(w, scale, *rest):
        loc, rate = np.reshape(rest, (2, 2, 1))
        cells = stats.norm.logpdf(x[:, 0], loc, scale), stats.poisson.logpmf(x[:, 1], rate)
        return np.log([[w], [1 - w]]) + np.nansum(cells, axis=0)

    p = fit.params
    theta = [p["weights"][0], p["normal.scale"][0], p["normal.loc"], p["poisson.rate"]]
    assert_is_maximum(fit, log_joint, theta)


def test_zero_inflated_counts_with_weights():
    values, counts = np.unique(np.random.default_rng(0).poisson(2, N) * ~Z, return_counts=True)
    fit = jaxem.fit(Mixture(Union(Constant(0), Poisson())), values, weights=counts)
    x = np.repeat(values, counts)

    def log_joint(w, rate):
        return [np.where(x, -np.inf, np.log(w)), np.log1p(-w) + stats.poisson.logpmf(x, rate)]

    assert_is_maximum(fit, log_joint, [fit.params["weights"][0], fit.params["poisson.rate"]])
    assert (fit.sample(20_000, seed=0) == 0).mean() == pytest.approx((x == 0).mean(), abs=0.015)
    assert "poisson.rate (component 1)" in str(fit)
    start = fit.model.init(jax.random.key(1), x)
    assert jaxem.run(fit.model, start, x).objective == pytest.approx(fit.objective, abs=1e-4)


@pytest.mark.parametrize("family", [Gaussian(), LogNormal()])
def test_a_continuous_family_leaves_the_zeros_to_the_point_mass(family):
    x = np.random.default_rng(0).lognormal(0, 1, N) * ~Z
    fit = jaxem.fit(Mixture(Union(Constant(0), family)), x, n_init=2)
    rest, share = x[~Z], Z.mean()
    if isinstance(family, Gaussian):
        own = stats.norm.logpdf(rest, rest.mean(), rest.std())
    else:
        own = stats.lognorm.logpdf(rest, *stats.lognorm.fit(rest, floc=0))
    expected = own.sum() + stats.bernoulli.logpmf(Z, share).sum()
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)


def test_uniform_noise_takes_the_outliers():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(8 * Z), rng.uniform(-100, 100, 50)]
    fit = jaxem.fit(Mixture(Union((Gaussian(), 2), Uniform(x.min(), x.max()))), x)

    def log_joint(a, b, *rest):
        mean, variance = np.reshape(rest, (2, 2, 1))
        each = [*stats.norm.logpdf(x, mean, np.sqrt(variance)), 0 * x - np.log(np.ptp(x))]
        return np.log([[a], [b], [1 - a - b]]) + each

    p = fit.params
    assert_is_maximum(
        fit, log_joint, [p["weights"][:2], p["gaussian.mean"], p["gaussian.covariance"]]
    )
    np.testing.assert_allclose(np.sort(p["gaussian.mean"][:, 0]), [0, 8], atol=0.2)
    assert (fit.predict(x)[np.abs(x) > 15] == 2).all()
    assert fit.posterior([[200.0]])[0, 2] == 0


def test_a_lone_component_that_collapses_beside_noise_is_flagged():
    x = np.r_[np.random.default_rng(0).uniform(-100, 100, N), np.full(50, 3.0)]
    with pytest.warns(jaxem.DegenerateFitWarning, match="component 0 has collapsed"):
        jaxem.fit(Mixture(Union(Gaussian(), Uniform(-100, 100))), x, init=1 * (x != 3))


@pytest.fixture
def gated():
    rng = np.random.default_rng(0)
    u = rng.normal(size=N)
    return rng, u, rng.random(N) < special.expit(0.5 + 2 * u)


def log_gates(u, intercept, slope):
    return special.log_expit(np.array([[-1], [1]]) * (intercept + slope * u))


def test_experts_are_a_maximum_at_any_offset(gated):
    rng, u, z = gated
    y = np.where(z, 1 + 2 * u, -u) + 0.3 * rng.normal(size=N)
    model = MixtureOfExperts(LinearRegression(), 2)
    fit = jaxem.fit(model, np.c_[u, y], n_init=8)

    def log_joint(intercept, slope, *rest):
        level, rise, sigma = np.reshape(rest, (3, 2, 1))
        return log_gates(u, intercept, slope) + stats.norm.logpdf(y, level + rise * u, sigma)

    p = fit.params
    assert_is_maximum(fit, log_joint, [p["gate"][1], p["coefficients"].T, p["sigma"]])
    np.testing.assert_allclose(np.abs(p["gate"]), [[0, 0], [0.5, 2]], atol=0.4)
    moved = jaxem.fit(model, np.c_[1e6 + 1e2 * u, y], n_init=8)
    assert moved.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4)
    assert sample_responses(fit, np.full(2000, 3.0), seed=0).mean() == pytest.approx(7, abs=0.3)


def test_covariates_may_set_only_the_weights(gated):
    rng, u, z = gated
    y = rng.poisson(1 + 6 * z)
    fit = jaxem.fit(MixtureOfExperts(Poisson(), 2, covariates=1), np.c_[y, u], n_init=2)

    def log_joint(intercept, slope, *rates):
        return log_gates(u, intercept, slope) + stats.poisson.logpmf(y, np.c_[list(rates)])

    assert_is_maximum(fit, log_joint, [fit.params["gate"][1], fit.params["rate"]])


TABLE = np.array([[0, 1, 2.5], [1, 2, np.nan], [3, 0, -1], [4, 4, 0]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture(Product((Poisson(), [0, 1])), 2), r"columns \[2\] are in no part"),
        (lambda: Mixture(Product((Poisson(), [0, 3])), 2), "no column 3"),
        (lambda: Mixture(Product((Poisson(), 1), (Gaussian(), range(3))), 2), "more than one"),
        (
            lambda: Mixture(Product((Normal(), 0), (Poisson(), [1, 2])), 2),
            "column 2 is 2.5 in row 0",
        ),
        (lambda: Mixture(Product((Normal(), [1, 2]), (Poisson(), 0)), 2), "row 1.*Independent"),
        (lambda: Product(Poisson()), "a family and its columns"),
        (lambda: Mixture(Union(Constant(0), Poisson()), 3), "has 2 components, not 3"),
        (lambda: Union((Constant(0), 2), Poisson()), "identical"),
        (lambda: Mixture(Uniform(0, 1), 2), "no parameters"),
        (lambda: Uniform(1, 1), "below high"),
        (lambda: Mixture(Union(Gaussian(), Uniform([0, 0], 1))), "2 columns, but the data has 3"),
        (lambda: MixtureOfExperts(Poisson(), 2), "covariates="),
        (lambda: MixtureOfExperts(Poisson(), 2, covariates=2), "column 2 is NaN in row 1"),
    ],
)
def test_bad_compositions_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxem.fit(make(), TABLE)


def test_a_point_mass_beside_an_unknown_family_asks_whether_it_is_continuous():
    with pytest.raises(ValueError, match="exclusive=True"):
        jaxem.fit(Mixture(Union(Constant(0), Normal())), [0, 0, 1.5, 2.5])
