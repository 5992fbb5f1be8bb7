"""SQUAREM's extrapolation (Varadhan and Roland, 2008, scheme 3), in free coordinates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxem.core.constraints import from_free, to_free
from jaxem.core.model import Params


def extrapolate(
    constraints: Any, path: tuple[Params, Params, Params], longest: Any
) -> tuple[Params, Any]:
    """Jump along the path of two EM steps, θ₀ → θ₁ → θ₂.

    With r = θ₁ - θ₀ and v = θ₂ - 2θ₁ + θ₀, the jump is to θ₀ + 2αr + α²v, where α = ‖r‖ / ‖v‖
    estimates 1 / (1 - rate). It is cut to `longest`, and α = 1 gives θ₂.

    Returns:
        The new θ, and α before the cut.
    """
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *path)
    free = jax.vmap(lambda params: to_free(constraints, params))(stacked)
    (first, unravel), (second, _), (third, _) = (
        ravel_pytree(jax.tree.map(lambda a, i=i: a[i], free)) for i in range(3)
    )
    # A coordinate on the boundary, such as the logarithm of a zero weight, stays there.
    inside = jnp.isfinite(first + second + third)
    r = jnp.where(inside, second - first, 0)
    v = jnp.where(inside, third - second, 0) - r
    alpha = jnp.sqrt(jnp.sum(r * r) / jnp.sum(v * v))
    alpha = jnp.where(alpha > 1, alpha, 1)
    step = jnp.minimum(alpha, longest).astype(r.dtype)
    target = jnp.where(inside, first + 2 * step * r + step**2 * v, third)
    return from_free(constraints, unravel(target), path[2]), alpha
