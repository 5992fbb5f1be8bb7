"""The loops, the reduction, the bound, and a model written from scratch."""

import _thread
import inspect
import signal
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, count_compilations, groups, log_joint, steps
from jax.scipy.stats import norm
from scipy.special import softmax

import jaxem
from jaxem.engine import monitor

X, Z = groups(gap=3.0)
START = {
    "weights": np.array([0.4, 0.6]),
    "mean": np.array([[-1.0, 1.0], [2.0, 0.0]]),
    "covariance": np.array([np.eye(2), 2 * np.eye(2)]),
}


def numpy_em(params, x, w, n):
    for _ in range(n):
        r = softmax(log_joint(params, x), axis=1) * w[:, None]
        params = {
            "weights": r.sum(0) / w.sum(),
            "mean": r.T @ x / r.sum(0)[:, None],
            "covariance": np.array([np.cov(x.T, aweights=column, ddof=0) for column in r.T]),
        }
    return params


@pytest.mark.parametrize("n", [272, 5001, 200_003], ids=["one block", "several", "threads"])
def test_every_path_through_the_reduction_is_plain_em(n):
    x, w = groups(gap=3.0, n=n)[0], np.random.default_rng(1).uniform(0.1, 2, n)
    fit = steps(jaxem.GMM(2), x, START, 3, weights=w)
    assert_trees_close(fit.params, numpy_em(START, x, w, 3), rtol=1e-9)
    np.testing.assert_allclose(fit.posterior(x), softmax(log_joint(fit.params, x), 1), atol=1e-12)


def test_labels_start_large_data_too():
    x, z = groups(n=200_003)
    fit = jaxem.fit(jaxem.GMM(2), x, init=z, weights=np.ones(len(x)))
    np.testing.assert_allclose(fit.params["mean"], [x[::2].mean(0), x[1::2].mean(0)], atol=1e-8)


def test_the_steps_can_be_called_by_hand_in_float64():
    model, x = jaxem.GMM(2), X + 1e7
    start = START | {"mean": START["mean"] + 1e7}
    q = model.e_step(start, x)
    np.testing.assert_allclose(q.probs, softmax(log_joint(START, X), axis=1), atol=1e-8)
    np.testing.assert_array_equal(q.mode(), q.probs.argmax(axis=1))
    np.testing.assert_allclose(q.entropy(), -(q.probs * np.log(q.probs)).sum(axis=1), atol=1e-12)
    new = model.m_step(start, model.statistics(start, x, q))
    assert_trees_close(new, numpy_em(start, x, np.ones(len(x)), 1), rtol=1e-6)


@pytest.mark.parametrize(
    "model",
    [jaxem.GMM(2), jaxem.GMM(2, temperature=2.0), jaxem.KMeans(2), jaxem.KDE()],
    ids=repr,
)
def test_the_bound_is_tight_only_after_an_e_step(model):
    fit = jaxem.fit(model, X, n_init=1)
    q = model.e_step(fit.params, X)
    tight = jaxem.elbo(model, fit.params, X, q)
    assert tight.value == pytest.approx(fit.objective, abs=1e-8)
    assert tight.gap == pytest.approx(0, abs=1e-8)
    rng = np.random.default_rng(0)
    for size in (0.01, 1.0):
        other = (q.probs + size * model.hard) * np.exp(size * rng.normal(size=q.probs.shape))
        other /= other.sum(axis=1, keepdims=True)
        loose = jaxem.elbo(model, fit.params, X, other)
        assert loose.value < tight.value - 1e-6
        if not model.hard:
            ratio = np.divide(other, q.probs, out=np.ones_like(other), where=other > 0)
            assert loose.gap == pytest.approx(model.temperature * (other * np.log(ratio)).sum())


@pytest.mark.parametrize("model", [jaxem.GMM(2), jaxem.KMeans(2), jaxem.KDE()], ids=repr)
def test_a_second_fit_compiles_nothing(model, faithful):
    jaxem.fit(model, groups()[0]).log_prob(X)
    with count_compilations() as found:
        jaxem.fit(model, X * 5 + 1, seed=3, tol=1e-4, max_iter=777).log_prob(X)
        jaxem.fit(model, faithful, seed=4, algorithm="em")
    assert not found


def test_compilations_are_counted():
    with count_compilations() as found:
        jax.jit(lambda x: x + 1)(np.ones(3))
    assert found


def test_the_same_seed_gives_the_same_fit(faithful):
    a, b = (jaxem.fit(jaxem.GMM(3), faithful, seed=5) for _ in range(2))
    assert_trees_close((a.params, a.history), (b.params, b.history), rtol=0)


def test_run_under_jit_and_vmap_matches_fit():
    stack = np.stack([groups(gap=3.0, seed=seed)[0] for seed in range(3)])
    weights = np.random.default_rng(0).integers(0, 3, stack.shape[:2]).astype(float)
    stack[weights == 0] = np.nan

    def one(model, x, w):
        return jaxem.run(model, START, x, weights=w, max_iter=200)

    with jax.enable_x64():
        result = jax.device_get(jax.jit(jax.vmap(one, (None, 0, 0)))(jaxem.GMM(2), stack, weights))
    assert result.converged.all() and result.history.shape == (3, 201)
    for i in range(3):
        fit = jaxem.fit(jaxem.GMM(2), stack[i], weights=weights[i], init=START)
        assert result.objective[i] == pytest.approx(fit.objective, abs=1e-5)
        assert result.history[i, result.n_iter[i]] == result.objective[i]
        assert np.isnan(result.history[i, result.n_iter[i] + 1 :]).all()


def test_run_in_float32_from_random_starts_at_an_offset():
    x, model = (groups(n=50_000)[0] + 1e4).astype(np.float32), jaxem.GMM(2)
    keys = jax.random.split(jax.random.key(0), 4)
    result = jax.jit(jax.vmap(lambda key: jaxem.run(model, model.init(key, x), x)))(keys)
    assert result.params["mean"].dtype == np.float32 and result.converged.all()
    best = result.params["covariance"][result.objective.argmax()]
    np.testing.assert_allclose(best, [np.eye(2)] * 2, atol=0.03)


def test_products_ask_for_full_precision():
    lowered = jax.jit(lambda x: jaxem.run(jaxem.GMM(2), START, x)).lower(X.astype(np.float32))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_many_large_factorisations_do_not_deadlock():
    script = """
import jax, jaxem, numpy as np
x = np.random.default_rng(0).normal(size=(4, 500, 64)).astype(np.float32)
identities = np.tile(np.eye(64), (8, 1, 1))
start = {"weights": np.full(8, 1 / 8), "mean": x[0, :8], "covariance": identities}
run = jax.jit(jax.vmap(lambda x: jaxem.run(jaxem.GMM(8, prior=True), start, x, max_iter=5)))
assert all(np.isfinite(run(x).objective).all() for _ in range(3))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


class Contaminated(jaxem.LatentVariableModel):
    """N(μ, 1), or with a known chance N(μ, 25). Written with only the required methods."""

    def __init__(self, chance):
        self.chance = chance

    def log_joint(self, params, batch):
        scales, weights = jnp.array([1.0, 5.0]), jnp.array([1 - self.chance, self.chance])
        return jnp.log(weights) + norm.logpdf(batch.x, params["mu"], scales)

    def init(self, key, batch):
        return {"mu": jax.random.choice(key, batch.x[:, 0])}

    def e_step(self, params, batch):
        return jaxem.Categorical(self.log_joint(params, batch))

    def statistics(self, params, batch, q):
        precision = batch.weights * (q.probs @ jnp.array([1.0, 1 / 25]))
        return precision.sum(), precision @ batch.x[:, 0]

    def m_step(self, params, stats):
        return {"mu": stats[1] / stats[0]}

    def expected_log_joint(self, params, batch, q):
        return q.expect(self.log_joint(params, batch))


def test_a_model_of_ones_own_needs_no_registration():
    from scipy import optimize, stats

    x = np.random.default_rng(0).standard_t(2, 300) + 4
    fit = jaxem.fit(Contaminated(0.1), x)

    def loss(mu):
        return -np.log(0.9 * stats.norm.pdf(x, mu) + 0.1 * stats.norm.pdf(x, mu, 5)).sum()

    best = optimize.minimize_scalar(loss, (3, 5))
    assert fit.params["mu"] == pytest.approx(best.x, abs=1e-4)
    assert fit.log_likelihood == pytest.approx(-best.fun) and fit.n_params == 1
    assert f"mu: {best.x:.3f}"[:-1] in str(fit)
    assert jaxem.fit(Contaminated(0.1), x, init={"mu": 0}).objective == pytest.approx(fit.objective)


def test_a_float_attribute_is_traced_and_a_model_is_immutable():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def chance(model):
        return model.chance

    assert [float(chance(Contaminated(c))) for c in (0.25, 0.5)] == [0.25, 0.5]
    with pytest.raises(AttributeError, match="immutable"):
        Contaminated(0.1).chance = 0.2


class Restless(Contaminated):
    """Never stands still, so that with tol=0 it runs for as long as it is allowed to."""

    def init(self, key, batch):
        return super().init(key, batch) | {"clock": jnp.zeros(())}

    def m_step(self, params, stats):
        return super().m_step(params, stats) | {"clock": params["clock"] + 1}


def test_long_work_shows_progress_and_stops_on_ctrl_c(monkeypatch, capsys, request):
    # A job that a shell started in the background ignores the signal, and would never stop.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(monitor, "DELAY", 0.0)
    count, calls = monitor.Monitor.count, []

    def count_then_interrupt(self, *args):
        count(self, *args)
        calls.append(threading.current_thread())
        if len(calls) == 20:
            _thread.interrupt_main()

    monkeypatch.setattr(monitor.Monitor, "count", count_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxem.fit(Restless(0.1), X[:, 0], tol=0, max_iter=10**9)
    assert "passes" in capsys.readouterr().err
    assert jaxem.fit(Restless(0.1), X[:, 0], progress=False).converged
    assert not capsys.readouterr().err


def test_a_callers_strict_promotion_rules_change_nothing():
    x, model = X[:250].astype(np.float32), jaxem.GMM(2, "diag")

    def mean(x, start):
        return jaxem.run(model, start, x).params["mean"][0, 0]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        fit = jaxem.fit(model, x, n_init=2)
        log_prob, slopes = fit.log_prob(x), jax.grad(mean)(x, fit.params)
    assert log_prob.sum() == pytest.approx(fit.log_likelihood, rel=1e-5)
    assert slopes[:, 0].sum() == pytest.approx(1, rel=1e-3)


def test_a_model_shows_its_own_arguments():
    assert list(inspect.signature(jaxem.KMeans).parameters)[:2] == ["n_clusters", "temperature"]
