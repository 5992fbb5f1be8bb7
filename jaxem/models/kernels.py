"""The shapes of a KDE's kernel: radial, and normalised in any number of dimensions."""

import math
from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

_LOG2_E = 1 / math.log(2)


class Kernel(ABC):
    """K(z) ∝ k(‖z‖ / radius), with the radius at which each coordinate has variance 1.

    A subclass gives the profile k, with k(0) = 1, its moments, and draws at radius 1.
    """

    is_compact = True

    @abstractmethod
    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        """k(r), from r². `xp` is NumPy or `jax.numpy`."""

    @abstractmethod
    def log_moment(self, p: int) -> float:
        """log ∫ k(r)·rᵖ dr, over r ≥ 0."""

    @abstractmethod
    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        """`n` points with density ∝ k(‖u‖)."""

    def log_profile(self, r2: Array) -> Array:
        """log k(r), which is -∞ outside the support."""
        return jnp.log(self.profile(r2))

    def cutoff(self, level: float) -> float:
        """The r beyond which k(r) is below `level`."""
        return 1.0

    def radius(self, d: int) -> float:
        """The unit of r, in standard deviations: E[r²] = d / radius²."""
        return math.sqrt(d * math.exp(self.log_moment(d - 1) - self.log_moment(d + 1)))

    def log_volume(self, d: int) -> float:
        """log ∫ k(‖u‖) du: the area of the unit sphere times a moment."""
        return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2) + self.log_moment(d - 1)


class Gaussian(Kernel):
    """k(r) = exp(-r²/2)."""

    is_compact = False

    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        return np.exp(-0.5 * r2) if xp is np else _quick_exp2(-0.5 * _LOG2_E * r2)

    def log_profile(self, r2: Array) -> Array:
        return -0.5 * r2

    def log_moment(self, p: int) -> float:
        return (p - 1) / 2 * math.log(2) + math.lgamma((p + 1) / 2)

    def radius(self, d: int) -> float:
        return 1.0

    def cutoff(self, level: float) -> float:
        return math.sqrt(-2 * math.log(level))

    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        return jax.random.normal(key, (n, d), dtype)


class Exponential(Kernel):
    """k(r) = exp(-r)."""

    is_compact = False

    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        return np.exp(-np.sqrt(r2)) if xp is np else _quick_exp2(-_LOG2_E * jnp.sqrt(r2))

    def log_profile(self, r2: Array) -> Array:
        return -jnp.sqrt(r2)

    def log_moment(self, p: int) -> float:
        return math.lgamma(p + 1)

    def cutoff(self, level: float) -> float:
        return -math.log(level)

    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        """A Gaussian whose variance is χ² with d + 1 degrees of freedom."""
        z = jax.random.normal(key, (n, 2 * d + 1), dtype)
        return z[:, :d] * jnp.linalg.norm(z[:, d:], axis=1, keepdims=True)


class Beta(Kernel):
    """k(r) = (1 - r²)ᵃ up to r = 1: the top-hat, Epanechnikov and biweight at a = 0, 1 and 2."""

    def __init__(self, power: int) -> None:
        self.power = power

    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        return xp.where(r2 < 1, (1 - xp.minimum(r2, 1)) ** self.power, 0)

    def log_moment(self, p: int) -> float:
        return _log_beta((p + 1) / 2, self.power + 1) - math.log(2)

    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        """The first d coordinates of a point on the sphere in d + 2a + 2 dimensions."""
        z = jax.random.normal(key, (n, d + 2 * self.power + 2), dtype)
        return z[:, :d] / jnp.linalg.norm(z, axis=1, keepdims=True)


class Triangular(Kernel):
    """k(r) = 1 - r up to r = 1."""

    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        return xp.maximum(1 - xp.sqrt(r2), 0)

    def log_moment(self, p: int) -> float:
        return _log_beta(p + 1, 2)

    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        """A point under a cone: a slice, with chance ∝ its radiusᵈ, then a point in that ball."""
        first, second = jax.random.split(key)
        radius = jax.random.uniform(first, (n, 1), dtype) ** (1 / (d + 1))
        return radius * Beta(0).draw(second, n, d, dtype)


class Cosine(Kernel):
    """k(r) = cos(πr/2) up to r = 1."""

    def profile(self, r2: Any, xp: Any = jnp) -> Any:
        return xp.sin(math.pi / 2 * Triangular().profile(r2, xp))

    def log_moment(self, p: int) -> float:
        """Integrate the series of sin(π(1 - r)/2) term by term."""
        total, term = 0.0, math.pi / 2 / ((p + 1) * (p + 2))
        for k in range(1, 16):
            total += term
            term *= -((math.pi / 2) ** 2) / ((p + 2 * k + 1) * (p + 2 * k + 2))
        return math.log(total)

    def draw(self, key: PRNGKeyArray, n: int, d: int, dtype: Any) -> Float[Array, "row column"]:
        """By rejection from Epanechnikov's kernel: cos(πr/2) / (1 - r²) lies in [π/4, 1]."""

        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            key, points, is_done = state
            key, first, second = jax.random.split(key, 3)
            trial = Beta(1).draw(first, n, d, dtype)
            r2 = (trial**2).sum(axis=1, keepdims=True)
            is_kept = jax.random.uniform(second, (n, 1), dtype) * (1 - r2) < self.profile(r2)
            return key, jnp.where(is_done, points, trial), is_done | is_kept

        start = (key, jnp.zeros((n, d), dtype), jnp.zeros((n, 1), bool))
        return lax.while_loop(lambda state: ~state[2].all(), attempt, start)[1]


KERNELS: dict[str, Kernel] = {
    "gaussian": Gaussian(),
    "epanechnikov": Beta(1),
    "tophat": Beta(0),
    "triangular": Triangular(),
    "biweight": Beta(2),
    "cosine": Cosine(),
    "exponential": Exponential(),
}


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


@jax.custom_jvp
def _quick_exp2(t: Array) -> Array:
    """2ᵗ for t ≤ 0, which levels off near the smallest float. On a CPU it outruns XLA's own.

    With t = n + f and |f| ≤ 1/2, 2ᶠ is a short Taylor series and 2ⁿ is a float's exponent bits.
    """
    info, is_single = jnp.finfo(t.dtype), t.dtype == jnp.float32
    t = jnp.where(t < 0.8 * info.minexp, 0.8 * info.minexp, t)
    n = lax.round(t, lax.RoundingMethod.TO_NEAREST_EVEN)
    series: Any = 0.0
    for k in range(6 if is_single else 12, -1, -1):
        series = series * (t - n) + math.log(2) ** k / math.factorial(k)
    # Adding 2^nmant leaves the biased exponent in the lowest bits.
    bits = lax.bitcast_convert_type(n + float(2**info.nmant + info.maxexp - 1), f"int{info.bits}")
    return series * lax.bitcast_convert_type(bits << info.nmant, t.dtype)


_quick_exp2.defjvps(lambda change, value, _: change * value * math.log(2))
