"""The check catches and names planted faults, and raises no false alarm."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import THOROUGH, groups, log_likelihood
from jax.scipy.stats import poisson

import jaxem

X, Z = groups(gap=2.5)
START = {"mean": np.array([[-1.0, 1.0], [1.0, 0.0]])}


class Faulty(jaxem.GMM):
    """Goes wrong by `size` once the first weight is within `window` of `trigger`."""

    def __init__(self, size, trigger=0.0, window=1.0):
        super().__init__(2)
        self.size, self.trigger, self.window = size, trigger, window

    def error(self, params):
        return jnp.where(jnp.abs(params["weights"][0] - self.trigger) < self.window, self.size, 0)


class WrongM(Faulty):
    def m_step(self, params, stats):
        new = super().m_step(params, stats)
        return new | {"mean": new["mean"] + self.error(params)}


class WrongE(Faulty):
    def e_step(self, params, batch):
        tilt = self.error(params) * jnp.array([1.0, -1.0])
        wrong = jaxem.Categorical(self.log_joint(params, batch) + tilt)
        return wrong.replace(log_evidence=super().e_step(params, batch).log_evidence)


@pytest.mark.parametrize(("kind", "culprit"), [(WrongM, "M-step"), (WrongE, "E-step")])
class TestPlantedFaults:
    def test_a_gross_fault_is_named(self, kind, culprit):
        with pytest.raises(jaxem.MonotonicityError, match=f"The {culprit} is at fault") as caught:
            jaxem.fit(kind(0.5), X, init=Z)
        error = pickle.loads(pickle.dumps(caught.value))
        assert error.culprit == culprit
        assert error.after < error.before == error.fit.history[-1]
        assert error.iteration == error.fit.n_iter + 1
        assert repr(error.before) in str(error) and repr(error.after) in str(error)
        assert not error.fit.converged
        assert log_likelihood(error.fit.params, X) == pytest.approx(error.before, abs=1e-9)

    def test_a_tiny_late_fault_is_named(self, kind, culprit):
        options = {"init": START, "algorithm": "em", "tol": 1e-15}
        optimum = float(jaxem.fit(kind(0.0), X, **options).params["weights"][0])
        with pytest.raises(jaxem.MonotonicityError) as caught:
            jaxem.fit(kind(1e-5, optimum, 1e-6), X, **options)
        assert caught.value.culprit == culprit
        assert caught.value.iteration > 50
        assert 0 < caught.value.before - caught.value.after < 1e-6

    def test_run_reports_through_its_status(self, kind, culprit):
        start = jaxem.fit(kind(0.0), X, init=START).params
        result = jaxem.run(kind(0.5), start, X)
        assert result.status == jaxem.Status.DECREASED and not result.converged
        np.testing.assert_allclose(result.params["mean"], start["mean"])


def test_a_fault_is_caught_among_restarts():
    with pytest.raises(jaxem.MonotonicityError, match="M-step"):
        jaxem.fit(WrongM(0.5), X)


def test_nan_is_never_converged():
    with pytest.raises(jaxem.MonotonicityError, match="not finite") as caught:
        jaxem.fit(WrongM(np.nan), X, init=START)
    assert caught.value.fit.status == jaxem.Status.NOT_FINITE
    assert np.isfinite(caught.value.fit.params["mean"]).all()


def test_running_out_of_iterations_warns():
    with pytest.warns(jaxem.ConvergenceWarning, match="3 iterations"):
        fit = jaxem.fit(jaxem.GMM(2), X, max_iter=3)
    assert not fit.converged and fit.n_iter == 3 and len(fit.history) == 4
    assert "NOT converged" in str(fit)


def test_a_density_that_cancels_digits_raises_no_false_alarm():
    class Counts(jaxem.Family):
        constraints = {"rate": jaxem.constraints.positive()}

        def log_prob(self, params, x):
            return poisson.logpmf(x, params["rate"]).sum()

        def m_step(self, params, stats):
            return {"rate": stats.total / stats.count}

    for seed in range(5):
        x = np.random.default_rng(seed).poisson(20_000 + 250 * Z).astype(np.float32)
        rates = np.sort(jaxem.fit(jaxem.Mixture(Counts(), 2), x).params["rate"][:, 0])
        np.testing.assert_allclose(rates, [20_000, 20_250], atol=150)


def awkward_data(seed, n, dtype):
    """Three groups at a random scale and offset, with one of seven troubles."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(3, 5)) * 10 ** rng.uniform(-1, 3)
    x = rng.normal(size=(n, 5)) @ rng.normal(size=(5, 5)) + centres[rng.integers(3, size=n)]
    match seed % 7:
        case 1:
            x[:, 1] = 3.1 * x[:, 0]
        case 2:
            x[:, 2] = 7
        case 3:
            x = np.round(x / 2)
        case 4:
            x[0] = 1e5
        case 5:
            x *= 10 ** rng.uniform(-3, 3, 5)
        case 6:
            x[: n // 3] = x[0]
    x += rng.normal(size=5) * 10 ** rng.uniform(0, 4)
    return (x * 10 ** rng.uniform(-6, 6)).astype(dtype)


HONEST = [jaxem.GMM(3), jaxem.GMM(3, "VEV"), jaxem.KMeans(12), jaxem.KDE()]
if THOROUGH:
    HONEST += [jaxem.GMM(3, code) for code in ("EEE", "VVI", "VII", "VEE", "EVE", "VVE", "EEV")]
    HONEST += [jaxem.GMM(3, code) for code in ("EVV", "VEI", "EVI", "EII", "EEI")]
    HONEST += [jaxem.GMM(3, prior=True), jaxem.GMM(3, temperature=0), jaxem.GMM(3, temperature=0.5)]
    HONEST += [jaxem.BayesianGMM(4), jaxem.KMeans(3), jaxem.KDE(covariance="full")]


@pytest.mark.filterwarnings(
    "ignore::jaxem.ConvergenceWarning", "ignore::jaxem.DegenerateFitWarning"
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestHonestFits:
    def check(self, model, x, seed, max_iter):
        tol = None if seed % 3 else 0  # With 0, the fit stays where only rounding moves it.
        fit = jaxem.fit(model, x, n_init=2, seed=seed, tol=tol, max_iter=max_iter, progress=False)
        assert fit.status in (jaxem.Status.CONVERGED, jaxem.Status.MAX_ITER)
        assert np.isfinite(fit.history).all()

    @pytest.mark.parametrize("model", HONEST, ids=repr)
    def test_small_data(self, model, dtype):
        for seed in range(28 if THOROUGH else 14):
            self.check(model, awkward_data(seed, 200, dtype), seed, max_iter=150)

    @pytest.mark.parametrize("model", [jaxem.GMM(3), jaxem.KMeans(3)][: 1 + THOROUGH], ids=repr)
    def test_large_data(self, model, dtype):
        for seed in (0, 3, 15) if THOROUGH else (0,):
            self.check(model, awkward_data(seed, 10**7 if THOROUGH else 10**5, dtype), seed, 20)
