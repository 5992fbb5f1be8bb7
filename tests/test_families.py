"""The built-in families against SciPy and the reference fits, and on awkward data."""

import functools

import jax
import numpy as np
import pytest
from family_cases import CASES
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import Mixture, families
from jaxem.families import special as ours

N = 3000
ITERATIVE = ("negative_binomial", "student_t", "logistic_regression", "poisson_regression")
REGRESSIONS = [name for name in CASES if name.endswith("regression")]
each_family = pytest.mark.parametrize("name", CASES)


def model_of(name):
    return Mixture(CASES[name].family, 2)


def density(model, params, n_columns):
    return jaxem.Density(model, params, None, np.dtype(float), np.zeros(n_columns))


@functools.cache
def drawn(name):
    """Rows from the family's own sampler, with some cells missing if it allows that."""
    case, rng = CASES[name], np.random.default_rng(0)
    n_columns = next(iter(case.truth.values())).shape[1]
    truth = density(model_of(name), case.params, n_columns)
    if name in REGRESSIONS:
        x = rng.normal(size=(N, 2))
        x = np.column_stack([x, families.sample_responses(truth, x, seed=1)])
        x[::20, -1] = np.nan
    else:
        x = truth.sample(N, seed=1)
        if case.family.handles_missing:
            x[np.arange(0, N, 5), rng.integers(n_columns, size=N // 5)] = np.nan
    x.flags.writeable = False
    return x


WEIGHTS = np.resize([1.0, 2.0, 3.0], N)


def fit_from_truth(name, x=None, **options):
    options = {"init": CASES[name].params, "weights": WEIGHTS} | options
    return jaxem.fit(model_of(name), drawn(name) if x is None else x, **options)


@functools.cache
def fitted(name):
    return fit_from_truth(name, tol=1e-12)


def log_joint(name, params, x):
    """By SciPy, as components by rows."""
    each = ({key: value[k] for key, value in params.items()} for k in range(2))
    return np.array([np.log(one["weights"]) + CASES[name].oracle(one, x) for one in each])


def moved(name, start, change):
    """One component's θ after an unconstrained change, written without jaxem's constraints."""
    sizes = np.cumsum([np.size(value) for value in start.values()])
    result = {}
    for (key, value), step in zip(start.items(), np.split(change, sizes[:-1]), strict=True):
        step = step.reshape(np.shape(value))
        if key == "probs" and name in ("bernoulli", "binomial"):
            result[key] = special.expit(special.logit(value) + step)
        elif key == "probs":
            result[key] = value * np.exp(step) / (value * np.exp(step)).sum(-1, keepdims=True)
        elif key == "direction":
            result[key] = (value + step) / np.linalg.norm(value + step)
        elif key == "scale":
            factor = np.linalg.cholesky(value) + np.tril(step)
            result[key] = factor @ factor.T
        elif key in ("mu", "coefficients") or (name, key) == ("student_t", "mean"):
            result[key] = value + step
        else:
            result[key] = value * np.exp(step)
    return result


# Every family


@each_family
def test_the_density_is_scipys(name):
    case, x, fit = CASES[name], drawn(name), fitted(name)
    expected = special.logsumexp(log_joint(name, fit.params, x), axis=0) @ WEIGHTS
    assert_allclose(fit.log_likelihood, expected, rtol=1e-11)
    with jax.enable_x64(True):
        each_row = jax.jit(jax.vmap(case.family.log_prob, (None, 0)))(case.component(0), x[:50])
    assert_allclose(each_row, case.oracle(case.component(0), x[:50]), rtol=1e-10, atol=1e-11)


@each_family
def test_the_m_step_is_scipys_maximum(name):
    """An exact M-step gets there at once from a poor start, and the others at their fixed point."""
    case, x = CASES[name], drawn(name)
    before = after = fitted(name).params
    if name not in ITERATIVE:
        size = sum(value[0].size for value in case.truth.values())
        changes = np.random.default_rng(0).normal(0, 0.5, (2, size))
        poor = [moved(name, case.component(k), changes[k]) for k in range(2)]
        before = case.params | {key: np.array([one[key] for one in poor]) for key in case.truth}
        with pytest.warns(jaxem.ConvergenceWarning):
            after = fit_from_truth(name, init=before, max_iter=1).params
    r = special.softmax(log_joint(name, before, x), axis=0)[0] * WEIGHTS
    start = case.component(0)

    def cost(change):
        return -r @ case.oracle(moved(name, start, change), x) / r.sum()

    zero = np.zeros(sum(np.size(value) for value in start.values()))
    best = optimize.minimize(cost, zero, options={"gtol": 1e-7})
    found = {key: after[key][0] for key in start}
    assert -r @ case.oracle(found, x) / r.sum() <= best.fun + 1e-10
    for key, value in moved(name, start, best.x).items():
        assert_allclose(found[key], value, rtol=2e-3, atol=1e-4)


@each_family
def test_samples_recover_their_parameters(name):
    case, fit = CASES[name], fitted(name)
    for key, value in case.params.items():
        slack = 0.5 if name == "logistic_regression" else 0.06
        assert_allclose(fit.params[key], value, rtol=0.25, atol=slack)
    # Twice the gain over the truth is χ² on n_params, times Σ w² / Σ w for these weights.
    truth = special.logsumexp(log_joint(name, case.params, drawn(name)), axis=0) @ WEIGHTS
    ratio = 2 * (fit.log_likelihood - truth) / (WEIGHTS @ WEIGHTS / WEIGHTS.sum())
    assert 0 < ratio < stats.chi2.isf(1e-3, fit.n_params)
    assert not fit.flaws


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("poisson", -1), ("poisson", 0.5), ("negative_binomial", 2.5), ("bernoulli", 2)],
        *[("binomial", 41), ("categorical", 2), ("multinomial", -3), ("exponential", -0.1)],
        *[("gamma", 0), ("beta", 1), ("log_normal", 0), ("von_mises_fisher", 3)],
        *[("logistic_regression", 0.5), ("poisson_regression", -1)],
    ],
)
def test_a_cell_outside_the_support_is_named(name, value):
    x, column = drawn(name).copy(), 2 if name in REGRESSIONS else 1
    x[17, column] = value
    for call in (functools.partial(jaxem.fit, model_of(name)), fitted(name).predict):
        with pytest.raises(ValueError, match=rf"(?=.*column {column}\b)(?=.*row 17\b)"):
            call(x)


@pytest.mark.parametrize(
    ("family", "x", "message"),
    [
        (families.LinearRegression(), [[1, 2], [np.nan, 3]], "column 0 is NaN in row 1"),
        (families.LinearRegression(intercept=False), [1, 2], "only a response"),
        (families.Multinomial(), [[1, 2], [np.nan, 3]], "column 0 is NaN in row 1"),
        (families.Multinomial(), [1, 2], "use Categorical"),
        (families.VonMisesFisher(), [1, -1], "cosine and sine"),
        (families.Categorical([2, 2, 2]), [[0, 1], [1, 0]], "3 entries, but the data has 2"),
        (families.Binomial([2, 2, 2]), [[0, 1], [1, 0]], "3 entries, but the data has 2"),
    ],
)
def test_data_of_the_wrong_form_is_refused(family, x, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(Mixture(family, 1), x)


# Reference fits


def test_death_notices(load, references):
    reference, (deaths, days) = references["death_notices"], load("death_notices.csv").T
    model, (share, *rates) = (
        Mixture(families.Poisson(), 2),
        reference["runs"]["simple_start"]["start"],
    )
    fit = jaxem.fit(
        model, deaths, weights=days, init={"weights": [share, 1 - share], "rate": rates}
    )
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-5)
    found = [fit.params["weights"][0], *fit.params["rate"][:, 0]]
    assert_allclose(found, reference["estimate"], rtol=0, atol=1e-3)
    assert fit.n_passes <= 100


@pytest.mark.parametrize(
    ("family", "k"), [*((families.Bernoulli(), k) for k in (2, 3, 4)), (families.Categorical(2), 3)]
)
def test_carcinoma(load, references, family, k):
    reference = references["carcinoma"]["classes"][str(k)]
    for seed in range(4):
        fit = jaxem.fit(Mixture(family, k), load("carcinoma.csv"), seed=seed)
        assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-4)
        assert fit.n_params == reference["n_params"]
        assert_allclose(np.sort(fit.params["weights"]), np.sort(reference["weights"]), atol=1e-3)


@pytest.mark.parametrize(
    ("key", "shared", "n_params"), [("from_stated_start", (), 7), ("equal_variance", "sigma", 6)]
)
def test_tonedata_from_a_start(load, references, key, shared, n_params):
    reference = references["tonedata"][key]
    start = reference["start"] | {"sigma": np.resize(reference["start"]["sigma"], 2)}
    model = Mixture(families.LinearRegression(), 2, shared=shared)
    fit = jaxem.fit(model, load("tonedata.csv"), init=start)
    assert_allclose(fit.log_likelihood, reference["loglik"], rtol=0, atol=1e-5)
    for name, value in fit.params.items():
        assert_allclose(value, np.broadcast_to(reference[name], value.shape), atol=1e-4)
    assert fit.n_params == n_params


def test_tonedata_by_default(load, references):
    best = references["tonedata"]["optima"][0]["loglik"]
    for seed in range(6):
        fit = jaxem.fit(Mixture(families.LinearRegression(), 2), load("tonedata.csv"), seed=seed)
        assert_allclose(fit.log_likelihood, best, rtol=0, atol=1e-5)


# Scale and precision


@pytest.mark.parametrize("name", REGRESSIONS)
@pytest.mark.parametrize(
    ("matrix", "offset"), [([[1e-9, 0], [0, 1]], [0, 1e8]), ([[1, 1], [0, 1e-5]], [5, 0])]
)
def test_a_regression_ignores_the_covariates_frame(name, matrix, offset):
    x, truth = drawn(name), CASES[name].params
    slopes = np.linalg.solve(matrix, truth["coefficients"][:, 1:].T).T
    start = np.column_stack([truth["coefficients"][:, 0] - slopes @ offset, slopes])
    other = np.column_stack([x[:, :2] @ matrix + offset, x[:, 2]])
    fit = fit_from_truth(name, other, init=truth | {"coefficients": start})
    assert_allclose(fit.log_likelihood, fitted(name).log_likelihood, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_collinear_covariate_is_as_good_as_a_constant_one(name):
    u = drawn(name)[:, 0]
    y = families.sample_responses(fitted(name), np.column_stack([u, 0 * u]), seed=0)
    y = np.where(np.isnan(drawn(name)[:, 2]), np.nan, y)
    start = CASES[name].params | {"coefficients": CASES[name].truth["coefficients"] * [1, 1, 0]}
    first, second = (
        fit_from_truth(name, np.column_stack([u, extra, y]), init=start, tol=1e-11)
        for extra in (3 * u + 7, np.full(N, 0.3))
    )
    assert_allclose(first.log_likelihood, second.log_likelihood, rtol=0, atol=1e-2)
    assert first.n_params == second.n_params == fitted(name).n_params - 2
    assert "collinear" in first.notes[0]
    assert abs(first.params["coefficients"]).max() < 1e3


def test_a_fixed_coefficient_is_an_offset():
    rng = np.random.default_rng(0)
    exposure = rng.uniform(1, 50, 200)
    counts = rng.poisson(0.3 * exposure)
    model = Mixture(families.PoissonRegression(), 1, fixed={"coefficients": [np.nan, 1]})
    fit = jaxem.fit(model, np.column_stack([np.log(exposure), counts]), init={"weights": [1]})
    assert_allclose(fit.params["coefficients"], [[np.log(counts.sum() / exposure.sum()), 1]])
    assert fit.n_params == 1


def test_predicted_responses_are_the_mixtures_mean():
    fit, x = fitted("poisson_regression"), np.array([[0.0, 0.0], [1.0, -2.0]])
    rates = np.exp(np.column_stack([np.ones(2), x]) @ fit.params["coefficients"].T)
    assert_allclose(families.predict_responses(fit, x), rates @ fit.params["weights"])
    with pytest.raises(ValueError, match="2 covariates, but 3"):
        families.predict_responses(fit, np.zeros((1, 3)))
    with pytest.raises(NotImplementedError, match="sample_responses"):
        fit.sample(1)


def test_large_counts_keep_their_digits_in_float32():
    rates = np.array([[1e7], [1.001e7]])
    x = np.random.default_rng(0).poisson(rates.repeat(200, axis=0))
    fit = jaxem.fit(model_of("poisson"), x.astype(np.float32), init={"rate": rates})
    expected = special.logsumexp(log_joint("poisson", fit.params, x), axis=0).sum()
    assert_allclose(fit.log_likelihood, expected, rtol=1e-6)
    assert_allclose(fit.params["rate"], rates, rtol=1e-4)


def test_large_counts_are_drawn_with_the_right_variance():
    params = CASES["poisson"].params | {"rate": np.full((2, 2), 1e9)}
    x = density(model_of("poisson"), params, 2).sample(N, seed=0)
    assert_allclose([x.mean() / 1e9, x.var() / 1e9], 1, atol=0.06)


@pytest.mark.parametrize("name", ["exponential", "gamma"])
def test_a_change_of_units_changes_only_the_rates(name):
    units, truth = np.array([1e-20, 1e20]), CASES[name].params
    fit = fit_from_truth(name, drawn(name) * units, init=truth | {"rate": truth["rate"] / units})
    assert_allclose(fit.params["rate"] * units, fitted(name).params["rate"], rtol=1e-3)


def test_bessel_functions_match_scipy():
    x = np.logspace(-1, 8, 40)
    for order in (0.0, 0.5, 23.5, 60.0):
        with jax.enable_x64(True):
            value, ratio = jax.jit(ours.bessel, static_argnums=0)(order, x)
        assert_allclose(value, np.log(special.ive(order, x)) - order * np.log(x), atol=1e-11)
        assert_allclose(ratio, special.ive(order + 1, x) / special.ive(order, x), rtol=1e-11)


# Boundaries and collapses


@pytest.mark.parametrize(
    "name", ["poisson", "negative_binomial", "bernoulli", "binomial", "categorical"]
)
def test_a_column_of_zeros_is_on_the_boundary_and_costs_nothing(name):
    x = drawn(name).copy()
    x[:, 0] *= 0
    fit = fit_from_truth(name, x)
    x[:, 0] = np.nan
    rest = special.logsumexp(log_joint(name, fit.params, x), axis=0) @ WEIGHTS
    assert fit.converged
    assert_allclose(fit.log_likelihood, rest, rtol=0, atol=1e-3)


def test_a_probability_of_exactly_zero_is_not_nan():
    model = Mixture(families.Bernoulli(), 2)
    params = {"weights": np.array([0.5, 0.5]), "probs": np.array([[0.0, 1.0], [0.0, 0.5]])}
    found = density(model, params, 2).log_prob([[0, 1], [0, 0], [1, 1]])
    assert_allclose(found, [np.log(0.75), np.log(0.25), -np.inf])


def test_underdispersed_counts_reach_the_poisson_limit():
    x = np.where(np.isnan(drawn("negative_binomial")), np.nan, drawn("binomial"))
    x = np.where(np.isnan(drawn("binomial")) != np.isnan(x), 3, x)
    limit = fit_from_truth("poisson", x, init={"rate": [[2, 28], [6, 16]]})
    fit = fit_from_truth("negative_binomial", x, init={"mean": limit.params["rate"]})
    assert_allclose(fit.log_likelihood, limit.log_likelihood, rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "row", "spike"),
    [
        ("exponential", [0, 1], {"rate": [1e6, 1]}),
        ("gamma", [2, 2], {"shape": [1e6, 1e6], "rate": [5e5, 5e5]}),
        ("beta", [0.5, 0.5], {"a": [1e6, 1e6], "b": [1e6, 1e6]}),
        ("log_normal", [1, 1], {"mu": [0, 0], "sigma": [1e-4, 1e-4]}),
        ("student_t", [0, 0], {"mean": [0, 0], "scale": 1e-6 * np.eye(2)}),
        ("von_mises_fisher", [0, 1, 0], {"direction": [0, 1, 0], "concentration": 1e6}),
        ("linear_regression", [1, 1, 9], {"coefficients": [9, 0, 0], "sigma": 1e-6}),
    ],
)
def test_a_collapse_onto_ties_stays_finite_and_is_reported(name, row, spike):
    x, start = drawn(name).copy(), {key: a.copy() for key, a in CASES[name].params.items()}
    x[1:300:5] = row
    for key, value in spike.items():
        start[key][0] = value
    with pytest.warns(jaxem.DegenerateFitWarning, match="component 0 has collapsed"):
        fit = fit_from_truth(name, x, init=start)
    assert np.isfinite(fit.log_likelihood)


def test_a_collapse_never_wins_a_restart():
    x = np.r_[np.random.default_rng(0).gamma(5, size=200), np.full(12, 30.0)]
    model = Mixture(families.Gamma(), 2)
    with pytest.warns(jaxem.DegenerateFitWarning):
        collapsed = jaxem.fit(model, x, init=(x == 30).astype(int))
    x[:100] *= 30
    fit = jaxem.fit(model, x)
    assert not fit.flaws
    assert fit.params["shape"].max() < 100 < collapsed.params["shape"].max()


def test_separation_is_reported():
    x = drawn("logistic_regression").copy()
    x[:, 2] = np.where(np.isnan(x[:, 2]), np.nan, x[:, 0] > 0)
    with pytest.warns(jaxem.DegenerateFitWarning, match="separates the responses"):
        fit_from_truth("logistic_regression", x)


def test_a_category_that_the_search_never_saw_is_still_possible():
    x = drawn("categorical").copy()
    x[x[:, 0] == 2, 0] = 1
    assert np.isfinite(fit_from_truth("categorical", x).log_prob([[2, 0, 0, 0]])).all()
