"""A generalised M-step for any family, from its log-density alone.

With q held at the old θ, Q splits into one term per component, Qₖ = Σ r·log p(x | θₖ). Its value,
gradient and Hessian in free coordinates add across batches. Each component takes a Newton step,
which a further pass shortens until Qₖ has not fallen. One such step per iteration converges at
EM's own rate (Lange, 1995).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.constraints import from_free, to_free
from jaxem.core.fixed import Fixed, keep_where, overlay
from jaxem.core.linalg import diagonal, eigh, outer
from jaxem.core.model import Params
from jaxem.core.module import Module
from jaxem.core.precision import cast_floats

_SHRINK = 0.25
_MOST_TRIALS = 16


class Slope(NamedTuple):
    """Each component's Qₖ near the current θ, and one unit of rounding in it."""

    value: Float[Array, " component"]
    gradient: Float[Array, "component free"]
    hessian: Float[Array, "component free free"]
    noise: Float[Array, " component"]


def weighted_log_probs(family: Any, params: Params, batch: Batch, r: Array) -> Array:
    """r·log p(x | θₖ), as components by rows. A row with r = 0 adds 0."""
    return r * jnp.where(r > 0, family.log_probs(params, batch).T, 0)


def slope(
    family: Any, params: Params, batch: Batch, r: Float[Array, "component row"], fixed: Fixed
) -> Slope:
    """One batch's share of each Qₖ and its first two derivatives."""
    move, zero = _coordinates(family, params, fixed)

    def value(change: Array) -> tuple[Array, Array]:
        terms = weighted_log_probs(family, move(change), batch, r)
        return terms.sum(), terms

    gradient, terms = jax.grad(value, has_aux=True)(zero)
    noise = jnp.finfo(batch.dtype).eps * jnp.abs(terms).sum(axis=1)
    return Slope(terms.sum(axis=1), gradient, _hessians(lambda c: value(c)[0], zero), noise)


class Ascent(Module):
    """Newton steps with backtracking, for all components at once.

    Attributes:
        params: The accepted θ: the old one for a component whose step has not yet passed.
        is_open: Which components are still trying.
    """

    def __init__(self, family: Any, params: Params, slope: Slope, fixed: Fixed) -> None:
        self.family, self.fixed, self.origin, self.params = family, dict(fixed), params, params
        move, zero = _coordinates(family, params, fixed)

        def log_prior(change: Array) -> Array:
            return family.log_priors(move(change))

        gradient = slope.gradient + jax.grad(log_prior)(zero)
        self.step = _newton(gradient, slope.hessian + _hessians(log_prior, zero))
        self.least = slope.value + self._log_priors(params) - slope.noise
        self.is_open = (self.step != 0).any(axis=1)
        self.n_trials = jnp.zeros((), jnp.int32)

    @property
    def done(self) -> Any:
        """Whether every component has settled."""
        return ~self.is_open.any() | (self.n_trials >= _MOST_TRIALS)

    @property
    def candidate(self) -> Params:
        """The θ that the next pass tries."""
        return _coordinates(self.family, self.origin, self.fixed)[0](self.step)

    def statistics(self, batch: Batch, r: Float[Array, "component row"]) -> Array:
        """One batch's share of each Qₖ at the candidate."""
        return weighted_log_probs(self.family, self.candidate, batch, r).sum(axis=1)

    def advance(self, value: Float[Array, " component"]) -> Self:
        """Accept the candidates whose Qₖ did not fall, and shorten the other steps."""
        candidate = self.candidate
        value = value + self._log_priors(candidate)
        passed = self.is_open & jnp.isfinite(value) & (value >= self.least)
        return self.replace(
            params=keep_where(passed, candidate, self.params),
            step=self.step * _SHRINK,
            is_open=self.is_open & ~passed,
            n_trials=self.n_trials + 1,
        )

    def _log_priors(self, params: Params) -> Array:
        each = jax.tree.map(lambda a: a[:, None], params)
        return jax.vmap(self.family.log_priors)(each)


def _coordinates(family: Any, params: Params, fixed: Fixed) -> tuple[Callable[..., Params], Array]:
    """θ as a function of a change in each component's free coordinates, and no change."""
    constraints = family.constraints
    params = cast_floats(params, jnp.result_type(*jax.tree.leaves(params)))

    def flatten(one: Params) -> tuple[Array, Any]:
        return ravel_pytree(to_free(constraints, one))

    def move_one(one: Params, change: Array) -> Params:
        free, unravel = flatten(one)
        return from_free(constraints, unravel(free + change), one)

    zero = jnp.zeros_like(jax.vmap(lambda one: flatten(one)[0])(params))
    return lambda change: overlay(jax.vmap(move_one)(params, change), fixed), zero


def _hessians(function: Callable[[Array], Array], zero: Array) -> Array:
    """Components do not interact, so one product gives the same column of all their Hessians."""

    def column(unit: Array) -> Array:
        return jax.jvp(jax.grad(function), (zero,), (jnp.broadcast_to(unit, zero.shape),))[1]

    units = jnp.eye(zero.shape[1], dtype=zero.dtype)
    return jax.lax.map(column, units, batch_size=4).swapaxes(0, 1)


def _newton(gradient: Array, hessian: Array) -> Array:
    """-H⁻¹g with the curvatures made positive, so that it always points uphill.

    Scaling H to a unit diagonal first makes the step independent of the parameters' units.
    """
    curvature = jnp.abs(diagonal(hessian))
    usable = jnp.isfinite(gradient) & jnp.isfinite(curvature) & (gradient != 0)
    # Where Q is locally straight, as for |x - μ|, the step is about one unit.
    scale = jnp.where(usable, jax.lax.rsqrt(jnp.where(curvature > 0, curvature, abs(gradient))), 0)
    identity = jnp.eye(gradient.shape[1], dtype=bool)
    scaled = jnp.where(outer(usable), -hessian * outer(scale), 0)
    values, vectors = eigh(jnp.where(identity & (scaled == 0), 1, jnp.nan_to_num(scaled)))
    along = jnp.einsum("kij,ki->kj", vectors, jnp.where(usable, gradient, 0) * scale)
    return scale * jnp.einsum("kij,kj->ki", vectors, along / jnp.maximum(jnp.abs(values), 1e-8))
