"""Choices among loadings that give the same density: rotations, order and signs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxem.core.precision import keeps_precision

Loadings = Float[Array, "column factor"]

_TIE = 1e-6
_MOST_SWEEPS = 500


def signs(vectors: Any) -> Any:
    """±1 for each row, to make its largest entry positive. Among near ties, the first decides."""
    xp, sizes = vectors.__array_namespace__(), abs(vectors)
    first = (sizes >= (1 - _TIE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return xp.where(vectors[xp.arange(len(vectors)), first] < 0, -1, 1).astype(vectors.dtype)


def unrotated(loadings: Any, noise: Any) -> Any:
    """The loadings for which WᵀΨ⁻¹W is diagonal, in the order and with the signs of `arranged`."""
    xp = loadings.__array_namespace__()
    turn = xp.linalg.svd(loadings / xp.sqrt(noise).reshape(-1, 1), full_matrices=False)[2]
    return arranged(loadings @ turn.T, noise)


def arranged(loadings: Any, noise: Any) -> Any:
    """Factors from the strongest down, each with a positive sum, for standardised columns."""
    xp = loadings.__array_namespace__()
    scaled = loadings / xp.sqrt((loadings**2).sum(axis=1) + noise)[:, None]
    total = scaled.sum(axis=0)
    is_clear = abs(total) > _TIE * abs(scaled).sum(axis=0)
    loadings = loadings * xp.where(is_clear, xp.sign(total), signs(scaled.T))[None]
    return loadings[:, xp.argsort(-(scaled**2).sum(axis=0))]


@keeps_precision
def varimax(loadings: Loadings, *, normalise: bool = True) -> Loadings:
    """The rotation in which each factor's squared loadings vary most (Kaiser, 1958).

    With `normalise`, every row counts as if of length 1, so the columns' units play no part.
    """
    return _orthomax(jnp.asarray(loadings, float), 1.0, normalise)


@keeps_precision
def quartimax(loadings: Loadings, *, normalise: bool = True) -> Loadings:
    """The rotation with the largest sum of fourth powers. `normalise` is as for `varimax`."""
    return _orthomax(jnp.asarray(loadings, float), 0.0, normalise)


@jax.jit
def _orthomax(loadings: Loadings, gamma: Any, normalise: Any) -> Loadings:
    """Maximise Σⱼ [Σᵢ wᵢⱼ⁴ - γ(Σᵢ wᵢⱼ²)² / D] by turning each pair of factors to its best angle."""
    n_columns, n_factors = loadings.shape
    if n_factors == 1:
        return loadings
    lengths = jnp.linalg.norm(loadings, axis=1, keepdims=True)
    lengths = jnp.where(normalise, lengths, lengths.max())
    lengths = jnp.where(lengths > 0, lengths, 1)
    eps = jnp.finfo(loadings.dtype).eps

    def turn(factors: Array, pair: Any) -> tuple[Array, Array]:
        # With a row as the complex number w, turning by φ multiplies w⁴ by exp(-4iφ).
        w = lax.complex(*factors[pair])
        sums = (w**4).sum() - gamma * (w**2).sum() ** 2 / n_columns
        size = (abs(w) ** 4).sum()
        angle = jnp.where(abs(sums) > 64 * eps * size, jnp.angle(sums) / 4, 0)
        w = w * jnp.exp(lax.complex(0 * angle, -angle))
        return factors.at[pair].set(jnp.stack([w.real, w.imag])), abs(angle)

    def sweep(carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        factors, angles = lax.scan(turn, carry[0], np.transpose(np.triu_indices(n_factors, 1)))
        return factors, angles.max(), carry[2] + 1

    def goes_on(carry: tuple[Array, Any, Any]) -> Any:
        return (carry[1] > eps**0.75) & (carry[2] < _MOST_SWEEPS)

    start = ((loadings / lengths).T, jnp.ones((), loadings.dtype), 0)
    return lax.while_loop(goes_on, sweep, start)[0].T * lengths
