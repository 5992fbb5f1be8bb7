"""Standard errors, against R's and against Hessians taken by finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxem
from jaxem import constraints
from jaxem.analysis.resampling import aligned
from jaxem.analysis.uncertainty import _optimum
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import own_the_cores
from jaxem.families import Bernoulli, LinearRegression, Poisson

DEATHS = np.arange(10.0), np.array([162.0, 267, 271, 185, 111, 61, 27, 8, 3, 1])


def by_differences(log_likelihood, natural, point):
    """The errors of `natural(u)`, from a numerical Hessian in u and the delta method."""
    steps = 2e-4 * np.eye(len(point))

    def slope(function, u):
        return np.array([function(u + h) - function(u - h) for h in steps]) / 4e-4

    hessian = slope(lambda u: slope(log_likelihood, u), point)
    jacobian = slope(natural, point)
    return np.sqrt(np.diag(jacobian.T @ np.linalg.solve(-hessian, jacobian)))


def in_r_order(errors):
    upper = [one[np.triu_indices(2)] for one in errors["covariance"]]
    return np.r_[errors["weights"][0], errors["mean"].ravel(), *upper]


def fit_faithful(x, faithful, covariance="full", **options):
    start = (faithful[:, 0] > 3).astype(int)
    return jaxem.fit(jaxem.GMM(2, covariance, **options), x, init=start, tol=1e-14)


@pytest.fixture(scope="module")
def fit(faithful):
    return fit_faithful(faithful, faithful)


@pytest.mark.parametrize(
    ("method", "key", "tolerance"),
    [
        ("observed", "se_observed_information", 1e-5),
        ("sandwich", "se_sandwich", 1e-5),
        ("bootstrap", "se_bootstrap", 0.1),  # Both sides have a Monte Carlo error of 2 or 3%.
    ],
)
def test_faithful_matches_r(fit, faithful, references, method, key, tolerance):
    errors = jaxem.standard_errors(fit, faithful, method=method, n_boot=1000, progress=False)
    assert jax.tree.map(np.shape, errors) == jax.tree.map(np.shape, fit.params)
    expected = references["faithful_standard_errors"][key]
    np.testing.assert_allclose(in_r_order(errors), expected, rtol=tolerance)


def test_death_notices_match_r(references):
    start = {"weights": [0.3, 0.7], "rate": [1.0, 2.5]}
    fit = jaxem.fit(jaxem.Mixture(Poisson(), 2), DEATHS[0], weights=DEATHS[1], init=start)
    errors = jaxem.standard_errors(fit, DEATHS[0], weights=DEATHS[1])
    expected = references["death_notices"]["se_observed_information"]
    np.testing.assert_allclose(np.r_[errors["weights"][0], *errors["rate"]], expected, rtol=1e-4)


def test_missing_cells_match_lavaan(load, references):
    x = load("airquality.csv", 4)
    errors = jaxem.standard_errors(jaxem.fit(jaxem.GMM(1), x), x)
    np.testing.assert_allclose(errors["mean"][0], references["airquality_missing"]["se_mean"], 1e-4)
    assert errors["weights"] == 0


def test_units_offset_and_column_order_do_not_matter(fit, faithful):
    scale = np.array([1e-9, 1e7])
    frame = pd.DataFrame((faithful + 1e5) * scale, columns=["eruptions", "waiting"])
    errors = jaxem.standard_errors(fit_faithful(frame, faithful), frame[["waiting", "eruptions"]])
    expected = jaxem.standard_errors(fit, faithful)
    np.testing.assert_allclose(errors["mean"], expected["mean"] * scale, rtol=1e-6)
    unit = np.outer(scale, scale)
    np.testing.assert_allclose(errors["covariance"], expected["covariance"] * unit, rtol=1e-6)


def check_covariance_family(code, x):
    """Write Σₖ with a volume, a shape and an angle, each shared or not as the code says."""
    fit = fit_faithful(x, x, code)
    key = "variance" if code[2] == "I" else "covariance"
    sigma = [np.diag(s) if key == "variance" else s for s in fit.params[key]]
    values, vectors = (
        (np.diagonal(sigma, 0, 1, 2), None) if code[2] == "I" else np.linalg.eigh(sigma)
    )
    angle = np.zeros(2) if vectors is None else np.arctan(vectors[:, 1, 0] / vectors[:, 0, 0])
    parts = np.log(values).mean(axis=1), np.log(values[:, 0] / values[:, 1]) / 2, angle
    sizes = ["IEV".index(letter) for letter in code]
    point = np.r_[fit.params["weights"][0], fit.params["mean"].ravel()]
    point = np.r_[point, *(part[:n] for part, n in zip(parts, sizes, strict=True))]
    unit = np.r_[np.ones(len(point) - sizes[2]), np.full(sizes[2], 0.1)]

    def covariances(u):
        parts = np.split((u * unit)[5:], np.cumsum(sizes)[:2])
        volume, shape, angle = (np.resize(part, 2) for part in parts)
        axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        return np.einsum("ijk,jk,ljk->kil", axes, np.exp([volume + shape, volume - shape]), axes)

    def log_likelihood(u):
        pairs = zip(u[1:5].reshape(2, 2), covariances(u), strict=True)
        return np.log(
            [u[0], 1 - u[0]] @ np.array([stats.multivariate_normal.pdf(x, *p) for p in pairs])
        ).sum()

    def natural(u):
        sigma = covariances(u)
        return np.r_[u[:5], (np.diagonal(sigma, 0, 1, 2) if key == "variance" else sigma).ravel()]

    assert log_likelihood(point / unit) == pytest.approx(fit.log_likelihood)
    errors = jaxem.standard_errors(fit, x, progress=False)
    found = np.r_[errors["weights"][0], errors["mean"].ravel(), errors[key].ravel()]
    expected = by_differences(log_likelihood, natural, point / unit)
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("code", ["EVI"])
def test_constrained_covariances(code, faithful):
    check_covariance_family(code, faithful)


def two_normals(x, weight, first, second, sd):
    return np.log(
        weight * stats.norm.pdf(x, first, sd) + (1 - weight) * stats.norm.pdf(x, second, sd)
    ).sum()


class Undeclared(jaxem.LatentVariableModel):
    """Two normals with one variance, which is stored twice. It declares no constraints."""

    n_components = 2

    def init(self, key, batch):
        return {"pi": np.full(2, 0.5), "mu": np.array([2.0, 4.0]), "var": np.ones(2)}

    def log_joint(self, params, batch):
        sd = jnp.sqrt(params["var"])
        return jnp.log(params["pi"]) + norm.logpdf(batch.x, params["mu"], sd)

    def e_step(self, params, batch):
        return jaxem.Categorical(self.log_joint(params, batch))

    def statistics(self, params, batch, q):
        x, w = batch.x[:, 0], batch.weights
        return w.sum(), w @ q.probs, (w * x) @ q.probs, w @ x**2

    def m_step(self, params, stats):
        n, counts, sums, squares = stats
        variance = (squares - (sums**2 / counts).sum()) / n
        return {"pi": counts / n, "mu": sums / counts, "var": jnp.full(2, variance)}

    def expected_log_joint(self, params, batch, q):
        return q.expect(self.log_joint(params, batch))


class HalfDeclared(Undeclared):
    """Its constraints do not say that the variances are equal."""

    constraints = {
        "pi": constraints.simplex(),
        "mu": constraints.real(),
        "var": constraints.positive(),
    }


@pytest.mark.parametrize("model", [Undeclared(), HalfDeclared()], ids=repr)
def test_a_model_whose_m_step_alone_ties_its_parameters(model, faithful):
    x = faithful[:, 0]
    fit = jaxem.fit(model, x, tol=1e-14)
    errors = jaxem.standard_errors(fit, x, progress=False)
    point = np.r_[fit.params["pi"][0], fit.params["mu"], fit.params["var"][0] ** 0.5]
    expected = by_differences(
        lambda u: two_normals(x, *u), lambda u: np.r_[u[0], u[:3], u[3] ** 2, u[3] ** 2], point
    )
    np.testing.assert_allclose(np.r_[errors["pi"], errors["mu"], errors["var"]], expected, 1e-4)


class Normal(jaxem.Family):
    """A log-density alone, in which only the sum of two parameters matters."""

    constraints = {"a": constraints.real(), "b": constraints.real(), "sd": constraints.positive()}

    def log_prob(self, params, x):
        return norm.logpdf(x, params["a"] + params["b"], params["sd"]).sum()


def test_fixed_and_unidentified_parameters_of_a_log_density(faithful):
    x, fixed = faithful[:, 0], {"sd": 0.4, "b": [0.0, np.nan]}
    start = {"a": [2.0, 4.0], "b": [0.0, 0.3]}
    fit = jaxem.fit(jaxem.Mixture(Normal(), 2, fixed=fixed), x, init=start, tol=1e-14)
    with pytest.warns(jaxem.StandardErrorWarning, match=r"not identified: a\[1\], b\[1\]$"):
        errors = jaxem.standard_errors(fit, x, progress=False)
    point = np.r_[fit.params["weights"][0], *(fit.params["a"] + fit.params["b"])]
    expected = by_differences(lambda u: two_normals(x, *u, 0.4), lambda u: u, point)
    np.testing.assert_allclose(errors["a"][:, 0], [expected[1], np.nan], rtol=1e-4)
    np.testing.assert_allclose(errors["weights"], expected[0], rtol=1e-4)
    np.testing.assert_array_equal(np.r_[errors["sd"], errors["b"]].ravel(), [0, 0, 0, np.nan])


def test_a_shared_parameter(faithful):
    x, model = faithful[:, 0], jaxem.Mixture(Normal(), 2, shared="sd", fixed={"b": 0.0})
    fit = jaxem.fit(model, x, init={"a": [2.0, 4.0]}, tol=1e-14)
    errors = jaxem.standard_errors(fit, x, progress=False)
    point = np.r_[fit.params["weights"][0], *fit.params["a"], fit.params["sd"][0]]
    expected = by_differences(lambda u: two_normals(x, *u), lambda u: np.r_[u, u[3]], point)
    np.testing.assert_allclose(
        np.r_[errors["weights"][0], *errors["a"], *errors["sd"]], expected, 1e-4
    )


def test_probabilities_on_the_boundary_leave_the_others_right(load):
    x = load("carcinoma.csv")
    fit = jaxem.fit(jaxem.Mixture(Bernoulli(), 2), x, init=(x.sum(axis=1) > 3).astype(int))
    (name,) = fit.params.keys() - {"weights"}
    p = fit.params[name]
    is_inside = (p > 1e-3) & (p < 1 - 1e-3)
    with pytest.warns(jaxem.StandardErrorWarning, match="on a boundary") as caught:
        errors = jaxem.standard_errors(fit, x, progress=False)
    assert len(caught) == 1 and "identified" not in str(caught[0].message)
    np.testing.assert_array_equal(np.isnan(errors[name]), ~is_inside)

    def log_likelihood(u):
        probs = p.round()
        probs[is_inside] = u[1:]
        return np.log(np.where(x[:, None], probs, 1 - probs).prod(axis=2) @ [u[0], 1 - u[0]]).sum()

    expected = by_differences(
        log_likelihood, lambda u: u, np.r_[fit.params["weights"][0], p[is_inside]]
    )
    np.testing.assert_allclose(np.r_[errors["weights"][0], errors[name][is_inside]], expected, 2e-3)


@pytest.mark.parametrize(("copies", "offset"), [(1, 0.0), (0, 1e7)])
def test_collinear_covariates_and_a_far_off_one(copies, offset):
    """The second covariate repeats the first, or is constant like the intercept."""
    u, noise = np.random.default_rng(0).normal(size=(2, 50))
    x = np.c_[u + offset, copies * u + 3 * (1 - copies), 2 * u + noise]
    fit = jaxem.fit(jaxem.Mixture(LinearRegression(), 1), x)
    with pytest.warns(jaxem.StandardErrorWarning, match="^NaN for what is not identified: coef"):
        errors = jaxem.standard_errors(fit, x, progress=False)["coefficients"][0]
    line = stats.linregress(u, x[:, 2])
    expected = [line.intercept_stderr, np.nan, np.nan] if copies else [np.nan, line.stderr, np.nan]
    np.testing.assert_allclose(errors, np.sqrt(48 / 50) * np.array(expected), rtol=1e-5)


def test_an_empty_component_and_twins():
    x, w = DEATHS
    model = jaxem.Mixture(Poisson(), 2)
    with pytest.warns(jaxem.DegenerateFitWarning):
        empty = jaxem.fit(model, x, weights=w, init={"weights": [1.0, 0.0], "rate": [1.0, 2.5]})
    with pytest.warns(match=r"boundary: weights\. .* not identified: rate\[1\]$"):
        errors = jaxem.standard_errors(empty, x, weights=w)
    np.testing.assert_allclose(errors["rate"][:, 0], [np.sqrt(w @ x) / w.sum(), np.nan])

    twins = jaxem.fit(model, x, weights=w, init={"weights": [0.5, 0.5], "rate": [2.0, 2.0]})
    with pytest.warns(match="not identified: rate, weights$"):
        assert np.isnan(jaxem.standard_errors(twins, x, weights=w)["weights"]).all()


def test_known_labels_give_the_errors_of_separate_samples():
    x, w = DEATHS
    labels = np.arange(10) % 2
    fit = jaxem.fit(jaxem.Mixture(Poisson(), 2), x, weights=w, labels=labels, init=labels)
    errors = jaxem.standard_errors(fit, x, weights=w, labels=labels)
    expected = np.sqrt(np.bincount(labels, w * x)) / np.bincount(labels, w)
    np.testing.assert_allclose(errors["rate"][:, 0], expected)


def test_k_means_has_only_the_bootstrap():
    rng = np.random.default_rng(0)
    x, w = (
        np.float32(rng.normal(size=(100, 1)) + np.repeat([[0], [50]], 50, axis=0)),
        np.full(100, 4),
    )
    fit = jaxem.fit(jaxem.KMeans(2), x, weights=w, init=[[0.0], [50.0]])
    with pytest.raises(ValueError, match="no information matrix; use method='bootstrap'"):
        jaxem.standard_errors(fit, x, weights=w)
    errors = jaxem.standard_errors(
        fit, x, weights=w, method="bootstrap", n_boot=400, progress=False
    )
    expected = x.reshape(2, 50).std(axis=1) / np.sqrt(200)
    np.testing.assert_allclose(errors["mean"][:, 0], expected, rtol=0.12)
    assert not errors["weights"].any()


def test_swapped_components_are_put_back(fit, faithful):
    with own_the_cores(), Monitor("", False) as monitor:
        driver, params = _optimum(fit, faithful, None, None, None, monitor)
        found = aligned(driver, jax.tree.map(lambda a: a[::-1], params), params)
    jax.tree.map(np.testing.assert_array_equal, found, params)


def test_refusals(fit, faithful):
    for data, options, message in [
        (faithful[1:], {}, "had 272 rows"),
        (faithful * 1.1, {}, "on this data"),
        (faithful, {"method": "jackknife"}, "method must be one of"),
        (faithful, {"n_boot": 1}, "n_boot must be at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxem.standard_errors(fit, data, **options)
    with pytest.raises(TypeError, match="what jaxem.fit returned"):
        jaxem.standard_errors(fit.params, faithful)
    with pytest.warns(jaxem.ConvergenceWarning):
        early = jaxem.fit(jaxem.GMM(2), faithful, init=[[3.0, 70], [3.5, 72]], max_iter=1)
    with pytest.raises(ValueError, match="short of its optimum"):
        jaxem.standard_errors(early, faithful)
    with pytest.raises(ValueError, match="are the rows themselves"):
        jaxem.standard_errors(jaxem.fit(jaxem.KDE(bandwidth=1.0), faithful), faithful)
