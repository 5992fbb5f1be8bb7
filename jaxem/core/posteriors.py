"""Distributions q(Z) over each row's latent variable."""

import functools
import math
from abc import abstractmethod
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int

from jaxem.core.linalg import diagonal, factorise
from jaxem.core.module import Module
from jaxem.core.precision import keeps_precision


class Posterior(Module):
    """What an E-step returns.

    Attributes:
        log_evidence: Each row's term of the objective, which is log p(x | θ) in plain EM.
        log_confidence: The log probability of each row's mode, which ICL sums.
    """

    log_evidence: Float[Array, " row"]
    log_confidence: Any = 0.0

    @abstractmethod
    def entropy(self) -> Float[Array, " row"]:
        """H(q) for each row."""

    @abstractmethod
    def mode(self) -> Array:
        """The most probable value of each row's latent variable."""

    def given(self, labels: Int[Array, " row"]) -> Self:
        """This posterior with all mass on each known label; -1 leaves a row as it is."""
        raise TypeError(f"labels need a discrete latent variable, not {type(self).__name__}")


class Categorical(Posterior):
    """q(z = k) ∝ exp(log_joint[k] / T), which maximises E_q[log p(x, z)] + T·H(q).

    That maximum, T·logsumexp(log_joint / T), is the log evidence.

    Attributes:
        probs: The responsibilities, one row per row of data.
    """

    def __init__(self, log_joint: Float[Array, "row component"], temperature: Any = 1.0) -> None:
        self.probs, self.log_evidence, self.log_confidence = _normalise(log_joint, temperature)

    @classmethod
    def from_probs(cls, probs: Float[Array, "row component"]) -> Self:
        """Any distribution, such as a trial q for `elbo`. It carries no evidence."""
        return object.__new__(cls).replace(probs=probs, log_evidence=None)

    @keeps_precision
    def entropy(self) -> Float[Array, " row"]:
        """H(q) for each row."""
        return entr(self.probs).sum(axis=1)

    @keeps_precision
    def mode(self) -> Int[Array, " row"]:
        """The most probable component of each row."""
        return first_minimum(-jnp.asarray(self.probs).T)[1]

    @keeps_precision
    def expect(self, values: Float[Array, "row component"]) -> Float[Array, " row"]:
        """E_q[values] for each row. An impossible component adds 0, even if its value is -∞."""
        probs = jnp.asarray(self.probs).T
        return (probs * jnp.where(probs > 0, values.T, 0)).sum(axis=0)

    @keeps_precision
    def total(self, values: Float[Array, "row value"]) -> Float[Array, "component value"]:
        """Σₙ q(zₙ = k)·values[n], for each component k."""
        return jnp.matmul(self.probs.T, values)

    def given(self, labels: Int[Array, " row"]) -> Self:
        """This posterior with all mass on each known label; -1 leaves a row as it is."""
        probs = self.probs.T
        certain = jnp.arange(len(probs), dtype=labels.dtype)[:, None] == labels
        return self.replace(
            probs=jnp.where(labels < 0, probs, certain.astype(probs.dtype)).T,
            log_confidence=jnp.where(labels < 0, self.log_confidence, 0),
        )


class PointMass(Posterior):
    """All mass on one component: `Categorical` in the limit T → 0."""

    def __init__(
        self, labels: Int[Array, " row"], log_evidence: Float[Array, " row"], n_components: int
    ) -> None:
        self.labels = labels
        self.log_evidence = log_evidence
        self.n_components = n_components

    @classmethod
    def at_best(cls, log_joint: Float[Array, "row component"]) -> Self:
        """Put each row in its most probable component."""
        cost, labels = first_minimum(-log_joint.T)
        return cls(labels, -cost, log_joint.shape[1])

    @property
    @keeps_precision
    def probs(self) -> Float[Array, "row component"]:
        """The responsibilities, each 0 or 1."""
        dtype = self.log_evidence.dtype
        return jax.nn.one_hot(self.labels, self.n_components, dtype=dtype, axis=0).T

    @keeps_precision
    def entropy(self) -> Float[Array, " row"]:
        """Zero for each row."""
        return jnp.zeros_like(self.log_evidence)

    def mode(self) -> Int[Array, " row"]:
        """Each row's component."""
        return self.labels

    @keeps_precision
    def expect(self, values: Float[Array, "row component"]) -> Float[Array, " row"]:
        """Each row's value at its own component."""
        return jnp.take_along_axis(values, self.labels[:, None], axis=1)[:, 0]

    @keeps_precision
    def total(self, values: Float[Array, "row value"]) -> Float[Array, "component value"]:
        """The sum of `values` over each component's rows."""
        return _sum_by_label(values, self.labels, self.n_components)

    def given(self, labels: Int[Array, " row"]) -> Self:
        """This posterior with all mass on each known label; -1 leaves a row as it is."""
        return self.replace(labels=jnp.where(labels < 0, self.labels, labels))


Assignment = Categorical | PointMass


class Normal(Posterior):
    """q(z) = N(mean, covariance), for a continuous latent variable.

    Attributes:
        mean: One vector per row.
        covariance: One matrix per row, or a single one that all rows share.
    """

    def __init__(
        self,
        mean: Float[Array, "row factor"],
        covariance: Float[Array, "#row factor factor"],
        log_evidence: Any = None,
    ) -> None:
        self.mean = mean
        self.covariance = covariance
        self.log_evidence = log_evidence

    @keeps_precision
    def entropy(self) -> Float[Array, " row"]:
        """H(q) = log |2πe·covariance| / 2 for each row."""
        pivots = diagonal(factorise(jnp.asarray(self.covariance))[0])
        entropy = (jnp.log(pivots) + math.log(2 * math.pi * math.e) / 2).sum(axis=-1)
        return jnp.broadcast_to(entropy, self.mean.shape[:1])

    def mode(self) -> Float[Array, "row factor"]:
        """The mean."""
        return self.mean


@keeps_precision
def _normalise(log_joint: Any, temperature: Any) -> tuple[Array, Array, Array]:
    log_joint = jnp.asarray(log_joint)
    # A CPU vectorises along the last axis, so the longer axis goes there.
    axis = int(log_joint.shape[1] > log_joint.shape[0])
    scores = log_joint if axis else log_joint.T
    lowest = jnp.finfo(scores.dtype).min
    top = lax.stop_gradient(jnp.maximum(scores.max(axis, keepdims=True), lowest))
    temperature = jnp.asarray(temperature, scores.dtype)
    odds = jnp.exp((scores - top) * (1 / temperature))
    # A CPU sums down columns faster as a product.
    ones = jnp.ones((1, len(odds)), odds.dtype)
    total = odds.sum(1, keepdims=True) if axis else jnp.matmul(ones, odds, precision="highest")
    probs, log_total = odds * (1 / total), jnp.log(total).squeeze(axis)
    evidence = top.squeeze(axis) + temperature * log_total
    return probs if axis else probs.T, evidence, -log_total


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _sum_by_label(values: Array, labels: Array, n: int) -> Array:
    """A scattered sum suits a CPU. A TPU takes it row by row, and a GPU in no fixed order."""
    return lax.platform_dependent(
        cpu=lambda: jax.ops.segment_sum(values, labels, n, mode="promise_in_bounds"),
        default=lambda: jnp.tensordot(
            jax.nn.one_hot(labels, n, dtype=values.dtype), values, (0, 0)
        ),
    )


@functools.partial(jax.jit, inline=True)
def first_minimum(
    costs: Float[Array, "component row"],
) -> tuple[Float[Array, " row"], Int[Array, " row"]]:
    """Each row's lowest cost and its place. On a CPU, two `min`s are faster than one `argmin`."""

    def by_min(costs: Array, lowest: Array) -> Array:
        places = lax.broadcasted_iota(jnp.float32, costs.shape, 0)
        return (
            jnp.where(costs == lowest[None], places, len(costs) - 1).min(axis=0).astype(jnp.int32)
        )

    lowest = costs.min(axis=0)
    return lowest, lax.platform_dependent(
        costs, lowest, cpu=by_min, default=lambda costs, _: lax.argmin(costs, 0, jnp.int32)
    )
