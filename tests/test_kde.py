"""KDE against the formula, written out in float64."""

import jax
import numpy as np
import pytest
from helpers import assert_local_maximum, groups
from scipy.integrate import quad, simpson
from scipy.spatial.distance import cdist
from scipy.special import gamma, logsumexp
from scipy.stats import gaussian_kde, multivariate_normal, norm

import jaxem
from jaxem.models import kde_grid
from jaxem.models.kernels import KERNELS
from jaxem.testing import check_model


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


def test_the_density_has_the_right_gradient():
    fit = jaxem.fit(jaxem.KDE(0.5), [1.0])
    slope = jax.jit(jax.grad(lambda x: fit.model.log_prob(fit.params, x).sum()))(np.float32([0, 3]))
    np.testing.assert_allclose(slope, [4, -8], rtol=1e-6)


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


# Kernels

PROFILES = {
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "epanechnikov": lambda r: (1 - r**2) * (r < 1),
    "tophat": lambda r: 1.0 * (r < 1),
    "triangular": lambda r: (1 - r) * (r < 1),
    "biweight": lambda r: (1 - r**2) ** 2 * (r < 1),
    "cosine": lambda r: np.cos(np.pi * r / 2) * (r < 1),
    "exponential": lambda r: np.exp(-r),
}


def radial_integral(kernel, power, end=np.inf):
    end = min(end, 200 if kernel in ("gaussian", "exponential") else 1)
    return quad(lambda r: PROFILES[kernel](r) * r**power, 0, end)[0]


def kernel_matrix(kernel, queries, x, h, widths=1.0):
    """K(query - x), normalised and scaled to a standard deviation of h by quadrature."""
    d = x.shape[1]
    radius = widths * np.sqrt(d * radial_integral(kernel, d - 1) / radial_integral(kernel, d + 1))
    volume = 2 * np.pi ** (d / 2) / gamma(d / 2) * radial_integral(kernel, d - 1) * radius**d
    matrix = as_matrix(np.asarray(h), d)
    r = cdist(queries, x, "mahalanobis", VI=np.linalg.inv(matrix)) / radius
    return PROFILES[kernel](r) / volume / np.sqrt(np.linalg.det(matrix))


@pytest.mark.parametrize("kernel", PROFILES)
def test_each_kernel_has_mass_1_and_variance_1_in_any_dimension(kernel):
    for d in (1, 2, 3, 10, 40):
        mass, second = radial_integral(kernel, d - 1), radial_integral(kernel, d + 1)
        assert jaxem.KDE.radius(kernel, d) ** 2 * second / mass == pytest.approx(d, rel=1e-6)
        volume = 2 * np.pi ** (d / 2) / gamma(d / 2) * mass
        assert KERNELS[kernel].log_volume(d) == pytest.approx(np.log(volume), abs=1e-6)
    x, w, h = np.random.default_rng(0).normal(size=(60, 3)), 1 + np.arange(60) % 3, [0.3, 0.5, 1]
    found = jaxem.fit(jaxem.KDE(h, kernel=kernel), x, weights=w).log_prob(2 * x)
    np.testing.assert_allclose(np.exp(found), kernel_matrix(kernel, 2 * x, x, h) @ w / w.sum())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", PROFILES)
def test_each_kernel_samples_its_own_shape(kernel):
    drawn = jaxem.fit(jaxem.KDE(2.0, kernel=kernel), np.ones((1, 3))).sample(200_000, seed=0) - 1
    np.testing.assert_allclose(np.cov(drawn.T), 4 * np.eye(3), atol=0.08)
    shares = np.arange(1, 20) / 20
    radii = np.quantile(np.linalg.norm(drawn, axis=1), shares) / 2 / jaxem.KDE.radius(kernel, 3)
    within = [radial_integral(kernel, 2, r) / radial_integral(kernel, 2) for r in radii]
    np.testing.assert_allclose(within, shares, atol=0.004)


def test_the_log_likelihood_is_that_of_the_chosen_kernel():
    x = groups()[0]
    others = kernel_matrix("biweight", x, x, 1.5) * (1 - np.eye(272)) / 271
    fit = jaxem.fit(jaxem.KDE(1.5, kernel="biweight"), x)
    assert fit.log_likelihood == pytest.approx(np.log(others.sum(axis=1)).sum())
    assert jaxem.fit(jaxem.KDE(0.01, kernel="biweight"), x).log_likelihood == -np.inf


# Rules

RULES = {"silverman": "nrd0", "scott": "nrd", "sj": "sj_fine", "ucv": "ucv_fine"}


@pytest.mark.parametrize(("key", "file"), [("faithful_eruptions", "faithful"), ("galaxies",) * 2])
def test_the_rules_match_r(key, file, references, load):
    expected, x = references["bandwidths"][key], load(f"{file}.csv", 1)
    for rule, name in RULES.items():
        assert jaxem.bandwidth(x, rule) == pytest.approx(expected[name], rel=2e-4)
    at = expected["density_at_nrd0"]
    found = np.exp(jaxem.fit(jaxem.KDE("silverman"), x).log_prob(at["x"]))
    np.testing.assert_allclose(found, at["density"])


@pytest.mark.parametrize("rule", RULES)
def test_rules_follow_units_and_counts_and_resist_ties_and_outliers(rule):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=1000), rng.integers(0, 4, 1000)
    h = jaxem.bandwidth(x, rule)
    assert 0.15 < h < 0.3
    assert jaxem.bandwidth(1e-100 * x, rule) == pytest.approx(1e-100 * h, rel=1e-5, abs=0)
    assert jaxem.bandwidth(1.7e9 + x, rule) == pytest.approx(h, rel=1e-4)
    assert jaxem.bandwidth(np.r_[x, 1e12], rule) == pytest.approx(h, rel=0.15)
    assert jaxem.bandwidth(x, rule, weights=np.full(1000, 1e-3)) == pytest.approx(h, rel=1e-4)
    repeated = jaxem.bandwidth(x.repeat(w), rule)
    assert jaxem.bandwidth(x, rule, weights=w) == pytest.approx(repeated, rel=1e-4)
    assert 0.5 <= jaxem.bandwidth(np.round(x), rule) < 1
    assert 0 < jaxem.bandwidth(np.r_[np.zeros(900), x[:99], 99999], rule) < 1


def test_a_rule_on_several_columns_has_the_joint_rate():
    x = np.random.default_rng(0).uniform(size=(500, 2)) @ [[1, 5], [0, 10]]
    h = jaxem.bandwidth(x, "scott")
    np.testing.assert_allclose(h, x.std(axis=0, ddof=1) * 500 ** (-1 / 6), rtol=1e-3)
    np.testing.assert_array_equal(jaxem.fit(jaxem.KDE("scott"), x).params["bandwidth"], h)
    full = jaxem.fit(jaxem.KDE("scott", "full"), x).params["bandwidth"]
    np.testing.assert_allclose(full, gaussian_kde(x.T).covariance, rtol=2e-3)


# Bounds and adaptive widths

SQUARE = np.random.default_rng(0).random((272, 2)) ** [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jaxem.KDE([0.8, 0.1], bounds=[(0, 1), (0, None)], adaptive=True),
        jaxem.KDE([[0.2, 0.1], [0.1, 0.1]], kernel="biweight", bounds=[(0, 1), (None, 1)]),
    ],
    ids=repr,
)
def test_bounds_keep_all_the_mass_and_samples_and_grids_agree(model):
    fit = jaxem.fit(model, SQUARE)
    limits = np.clip(model.bounds, -2, 2)
    (a, b), density = fit.grid((21, 81), limits=limits)
    exact = np.exp(fit.log_prob(points_of((a, b)))).reshape(21, 81)
    assert simpson(simpson(exact, x=b), x=a) == pytest.approx(1, abs=5e-4)
    np.testing.assert_allclose(density, exact, atol=5e-3 * exact.max())
    assert (fit.log_prob([[-1e-9, 0.5], [1.01, 0.5]]) == -np.inf).all()
    drawn = fit.sample(50_000, seed=0)
    np.testing.assert_array_equal(drawn, drawn.clip(*model.bounds.T))
    for p, q in [(1, 0), (0, 1), (1, 1), (2, 0), (0, 2)]:
        moment = simpson(simpson(exact * b**q, x=b) * a**p, x=a)
        assert np.mean(drawn[:, 0] ** p * drawn[:, 1] ** q) == pytest.approx(moment, abs=0.006)
    np.testing.assert_allclose(fit.posterior(SQUARE[:5]).sum(axis=1), 1)


def test_a_uniform_density_is_1_at_its_bounds_even_where_float32_rounds_them():
    x = np.r_[0.1, 1.1, 0.1 + np.random.default_rng(0).random(5000)].astype(np.float32)
    fit = jaxem.fit(jaxem.KDE("silverman", bounds=(0.1, 1.1)), x)
    np.testing.assert_allclose(np.exp(fit.log_prob(x[:2])), 1, atol=0.1)


@pytest.mark.slow
def test_em_learns_with_reflections_and_adaptive_widths():
    x = np.random.default_rng(0).exponential(size=(272, 1))
    fit = jaxem.fit(jaxem.KDE(bounds=(0, None), adaptive=True), x, tol=1e-12)

    def objective(h):
        terms = sum(kernel_matrix("gaussian", s * x, x, h, fit.params["widths"]) for s in (1, -1))
        return np.log((terms * (1 - np.eye(272))).sum(axis=1) / 271).sum()

    h = fit.params["bandwidth"]
    assert fit.objective == pytest.approx(objective(h)) == fit.log_likelihood
    assert objective(h) > max(objective(0.999 * h), objective(1.001 * h))


def test_adaptive_widths_are_abramsons():
    x, w = groups()[0], 1 + np.arange(272) % 3
    pilot = kernel_matrix("gaussian", x, x, 0.4) @ w
    widths = (pilot / np.exp(np.average(np.log(pilot), weights=w))) ** -0.5
    fit = jaxem.fit(jaxem.KDE(0.4, adaptive=True), x, weights=w)
    expected = kernel_matrix("gaussian", 2 * x, x, 0.4, widths) @ w / w.sum()
    np.testing.assert_allclose(np.exp(fit.log_prob(2 * x)), expected)
    expected = kernel_matrix("gaussian", x[:, 1:], x[:, 1:], 0.4, widths) @ w / w.sum()
    np.testing.assert_allclose(np.exp(fit.marginal(1).log_prob(x[:, 1])), expected)


# Grids


def points_of(axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def grid_error(fit, size=None, limits=None):
    """The largest error at the peak and at 200 other points, as a share of the peak."""
    axes, density = fit.grid(size, limits=limits)
    assert density.shape == tuple(map(len, axes)) and density.min() >= 0
    chances = (density.ravel() + 0.1 * density.mean()) / (1.1 * density.sum())
    chosen = np.r_[density.argmax(), np.random.default_rng(0).choice(density.size, 200, p=chances)]
    p = fit.params
    arguments = (points_of(axes)[chosen], p["centres"], p["bandwidth"], p.get("widths", 1.0))
    exact = kernel_matrix(fit.model.kernel, *arguments) @ p["weights"]
    return np.abs(density.ravel()[chosen] - exact).max() / exact.max()


@pytest.mark.parametrize(("d", "stated"), [(1, 2e-3), (2, 3e-3), (3, 5e-2)])
def test_a_grid_keeps_its_stated_error_even_on_spikes(d, stated):
    rng = np.random.default_rng(0)
    spikes = rng.normal(size=(4, d)).repeat(5000, axis=0)
    assert grid_error(jaxem.fit(jaxem.KDE(0.3), spikes)) < stated
    x = 1e9 + rng.normal(size=(20_000, d))
    h = 0.1 * (np.eye(d) + 0.5)
    assert grid_error(jaxem.fit(jaxem.KDE(h), x, weights=rng.random(20_000))) < stated / 5


@pytest.mark.parametrize("kernel", PROFILES)
def test_every_kernel_fills_a_grid(kernel):
    x = np.random.default_rng(0).normal(size=(20_000, 2))
    model = jaxem.KDE([0.2, 0.3], kernel=kernel)
    assert grid_error(jaxem.fit(model, x), (100, 120)) < (1e-2 if kernel == "tophat" else 1e-3)
    assert grid_error(jaxem.fit(model, x[:50]), 30) < 2e-6
    stated = {"gaussian": 0.003, "biweight": 0.003, "exponential": 0.12, "tophat": 1}
    assert grid_error(jaxem.fit(model, x[:4].repeat(5000, axis=0))) < stated.get(kernel, 0.05)


def test_a_grid_is_right_however_coarse_narrow_or_far_flung(monkeypatch):
    x = np.r_[np.random.default_rng(0).normal(size=(20_000, 2)), [[1e12, -1e12]]]
    fit = jaxem.fit(jaxem.KDE(0.2), x)
    for size, limits in [(5, (-2, 2)), (64, (0, 1e-6)), (200, [(1, 9), (-1, 0)]), (9, (0, 1e12))]:
        assert grid_error(fit, size, limits) < 1e-3
    assert not fit.grid(limits=(50, 60)).density.any()
    monkeypatch.setattr(kde_grid, "_MOST_CELLS", 2**16)
    assert grid_error(fit, limits=(-3, 3)) < 1e-3


def test_an_adaptive_grid_and_a_sampled_pilot_follow_the_density():
    x = np.random.default_rng(0).normal(size=30_000)
    fit = jaxem.fit(jaxem.KDE(0.15, adaptive=True), x)
    assert grid_error(fit) < 1e-3
    inner = np.abs(x) < 2
    np.testing.assert_allclose(fit.params["widths"][inner], np.exp((x[inner] ** 2 - 1) / 4), 0.1)


# Large data


@pytest.mark.slow
def test_a_million_sorted_rows_learn_from_a_sample_and_keep_every_kernel():
    x = np.sort(np.random.default_rng(0).normal(size=10**6))
    fit = jaxem.fit(jaxem.KDE(max_rows=2000), x)
    assert fit.converged and len(fit.params["centres"]) == fit.n_observations == 10**6
    assert 0.5 < fit.params["bandwidth"][0] / (1.06 * 1e6**-0.2) < 1.6
    assert fit.log_likelihood == pytest.approx(norm.logpdf(x).sum(), rel=0.03)
    (axis,), density = fit.grid()
    np.testing.assert_allclose(density, norm.pdf(axis), atol=0.006)
    assert "1,000,000 rows" in repr(fit) and "estimate from that sample" in repr(fit)


@pytest.mark.slow
def test_a_sample_is_not_misled_by_copies_heavy_rows_or_ties():
    rng = np.random.default_rng(0)
    x = rng.normal(size=272)

    def learned(values, weights=None):
        return jaxem.fit(jaxem.KDE(max_rows=272), values, weights=weights).params["bandwidth"][0]

    h = learned(x)
    assert learned(np.repeat(x, 20)) == pytest.approx(h, rel=1e-3)
    light = np.r_[np.ones(272), np.full(5000, 1e-9)]
    assert learned(np.r_[x, rng.normal(size=5000)], light) == pytest.approx(h, rel=1e-3)
    assert 0.5 <= learned(np.round(2 * rng.normal(size=5000))) < 0.6
    assert learned(np.r_[np.zeros(50_000), 1]) < 0.6


# Input


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxem.KDE("best"), "one of 'silverman'"),
        (lambda: jaxem.KDE(kernel="box"), "one of 'gaussian'"),
        (lambda: jaxem.KDE(adaptive=2), "from 0 to 1"),
        (lambda: jaxem.KDE(bounds=(1, 0)), "below its high"),
        (lambda: jaxem.KDE(bounds=5), "one such pair"),
        (lambda: jaxem.fit(jaxem.KDE(bounds=(0, 1)), [0.5, 2]), "2.0 in row 1, outside the bounds"),
        (lambda: jaxem.fit(jaxem.KDE(bounds=[(0, 1)] * 3), SQUARE), "3 pairs, for 2 columns"),
        (lambda: jaxem.fit(jaxem.KDE(1e6, bounds=(0, 1)), SQUARE), "the limit is 10,000"),
        (lambda: jaxem.bandwidth([1, 1, 1], "sj"), "column 0 is constant"),
        (lambda: jaxem.bandwidth([1, np.nan, 2]), "NaN in row 1"),
        (lambda: jaxem.fit(jaxem.KDE(1), np.eye(4)).grid(), "1 to 3 columns"),
        (lambda: jaxem.fit(jaxem.KDE(1), SQUARE).grid(10**5), "lower the size"),
        (lambda: jaxem.fit(jaxem.KDE(1), SQUARE).grid(limits=(99, None)), "leave no room"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        jaxem.KDE(kernel="epanechnikov", adaptive=True, bounds=[(0, 1), None]),
        jaxem.KDE(covariance="full", bounds=(0, None)),
    ],
    ids=repr,
)
def test_it_passes_check_model(model):
    check_model(model, SQUARE[:60])
