"""Linear systems that are known only through their products with a vector."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxem.core.linalg import diagonal, eigh, outer, symmetric
from jaxem.engine.space import Vector, negligible

Product = Callable[[Vector], Vector]

_REMEMBERED = 64
_MOST_PRODUCTS = 2000


def least_residual(product: Product, b: Vector) -> Vector:
    """Solve Ax = b by generalised conjugate residuals. NaN if there is no solution.

    Each step moves along the residual, less what the remembered steps already cover. A slow
    direction of EM costs about one product, however slow it is.
    """
    eps, size = jnp.finfo(b.dtype).eps, jnp.linalg.norm(b)
    n_slots = min(len(b), _REMEMBERED)

    def goes_on(carry: tuple[Any, ...]) -> Any:
        _, residual, _, _, n, is_stuck = carry
        return (jnp.linalg.norm(residual) > eps**0.8) & ~is_stuck & (n < _MOST_PRODUCTS)

    def improve(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, steps, images, n, _ = carry
        images = images.at[n % n_slots].set(0)
        step = residual / jnp.linalg.norm(residual)
        image = product(step)
        for _ in range(2):  # The second sweep removes what rounding left of the first.
            overlap = images @ image
            step, image = step - overlap @ steps, image - overlap @ images
        length = jnp.linalg.norm(image)
        is_stuck = ~(length > 16 * eps * jnp.linalg.norm(step))
        step, image = (jnp.where(is_stuck, 0, v / length) for v in (step, image))
        steps, images = steps.at[n % n_slots].set(step), images.at[n % n_slots].set(image)
        along = image @ residual
        return x + along * step, residual - along * image, steps, images, n + 1, is_stuck

    empty = jnp.zeros((n_slots, len(b)), b.dtype)
    start = (jnp.zeros_like(b), b / jnp.where(size > 0, size, 1), empty, empty, 0, False)
    x, residual = lax.while_loop(goes_on, improve, start)[:2]
    return jnp.where(jnp.linalg.norm(residual) < eps**0.4, x * size, jnp.nan)


def pseudo_inverse(product: Product, zero: Vector) -> Product:
    """The inverse of a symmetric matrix on its range, whatever the units of its coordinates."""
    matrix = symmetric(lax.map(product, jnp.eye(len(zero), dtype=zero.dtype)))
    size = jnp.abs(diagonal(matrix))
    scale = jnp.where(size < negligible(zero.dtype) ** 0.8, 0, lax.rsqrt(size))
    values, vectors = eigh(matrix * outer(scale))
    is_null = jnp.abs(values) < 8 * len(zero) * jnp.finfo(zero.dtype).eps
    vectors, inverses = scale[:, None] * vectors, jnp.where(is_null, 0, 1 / values)
    return lambda b: vectors @ (inverses * (b @ vectors))
