"""`check_model` passes every built-in model, and names each kind of planted fault."""

import jax
import jax.numpy as jnp
import pytest
from family_cases import CASES
from helpers import THOROUGH, groups
from jax.scipy.stats import norm
from test_families import drawn

import jaxem
from jaxem.families.covariance import CODES
from jaxem.testing import ModelCheckError, check_model

X = groups(gap=4.0)[0]


@pytest.mark.parametrize(
    "model",
    [
        jaxem.GMM(2),
        jaxem.GMM(2, "VEI", prior=True),
        jaxem.BayesianGMM(3),
        jaxem.KMeans(2),
        jaxem.KDE(),
    ]
    + [jaxem.GMM(2, code) for code in CODES if THOROUGH],
    ids=repr,
)
def test_built_in_models_pass(model):
    assert check_model(model, X) is None


@pytest.mark.parametrize("name", CASES if THOROUGH else ["poisson", "linear_regression"])
def test_built_in_families_pass(name):
    assert check_model(CASES[name].family, drawn(name)) is None


class Normal(jaxem.Family):
    """Right, unless a fault is asked for."""

    constraints = {"loc": jaxem.constraints.real(), "scale": jaxem.constraints.positive()}

    def __init__(self, fault=""):
        self.fault = fault
        self.options = object.__new__(Opaque) if fault == "static" else None

    def log_prob(self, params, x):
        if self.fault == "branch" and x[0] > 0:
            return 0.0
        return norm.logpdf(x, params["loc"], params["scale"]).sum()

    def statistics(self, params, x):
        return x, x**2

    def m_step(self, params, stats):
        mean, square = (total / stats.count for total in stats.total)
        scale = params["scale"] if self.fault == "stuck" else jnp.sqrt(square - mean**2)
        return {"loc": mean, "scale": scale * (1.01 if self.fault == "biased" else 1)}

    def sample(self, key, params):
        scale = params["scale"] * (1.15 if self.fault == "wide" else 1)
        return params["loc"] + scale * jax.random.normal(key, scale.shape)


class Opaque:
    """Equal only to itself."""


class Planted(jaxem.Mixture):
    def __init__(self, fault):
        super().__init__(Normal(), 2)
        self.fault = fault

    def e_step(self, params, batch):
        q = super().e_step(params, batch)
        return q.replace(log_evidence=q.log_evidence + 0.01) if self.fault == "loose" else q

    def statistics(self, params, batch, q):
        if self.fault == "unweighted":
            batch = batch.replace(weights=jnp.minimum(batch.weights, 1))
        stats = super().statistics(params, batch, q)
        divisor = batch.weights.sum() if self.fault == "means" else 1
        return jax.tree.map(lambda total: total / divisor, stats)


@pytest.mark.parametrize(
    ("model", "check", "advice"),
    [
        (Normal("branch"), "traces", "jnp.where"),
        (Normal("static"), "traces", "compiled again"),
        (Planted("loose"), "bound", "not tight"),
        (Planted("means"), "adds", "sums over rows"),
        (Planted("unweighted"), "weights", "batch.weights"),
        (Normal("stuck"), "m_step", "changing 'scale'"),
        (Normal("biased"), "m_step", "M-step"),
        (Normal("wide"), "samples", "'scale'"),
    ],
    ids=lambda value: getattr(value, "fault", ""),
)
def test_a_planted_fault_is_named(model, check, advice):
    with pytest.raises(ModelCheckError, match=advice) as caught:
        check_model(model, X)
    assert list(caught.value.failures) == [check]
