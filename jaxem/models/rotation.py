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
    if loadings.shape[1] == 1:
        return loadings
    squares = (loadings**2).sum(axis=1, keepdims=True)
    squares = jnp.where(normalise, squares, squares.max())
    lengths = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    return _simplest(loadings / lengths, gamma) * lengths


@jax.custom_jvp
def _simplest(loadings: Loadings, gamma: Any) -> Loadings:
    """Maximise Σⱼ [Σᵢ wᵢⱼ⁴ - γ(Σᵢ wᵢⱼ²)² / D] by turning each pair of factors to its best angle."""
    (n_columns, n_factors), eps = loadings.shape, jnp.finfo(loadings.dtype).eps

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

    return lax.while_loop(goes_on, sweep, (loadings.T, jnp.ones((), loadings.dtype), 0))[0].T


@_simplest.defjvp
def _simplest_jvp(primals: Any, tangents: Any) -> tuple[Loadings, Loadings]:
    """The change under the same rotation, plus the turn that keeps every angle at its best."""
    (loadings, gamma), best = primals, _simplest(*primals)
    pairs = np.triu_indices(best.shape[1], 1)

    def slopes(w: Loadings) -> Array:
        pull = w.T @ (w**3 - gamma * w * (w**2).mean(axis=0, keepdims=True))
        return (pull - pull.T)[pairs]

    def turn(angles: Array) -> Loadings:
        upper = jnp.zeros_like(best.T @ best).at[pairs].set(angles, unique_indices=True)
        return best @ (upper - upper.T)

    moved = tangents[0] @ (jnp.linalg.pinv(loadings) @ best)
    curvature = jax.jacfwd(lambda a: slopes(best + turn(a)))(jnp.zeros(len(pairs[0]), best.dtype))
    return best, moved - turn(jnp.linalg.pinv(curvature) @ jax.jvp(slopes, (best,), (moved,))[1])
