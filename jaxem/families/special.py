"""Special functions that JAX lacks, and their inverses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma
from jaxtyping import Array

_DEBYE_ORDER, _DEBYE_TERMS = 24, 10
_TABULATED = 16
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def invert(function: Callable[[Any], Any], guess: Callable[[Any], Any], target: Any) -> Array:
    """The x > 0 at which `function` equals `target`, given a rough inverse `guess`.

    Each round divides out the guess's relative error at the last x. That error varies so slowly
    that a round gains a digit or more, and no derivative is needed.
    """
    first = guess(target)
    return jax.lax.fori_loop(0, 14, lambda _, x: first * (x / guess(function(x))), first)


def gamma_shape(gap: Array, least: float, most: float) -> Array:
    """The a in [least, most] that is nearest to solving log a - ψ(a) = gap."""

    def guess(s: Array) -> Array:
        return (3 - s + jnp.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)

    # The left side is above 1 / 2a, so any smaller gap has its root beyond `most`.
    shape = invert(lambda a: jnp.log(a) - digamma(a), guess, jnp.maximum(gap, 0.25 / most))
    return jnp.clip(shape, least, most)


def log_factorial(x: Array) -> Array:
    """log x! for whole numbers, from a table and then Stirling's series, which outrun gammaln."""
    table = np.cumsum(np.log(np.maximum(np.arange(_TABULATED), 1)))
    large = jnp.maximum(x, _TABULATED)
    stirling = (large + 0.5) * jnp.log(large) - large + math.log(2 * math.pi) / 2 + _stirling(large)
    small = jnp.asarray(table, x.dtype)[jnp.clip(x, 0, _TABULATED - 1).astype(jnp.int32)]
    return jnp.where(x < _TABULATED, small, stirling)


def log_rising(n: Array, x: Array) -> Array:
    """log Γ(n + x) - log Γ(n) - x·log n, which keeps its digits as it tends to 0 for large n.

    It is Stirling's series at m = n + 8, brought back to n by Γ(z + 1) = z·Γ(z).
    """

    def log_four(z: Array) -> Array:
        return jnp.log(functools.reduce(jnp.multiply, [1 + x * (1 / (z + j)) for j in range(4)]))

    m = n + 8
    at_m = (x + m - 0.5) * jnp.log1p(x / m) - x + _stirling(x + m) - _stirling(m)
    return at_m + x * jnp.log1p(8 / n) - log_four(n) - log_four(n + 4)


def bessel(order: float, x: Array) -> tuple[Array, Array]:
    """log(Iᵥ(x)·e⁻ˣ / xᵛ) and Iᵥ₊₁(x) / Iᵥ(x), for any order ν ≥ 0 and any x ≥ 0.

    Debye's expansion is exact to rounding at a high order, and Iᵥ₋₁ = Iᵥ₊₁ + 2ν·Iᵥ / x is stable
    on the way down.
    """
    n_steps = max(0, int(np.ceil(_DEBYE_ORDER - order)))
    top = order + n_steps
    value = _debye(top, x)

    def down(i: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ratio = 1 / (2 * (top - i.astype(x.dtype)) + x * x * state[1])
        return state[0] - jnp.log(ratio), ratio

    value, ratio = jax.lax.fori_loop(0, n_steps, down, (value, jnp.exp(_debye(top + 1, x) - value)))
    return value, x * ratio


def _stirling(z: Array) -> Array:
    """What Stirling's formula leaves out of log z!, exact to rounding from z = 8."""
    inverse = 1 / z
    return _polynomial(_STIRLING, inverse * inverse) * inverse


def _debye(order: float, x: Array) -> Array:
    s = jnp.sqrt(order**2 + x * x)
    correction = jnp.log(_polynomial(_debye_series(order), order / s))
    return order**2 / (s + x) - order * jnp.log(order + s) - jnp.log(2 * np.pi * s) / 2 + correction


@functools.cache
def _debye_series(order: float) -> tuple[float, ...]:
    """Σ uₖ(t) / νᵏ, where u₀ = 1 and uₖ₊₁ = t²(1 - t²)·uₖ′ / 2 + ∫ (1 - 5t²)·uₖ / 8."""
    t = np.poly1d([1.0, 0.0])
    total = u = np.poly1d([1.0])
    for _ in range(_DEBYE_TERMS):
        u = (t**2 * (1 - t**2) * u.deriv() / 2 + ((1 - 5 * t**2) * u).integ() / 8) / order
        total = total + u
    return tuple(total.coeffs.tolist())


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    return functools.reduce(lambda total, c: total * x + c, coefficients)
