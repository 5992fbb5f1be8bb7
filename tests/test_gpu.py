"""Tests for a real GPU: `pytest -m gpu`.

With JAXEM_GPU_ON_CPU=1 they run on the CPU, which then takes the accelerators' paths and kernels.
That tests those paths and these tests, and says nothing about a GPU.
"""

import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, log_likelihood
from model_cases import MODELS, groups

import jaxem
from jaxem.engine import reduction

pytestmark = pytest.mark.gpu

COMPARED = ("gmm", "gmm_wide", "gmm_missing", "kmeans_by_product", "kde", "negative_binomial")


@pytest.fixture(autouse=True, scope="module")
def gpu():
    if jax.default_backend() == "gpu":
        yield
        return
    if not os.environ.get("JAXEM_GPU_ON_CPU"):
        pytest.skip("JAX sees no GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
        for module in ("jaxem.core.data", "jaxem.core.reading", "jaxem.fitting.job"):
            patch.setattr(f"{module}.is_on_device", lambda x: isinstance(x, jax.Array))
        jax.clear_caches()
        yield


def steps(model, x, n=5, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxem.ConvergenceWarning)
        return jaxem.fit(model, x, n_init=1, tol=0, max_iter=n, algorithm="em", **options)


def outcome(name):
    model, x = MODELS[name]
    fit = steps(model, x)
    return fit.objective, fit.params, fit.log_prob(x)


@pytest.fixture(scope="module")
def on_the_cpu():
    script = (
        "import pickle, sys; from test_gpu import COMPARED, outcome;"
        "pickle.dump({name: outcome(name) for name in COMPARED}, sys.stdout.buffer)"
    )
    path = os.pathsep.join(map(str, [Path(__file__).parent, Path(jaxem.__file__).parents[1]]))
    env = dict(os.environ, JAX_PLATFORMS="cpu", PYTHONPATH=path)
    return pickle.loads(subprocess.check_output([sys.executable, "-c", script], env=env))


@pytest.mark.parametrize("name", COMPARED)
def test_a_fit_agrees_with_the_cpu(name, on_the_cpu):
    assert_trees_close(outcome(name), on_the_cpu[name], rtol=1e-6, atol=1e-8)


def test_float32_products_keep_their_digits():
    """TF32 keeps ten bits, which would be an error of 1e-3 in each term."""
    x = groups(64, n=4096).astype(np.float32)
    fit = steps(jaxem.GMM(2), x, init=np.arange(len(x)) // 20 % 2)
    exact = [log_likelihood(fit.params, row[None].astype(float)) for row in x[:64]]
    np.testing.assert_allclose(fit.log_prob(x[:64]), exact, rtol=5e-6)
    covariance = np.cov(x[fit.predict(x) == 0].T.astype(float), bias=True)
    np.testing.assert_allclose(fit.params["covariance"][0], covariance, atol=2e-5)


def test_kmeans_repeats_itself_exactly():
    x = groups(16, n=2**16).astype(np.float32)
    first, second = (steps(jaxem.KMeans(32), x, init=x[:32]) for _ in range(2))
    assert_trees_close(first.params, second.params, rtol=0)


def test_many_iterations_are_one_dispatch(monkeypatch):
    calls, jit = [], jax.jit

    def counting(function, **options):
        program = jit(function, **options)
        if function.__module__ != reduction.__name__:
            return program
        return lambda *args: calls.append(function.__name__) or program(*args)

    monkeypatch.setattr(jax, "jit", counting)
    reduction.compiled.cache_clear()
    x = np.random.default_rng(0).normal(size=(2**18, 4)).astype(np.float32)
    fit = steps(jaxem.GMM(8), x, 40, init={"mean": x[:8]})
    reduction.compiled.cache_clear()
    assert fit.n_iter == 40 and calls.count("iterate") == 1 and len(calls) < 4


def test_data_on_the_device_stays_there():
    x = np.tile(groups(8, n=2**16).astype(np.float32), (2**7, 1))
    rows, start = jax.device_put(x), {"mean": x[[0, 20]]}
    tracemalloc.start()
    try:
        fit = steps(jaxem.GMM(2), rows, 1, init=start)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2  # Starts are made on a sample, which does come to the host.
    assert_trees_close(fit.params, steps(jaxem.GMM(2), x[: 2**16], 1, init=start).params, atol=1e-4)


def test_run_moves_nothing_between_host_and_device():
    x = groups().astype(np.float32)
    start = steps(jaxem.GMM(2), x, 0).params
    run = jax.jit(lambda start, x: jaxem.run(jaxem.GMM(2), start, x))
    start, rows = jax.device_put((start, x))
    run(start, rows)
    with jax.transfer_guard("disallow"):
        result = jax.block_until_ready(run(start, rows))
    assert result.converged and result.params["mean"].devices() == rows.devices()
