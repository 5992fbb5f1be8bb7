"""The Gaussian mixture against mclust and SciPy, and its invariances."""

import numpy as np
import pytest
from helpers import assert_trees_close, groups, log_joint, matrices, same_partition
from scipy import integrate, optimize, stats
from scipy.special import logsumexp, softmax

import jaxem
from jaxem.core.precision import allow_float64
from jaxem.families import covariance

CASES = [("faithful_k3", "faithful.csv", 2), ("iris_k3", "iris.csv", 4)]


@pytest.mark.parametrize("code", covariance.CODES)
def test_each_family_matches_mclust(code, references, load):
    extra = [("faithful_k2", "faithful.csv", 2)] * (code in covariance.ALIASES.values())
    name = {v: k for k, v in covariance.ALIASES.items()}.get(code, code)
    for key, file, n_columns in CASES + extra:
        case = references["gmm_families"][key]
        expected = case["families"][code]
        fit = jaxem.fit(jaxem.GMM(case["K"], name), load(file, n_columns), init=case["partition"])
        target = expected["loglik_direct" if code == "VVE" else "loglik"]
        assert fit.log_likelihood == pytest.approx(target, abs=1e-6, rel=0)
        assert fit.n_params == expected["n_params"]
        if code != "VVE":
            assert fit.bic == pytest.approx(-expected["bic"], abs=1e-5)
            np.testing.assert_allclose(matrices(fit.params), expected["covariances"], 0.01, 1e-3)


@pytest.mark.parametrize("code", ["EII", "VII", "EEI", "EVI", "VVI"])
def test_a_binding_floor_is_the_constrained_maximum(code):
    sample, count = np.array([[9.0, 0.2, 0.01], [0.5, 0.4, 0.3]]), np.array([30.0, 10.0])

    def cost(logs):
        return count @ (logs + sample * np.exp(-logs)).sum(axis=1)

    def outside_family(flat):
        logs = flat.reshape(2, 3)
        volume, shape = logs.sum(axis=1), np.diff(logs, axis=1)
        volume = {"E": [volume[0] - volume[1]], "V": []}[code[0]]
        return np.r_[volume, {"I": shape.ravel(), "E": shape[0] - shape[1], "V": []}[code[1]], 0][
            :-1
        ]

    equalities = [] if code == "VVI" else {"type": "eq", "fun": outside_family}
    options = {"bounds": [(0, None)] * 6, "constraints": equalities, "tol": 1e-12}
    best = optimize.minimize(lambda f: cost(f.reshape(2, 3)), np.ones(6), method="SLSQP", **options)
    with allow_float64():
        found = np.log(covariance.maximise(code, sample, count, np.ones((2, 3)), np.ones(3)))
    np.testing.assert_allclose(found.ravel(), best.x, atol=1e-4)


def test_scores_match_scipy(faithful):
    fit = jaxem.fit(jaxem.GMM(3), faithful)
    joint = log_joint(fit.params, faithful)
    total, r = logsumexp(joint, axis=1), softmax(joint, axis=1)
    np.testing.assert_allclose(fit.log_prob(faithful), total, rtol=1e-12)
    np.testing.assert_array_equal(fit.predict(faithful), r.argmax(axis=1))
    assert fit.aic == pytest.approx(2 * 17 - 2 * total.sum())
    assert fit.icl == pytest.approx(fit.bic - 2 * np.log(r.max(axis=1)).sum())
    assert (np.diff(fit.history) > -1e-9).all() and len(fit.history) == fit.n_iter + 1


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_samples_are_independent_draws_from_the_fit(kind, faithful):
    fit = jaxem.fit(jaxem.GMM(2, kind), faithful)
    x, direction = fit.sample(4000, seed=0), np.array([1.0, -0.05])
    means = fit.params["mean"] @ direction
    sds = np.sqrt(direction @ matrices(fit.params) @ direction)

    def cdf(t):
        return stats.norm.cdf(t[:, None], means, sds) @ fit.params["weights"]

    assert min(stats.kstest(x[:n] @ direction, cdf).pvalue for n in (200, 4000)) > 0.01
    np.testing.assert_array_equal(x, fit.sample(4000, seed=0))
    assert fit.sample(0).shape == (0, 2) and (fit.sample(3) != fit.sample(3)).all()


@pytest.mark.parametrize("seed", range(3))
class TestInvariance:
    def test_shift_scale_and_row_order(self, seed):
        rng, x = np.random.default_rng(seed), groups(gap=3.0, seed=seed)[0]
        scale, order = 10 ** rng.uniform(-6, 6, 2), rng.permutation(len(x))
        y = ((x + 1e4 * rng.normal(size=2)) * scale)[order]
        a, b = jaxem.fit(jaxem.GMM(2), x), jaxem.fit(jaxem.GMM(2), y)
        jacobian = len(x) * np.log(scale).sum()
        assert b.log_likelihood + jacobian == pytest.approx(a.log_likelihood, abs=1e-4)
        assert same_partition(a.predict(x)[order], b.predict(y))

    def test_dtype(self, seed):
        x = groups(gap=3.0, seed=seed)[0].astype(np.float32)
        a, b = jaxem.fit(jaxem.GMM(2), x), jaxem.fit(jaxem.GMM(2), x.astype(np.float64))
        assert a.log_likelihood == pytest.approx(b.log_likelihood, abs=2e-3)

    @pytest.mark.parametrize("model", [jaxem.GMM(2), jaxem.GMM(2, prior=True), jaxem.KMeans(2)])
    def test_weights_are_repeats(self, seed, model):
        x = groups(gap=3.0, seed=seed)[0]
        w = np.random.default_rng(seed).permutation(np.r_[[0] * 10, [1] * 257, [3] * 5])
        x[w == 0] = [np.inf, np.nan]
        start, repeated = np.array([[0.0, 0.0], [3.0, 0.0]]), np.repeat(x, w, axis=0)
        # Plain EM agrees step for step. Rounding can decide a last jump, within the tolerance.
        for algorithm, tolerance in (("em", 1e-9), ("auto", 1e-5)):
            a = jaxem.fit(model, x, weights=w, init=start, algorithm=algorithm)
            b = jaxem.fit(model, repeated, init=start, algorithm=algorithm)
            assert_trees_close((a.params, a.bic), (b.params, b.bic), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 6000.0), (np.float64, 1e8)])
def test_far_apart_groups_keep_their_variances(dtype, gap):
    x = (groups(gap)[0] + [0, 5e5]).astype(dtype)
    fit = jaxem.fit(jaxem.GMM(2), x)
    expected = [np.cov(x[k::2].astype(float).T, ddof=0) for k in (0, 1)]
    np.testing.assert_allclose(fit.params["covariance"][fit.predict(x[:2])], expected, atol=1e-5)


def test_constant_and_collinear_columns_fit_and_are_named():
    x, z = groups()
    for data, note in [
        (x * [1, 0] + 2024, "column 1 is constant"),
        (x[:, :1] * [1e5, 3.28e5], "column 0, column 1 are collinear"),
    ]:
        fit = jaxem.fit(jaxem.GMM(2), data)
        assert same_partition(fit.predict(data), z) and note in str(fit)
        variance = fit.params["covariance"][fit.predict(data[:1])[0], 0, 0]
        assert variance == pytest.approx(data[::2, 0].var(), rel=1e-6)


def test_a_start_outside_the_family_is_moved_into_it(faithful):
    fit = jaxem.fit(jaxem.GMM(2, "tied"), faithful, init=jaxem.fit(jaxem.GMM(2), faithful))
    assert fit.log_likelihood == pytest.approx(jaxem.fit(jaxem.GMM(2, "tied"), faithful).objective)


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_the_joint_is_a_marginal_times_a_conditional(kind, faithful):
    fit = jaxem.fit(jaxem.GMM(2, kind), faithful)
    marginal, conditional, grid = fit.marginal([0]), fit.conditional({0: 3.0}), np.arange(20, 120.0)
    joint = fit.log_prob(np.column_stack([np.full(100, 3.0), grid]))
    np.testing.assert_allclose(marginal.log_prob([3.0]) + conditional.log_prob(grid), joint)
    assert integrate.trapezoid(np.exp(conditional.log_prob(grid)), grid) == pytest.approx(1, 1e-4)
    assert conditional.sample(5, seed=0).shape == (5, 1)
    with pytest.raises(ValueError, match="no column 2"):
        fit.marginal([2])
