"""What `fit` and prediction would run on a GPU or a TPU, lowered without the hardware."""

import contextlib
import inspect
import re

import jax
import numpy as np
import pytest
from model_cases import MAIN, MODELS, OTHERS, groups

import jaxem
from jaxem.core.linalg import factorise
from jaxem.core.module import Module
from jaxem.engine import reduction

PRODUCT = re.compile(r"stablehlo\.(dot_general|dot|convolution)\b.*")


class Lowered(Exception):
    """Ends a call at the program that it was made for, which is then never compiled."""


class Accelerator:
    """Lowers each of the engine's programs for one platform, and checks it."""

    def __init__(self, platform, jit):
        self.platform, self.jit, self.last = platform, jit, ()

    def __call__(self, function, **options):
        program = self.jit(function, **options)
        if function.__module__ != reduction.__name__:
            return program

        def call(*args):
            self.args = args
            self.text = jax.export.export(program, platforms=[self.platform])(*args).mlir_module()
            check(self.text, self.platform, function.__name__)
            if function.__name__ in self.last:
                raise Lowered
            return program(*args)

        return call

    @contextlib.contextmanager
    def until(self, *names):
        self.last = names
        with pytest.raises(Lowered):
            yield


def check(text, platform, name):
    for product in PRODUCT.finditer(text):
        assert product[0].count("HIGHEST") == 2, f"{name} has a product in low precision"
    assert not re.search("lapack_|callback", text), f"{name} leaves the device"
    assert platform != "tpu" or "f64>" not in text, f"{name} needs float64"


@pytest.fixture(params=["cuda", "tpu"])
def accelerator(request, monkeypatch):
    found = Accelerator(request.param, jax.jit)
    monkeypatch.setattr(jax, "default_backend", lambda: request.param.replace("cuda", "gpu"))
    monkeypatch.setattr(jax, "jit", found)
    reduction.compiled.cache_clear()
    yield found
    reduction.compiled.cache_clear()


@pytest.mark.parametrize(
    "name", [*MAIN, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_the_step_and_prediction_lower(name, accelerator):
    model, x = MODELS[name]
    x = x.astype(np.float32)
    with accelerator.until("iterate"):
        jaxem.fit(model, x, n_init=1, init={} if hasattr(model, "family") else None)
    model, state = accelerator.args[:2]
    params = model.conclude(jax.device_get(state.params), -1.0)
    density = jaxem.Density(model, params, None, x.dtype, np.zeros(x.shape[1]))
    calls = [
        density.log_prob,
        density.predict,
        density.posterior,
        density.transform,
        density.impute,
    ]
    for call in [*calls, lambda x: density.sample(3)]:
        with contextlib.suppress(NotImplementedError), accelerator.until("_map_blocks", "_sample"):
            call(x)


def test_an_online_step_lowers(accelerator):
    x = groups().astype(np.float32)
    with accelerator.until("update"):
        jaxem.Online(jaxem.GMM(2), init={"mean": x[:2]}, warm_up=0).update(x)


def test_the_check_can_fail():
    x = np.ones((2, 2), np.float32)
    text = jax.export.export(jax.jit(lambda x: x @ x), platforms=["tpu"])(x).mlir_module()
    with pytest.raises(AssertionError, match="low precision"):
        check(text, "tpu", "a bare product")


def test_kernels_follow_the_platform():
    def kernels(costs, matrices):
        return jaxem.PointMass.at_best(costs).total(costs), factorise(matrices)

    args = np.ones((8, 3), np.float32), np.ones((5, 20, 20), np.float32)
    cpu, cuda = (
        jax.export.export(jax.jit(kernels), platforms=[platform])(*args).mlir_module()
        for platform in ("cpu", "cuda")
    )
    for in_turn in ("stablehlo.scatter", "stablehlo.while"):
        assert in_turn in cpu and in_turn not in cuda
    assert "argmin" in cuda and "argmin" not in cpu


def test_every_public_model_and_family_has_a_case():
    def kinds(value):
        if isinstance(value, tuple | list):
            return set().union(*map(kinds, value))
        return (
            {type(value)} | kinds([*vars(value).values()]) if isinstance(value, Module) else set()
        )

    bases = (jaxem.LatentVariableModel, jaxem.Family)
    public = {
        value
        for module in (jaxem, jaxem.families)
        for value in vars(module).values()
        if inspect.isclass(value) and issubclass(value, bases) and not inspect.isabstract(value)
    }
    assert len(public) > 20 and not public - kinds([model for model, _ in MODELS.values()])
