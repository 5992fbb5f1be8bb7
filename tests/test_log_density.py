"""Families that give only a log-density."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import laplace, multivariate_normal, norm, poisson, vonmises
from scipy import optimize, special, stats

import jaxem
from jaxem import Mixture
from jaxem.core.constraints import positive, positive_definite, real, unit_interval
from jaxem.core.separable import is_separable
from jaxem.families import Bernoulli, LinearRegression

N = 600
HALVES = np.repeat([0, 1], N // 2)


def family(log_density, **constraints):
    members = {"constraints": constraints, "log_prob": lambda _, p, x: log_density(x, **p).sum()}
    return type("Mine", (jaxem.Family,), members)()


def draw(*distributions):
    rng = np.random.default_rng(0)
    return np.concatenate([d.rvs(N // len(distributions), random_state=rng) for d in distributions])


def log_mixture(weights, *log_densities):
    return special.logsumexp(np.log(weights)[:, None] + log_densities, axis=0).sum()


def best_near(objective, start):
    options = {"xatol": 1e-7, "fatol": 1e-9, "maxfev": 20_000}
    return -optimize.minimize(
        lambda t: -objective(*t), start, method="Nelder-Mead", options=options
    ).fun


NORMAL = family(norm.logpdf, loc=real(), scale=positive())
X = draw(stats.norm(0, 1), stats.norm(5, 2))


@pytest.fixture(scope="module")
def exact():
    return jaxem.fit(jaxem.GMM(2, "diag"), X, init=HALVES, tol=1e-12)


class VonMises(jaxem.Family):
    constraints = {"loc": jaxem.constraints.real(), "kappa": jaxem.constraints.positive()}

    def log_prob(self, params, x):
        return vonmises.logpdf(x - params["loc"], params["kappa"]).sum()


def test_von_mises_finds_a_group_that_straddles_the_cut():
    angles = draw(stats.vonmises(8, 3.0), stats.vonmises(3, 0.5))
    assert angles.min() < -3 and angles.max() > 3
    fit = jaxem.fit(Mixture(VonMises(), 2), angles)

    def objective(w, a, b, c, d):
        each = stats.vonmises.logpdf(angles, a, b), stats.vonmises.logpdf(angles, c, d)
        return log_mixture([w, 1 - w], *each)

    assert fit.log_likelihood == pytest.approx(best_near(objective, [0.5, 8, 3, 3, 0.5]), abs=1e-4)
    assert fit.converged and fit.n_params == 5
    assert "kappa" in str(fit)


@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (1e6, 1), (0, 1e-3), (-1e6, 1e6)])
def test_a_gaussian_reaches_the_exact_optimum_at_any_location_and_scale(exact, loc, scale):
    fit = jaxem.fit(Mixture(NORMAL, 2), loc + scale * X, n_init=4)
    assert fit.log_likelihood + N * np.log(scale) == pytest.approx(exact.log_likelihood, abs=1e-4)
    assert (np.diff(fit.history) > -1e-6).all()


def test_a_skew_normal_leaves_the_stationary_point_on_either_side():
    def log_density(x, loc, scale, skew):
        return jnp.log(2) + norm.logpdf(x, loc, scale) + norm.logcdf(skew * (x - loc) / scale)

    model = Mixture(family(log_density, loc=real(), scale=positive(), skew=real()), 1)
    for skew in (3, -3):
        x = draw(stats.skewnorm(skew, 1e6, 2))
        best = stats.skewnorm.logpdf(x, *stats.skewnorm.fit(x, skew, loc=1e6, scale=2)).sum()
        fit = jaxem.fit(model, x)
        assert fit.log_likelihood > best - 1e-4
        assert fit.params["skew"].item() == pytest.approx(skew, abs=1)


def test_a_weibull_in_float32_survives_rows_at_which_it_overflows():
    def log_density(x, k, scale):
        return jnp.log(k / scale) + (k - 1) * jnp.log(x / scale) - (x / scale) ** k

    x = draw(stats.weibull_min(9, 0, 1e-3), stats.weibull_min(3, 0, 1e6)).astype(np.float32)
    fit = jaxem.fit(Mixture(family(log_density, k=positive(), scale=positive()), 2), x, init=HALVES)
    for k in range(2):
        shape, _, scale = stats.weibull_min.fit(x[k == HALVES].astype(float), floc=0)
        found = fit.params["k"][k, 0], fit.params["scale"][k, 0]
        np.testing.assert_allclose(found, (shape, scale), rtol=2e-3)


def test_a_laplace_finds_the_median_without_curvature():
    model = Mixture(family(laplace.logpdf, loc=real(), scale=positive()), 1)
    x = 1e6 + draw(stats.laplace(0, 3))
    for rows in (x, np.round(x)):
        best = stats.laplace.logpdf(rows, *stats.laplace.fit(rows)).sum()
        assert jaxem.fit(model, rows).log_likelihood == pytest.approx(best, abs=0.02)


def test_weighted_counts_reach_the_reference(references, load):
    deaths, days = load("death_notices.csv").T
    model = Mixture(family(poisson.logpmf, mu=positive()), 2)
    fit = jaxem.fit(model, deaths, weights=days, init={"weights": [0.3, 0.7], "mu": [1, 2.5]})
    assert fit.log_likelihood == pytest.approx(references["death_notices"]["loglik"], abs=1e-4)
    assert fit.n_passes < 300


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-9), optax.adam(30.0), optax.lbfgs()])
def test_any_optimiser_reaches_the_optimum_and_never_falls(exact, optimizer):
    start = {"loc": [1e6 + 1, 1e6 + 2], "scale": [3, 3]}
    fit = jaxem.fit(Mixture(NORMAL, 2, optimizer=optimizer), 1e6 + X, init=start, algorithm="em")
    assert fit.converged and (np.diff(fit.history) > -1e-7).all()
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-4)


def test_a_prior_a_fixed_value_and_a_shared_one_together():
    class Shrunk(type(NORMAL)):
        def log_prior(self, params):
            return norm.logpdf(params["loc"], 1, 0.3)

    model = Mixture(Shrunk(), 2, fixed={"loc": [0.5, np.nan]}, shared="scale")
    fit = jaxem.fit(model, X, init={"loc": [0, 4], "scale": [1, 1]})

    def objective(w, loc, scale):
        each = stats.norm.logpdf(X, 0.5, scale), stats.norm.logpdf(X, loc, scale)
        return log_mixture([w, 1 - w], *each) + stats.norm.logpdf([0.5, loc], 1, 0.3).sum()

    assert fit.objective == pytest.approx(best_near(objective, [0.5, 4, 1.5]), abs=1e-4)
    assert fit.params["loc"][0] == 0.5 and fit.params["scale"][0] == fit.params["scale"][1]
    assert fit.n_params == 3


def test_regressions_share_a_variance(references, load):
    reference = references["tonedata"]["equal_variance"]
    start = {**reference["start"], "sigma": [0.1, 0.1]}
    fit = jaxem.fit(
        Mixture(LinearRegression(), 2, shared="sigma"), load("tonedata.csv"), init=start
    )
    assert fit.log_likelihood == pytest.approx(reference["loglik"], abs=1e-5)
    np.testing.assert_allclose(fit.params["sigma"], reference["sigma"] * 2, rtol=1e-4)
    assert fit.n_params == 6


def test_a_matrix_parameter(faithful):
    mine = family(multivariate_normal.logpdf, mean=real(), cov=positive_definite())
    start = {"mean": [[2, 55], [4, 80]], "cov": [np.diag([1, 30])] * 2}
    fit = jaxem.fit(Mixture(mine, 2), faithful, init=start)
    assert fit.log_likelihood == pytest.approx(-1130.26396, abs=1e-4)
    assert fit.n_params == 11


@pytest.mark.parametrize(
    ("log_density", "expected"),
    [
        (norm.logpdf, True),
        (lambda x, loc, scale: -0.5 * ((x - loc) ** 2 / scale).sum() - jnp.log(scale).sum(), True),
        (lambda x, loc, scale: norm.logpdf(x, loc[::-1], scale), False),
        (lambda x, loc, scale: norm.logpdf(x, loc, scale / scale.sum()), False),
        (lambda x, loc, scale: jnp.log1p(((x - loc) ** 2 / scale).sum()), False),
        (lambda x, loc, scale: (x * loc).sum() * scale.sum(), False),
        (lambda x, loc, scale: norm.logpdf(x, loc[:, None], scale), False),
    ],
)
def test_only_a_sum_over_columns_counts_as_separable(log_density, expected):
    mine, row = family(log_density, loc=real(), scale=positive()), np.ones(3, np.float32)
    assert is_separable(mine, {"loc": row, "scale": row}, row) is expected


def test_a_collapse_is_flagged_and_loses_to_a_sound_fit():
    x = np.r_[X[:-60], np.full(60, 2.0)]
    with pytest.warns(jaxem.DegenerateFitWarning, match="component 1 has collapsed onto tied"):
        collapsed = jaxem.fit(Mixture(NORMAL, 2), x, init=(x == 2).astype(int))
    sound = jaxem.fit(Mixture(NORMAL, 2), x, n_init=16)
    assert not sound.degenerate and sound.log_likelihood < collapsed.log_likelihood


def test_a_partition_does_not_leave_a_rate_or_a_chance_at_zero():
    class Counts(type(family(poisson.logpmf, mu=positive()))):
        def m_step(self, params, stats):
            return {"mu": stats.total / stats.count}

    counts = draw(stats.poisson(0.7), stats.poisson(6))
    fit = jaxem.fit(Mixture(Counts(), 2), counts, init=(counts > 0).astype(int))

    def objective(w, *rates):
        return log_mixture([w, 1 - w], *(stats.poisson.logpmf(counts, rate) for rate in rates))

    assert fit.log_likelihood == pytest.approx(best_near(objective, [0.5, 0.7, 6]), abs=1e-4)
    chances = np.array([[0.2] * 5, [0.8] * 5])
    items = 1.0 * (np.random.default_rng(0).random((N, 5)) < chances[HALVES])
    fit = jaxem.fit(Mixture(Bernoulli(), 2), items, init=items[:, 0].astype(int))
    np.testing.assert_allclose(fit.params["probs"], chances, atol=0.08)


def test_init_and_run_under_jit_and_vmap(exact):
    model = Mixture(NORMAL, 2)

    @jax.jit
    @jax.vmap
    def fit(x):
        return jaxem.run(model, model.init(jax.random.key(0), x), x)

    result = fit(np.stack([X, 1e3 + 50 * X]).astype(np.float32))
    assert result.converged.all()
    expected = exact.log_likelihood - N * np.log([1, 50])
    np.testing.assert_allclose(result.objective, expected, atol=0.05)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Mixture(NORMAL, 2, shared="sd"), ValueError, "cannot share"),
        (lambda: Mixture(NORMAL, 2, shared="loc", fixed={"loc": 0}), ValueError, "both fixed"),
        (lambda: jaxem.GMM(2, "tied", shared="mean"), ValueError, "already ties"),
        (lambda: jaxem.GMM(2, "spherical", shared="mean"), ValueError, "already ties"),
        (lambda: Mixture(NORMAL, 2, optimizer=optax.adam), TypeError, "optimizer must"),
        (lambda: Mixture(family(norm.logpdf, loc=unit_interval), 2), TypeError, "constraints"),
    ],
)
def test_bad_options_are_named(faithful, make, error, message):
    with pytest.raises(error, match=message):
        jaxem.fit(make(), faithful)
