"""SQUAREM's extrapolation, in free coordinates.

EM is a fixed-point iteration θ ↦ M(θ) with residual R = M(θ) - θ. From two steps, the jump is
Varadhan and Roland's (2008) squared one, which cancels the slowest direction. A mixture has
several slow directions, so later jumps use the last few steps to cancel them together
(reduced-rank, or Anderson, extrapolation).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.core.constraints import Constraint, from_free, held, to_free
from jaxem.core.linalg import factorise
from jaxem.core.model import Params
from jaxem.core.precision import wide

MEMORY = 7
"""The number of EM steps that a jump draws on."""

Trail = Float[Array, "step 2 free"]
"""M(θ) and R for each of the last steps, newest first."""

_RIDGE = 1e-5
_MOST_NUMBERS = 2**20


def empty_trail(constraints: Any, params: Params) -> Any:
    """Room for θ's free coordinates. There is none, and no jump, if the trail would be huge."""

    def room(constraint: Constraint, value: Any) -> int:
        return 0 if isinstance(constraint, held) else np.size(value)

    size = 0
    if constraints is not None:
        sizes = jax.tree.map(room, constraints, params, is_leaf=lambda c: isinstance(c, Constraint))
        size = sum(jax.tree.leaves(sizes))
    return np.zeros((MEMORY, 2, size if size <= _MOST_NUMBERS else 0), wide())


def extrapolate(
    constraints: Any, step: tuple[Params, Params], trail: Trail, n_known: Any, longest: Any
) -> tuple[Trail, Params, Any]:
    """Add the step θ → M(θ) to the trail, which then holds `n_known`, and jump on from M(θ).

    Returns:
        The new trail; the θ to jump to, at most `longest` residuals away; and how many residuals
        away it would be without that limit, which estimates 1 / (1 - rate).
    """
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *step)
    free = jax.vmap(lambda params: to_free(constraints, params))(stacked)
    (before, _), (after, unravel) = (
        ravel_pytree(jax.tree.map(lambda a, i=i: a[i], free)) for i in range(2)
    )
    # A coordinate on the boundary, such as the logarithm of a zero weight, takes no part.
    inside = jnp.isfinite(before + after)
    newest = jnp.where(inside[None], jnp.stack([after, after - before]), 0).astype(trail.dtype)
    newest = jnp.pad(newest, [(0, 0), (0, trail.shape[2] - len(after))])
    trail = jnp.concatenate([newest[None], trail[:-1]])

    residual = trail[0, 1]
    jump = jnp.where(n_known > 2, _reduced_rank(trail, n_known), _squared(trail))
    # Against the residual lies a saddle, from which EM is rightly moving away.
    jump *= jnp.where(jump @ residual < 0, -1, 1)
    reach = jnp.sqrt((jump @ jump) / (residual @ residual))
    reach = jnp.where((n_known > 1) & (reach > 0), reach, 0)
    jump = jnp.where(inside, jump[: len(after)] * jnp.minimum(longest / reach, 1), 0)
    return trail, from_free(constraints, unravel(after + jump.astype(after.dtype)), step[1]), reach


def forget_newest(trail: Trail) -> Trail:
    """The trail without its last step."""
    return jnp.roll(trail, -1, axis=0)


def _squared(trail: Trail) -> Array:
    """To θ₀ + 2αr + α²v, where r = θ₁ - θ₀, v = θ₂ - 2θ₁ + θ₀ and α = ‖r‖ / ‖v‖. α = 1 is θ₂."""
    r = trail[1, 1]
    v = trail[0, 1] - r
    alpha = jnp.maximum(jnp.sqrt((r @ r) / (v @ v)), 1)
    return 2 * (alpha - 1) * r + (alpha**2 - 1) * v


def _reduced_rank(trail: Trail, n_known: Any) -> Array:
    """To the blend of past M(θ) whose residuals, blended alike, come nearest to zero."""
    changes = trail[:-1] - trail[1:]
    sizes = jnp.sqrt((changes[:, 1] ** 2).sum(axis=1))
    is_known = (jnp.arange(1, MEMORY) < n_known) & (sizes > 0)
    changes *= jnp.where(is_known, 1 / sizes, 0)[:, None, None]
    moves, residuals = changes[:, 0], changes[:, 1]
    whitener = factorise(residuals @ residuals.T + _RIDGE * jnp.eye(MEMORY - 1, dtype=trail.dtype))[
        1
    ]
    return -((whitener @ (residuals @ trail[0, 1])) @ whitener) @ moves
