"""Factorisations of stacks of matrices, and distances between sets of points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

Matrices = Float[Array, "... column column"]

_LARGEST_ELIMINATED = 16


def _one_at_a_time(function: Callable[[Array], Any], matrices: Matrices) -> Any:
    """Map a LAPACK routine over a stack.

    jaxlib 0.10 can deadlock when two batched LAPACK calls run at once, so a CPU takes the
    matrices in turn, under a caller's `vmap` too.
    """
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    results = lax.platform_dependent(
        stack, cpu=lambda m: lax.map(sequential_vmap(function), m), default=jax.vmap(function)
    )
    return jax.tree.map(lambda a: a.reshape(matrices.shape[:-2] + a.shape[1:]), results)


@jax.jit
@jax.custom_jvp
def factorise(covariance: Matrices) -> tuple[Matrices, Matrices]:
    """The Cholesky factor L of Σ = LLᵀ, and the whitener W = L⁻¹. NaN unless Σ is positive."""
    identity = np.eye(covariance.shape[-1], dtype=covariance.dtype)
    if len(identity) <= _LARGEST_ELIMINATED:
        return _eliminate(covariance, identity)

    def one(matrix: Array) -> tuple[Array, Array]:
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return factor, solve_triangular(factor, identity, lower=True)

    return _one_at_a_time(one, covariance)


@factorise.__wrapped__.defjvp  # type: ignore[attr-defined]
def _factorise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """dL = LΦ and dW = -ΦW, where Φ is the lower triangle of W dΣ Wᵀ with half its diagonal."""
    factor, whitener = factorise(*primals)
    change = whitener @ symmetric(*tangents) @ whitener.mT
    half = (jnp.tril(change) + jnp.tril(change, -1)) / 2
    return (factor, whitener), (factor @ half, -half @ whitener)


def _eliminate(covariance: Matrices, identity: np.ndarray) -> tuple[Matrices, Matrices]:
    """Gaussian elimination turns [Σ | I] into [Lᵀ | W]. On small matrices it outruns LAPACK."""
    size = len(identity)
    stack = covariance.reshape(-1, size, size)
    rows = jnp.arange(size)[None, :, None]

    def clear_column(j: Array, both: Array) -> Array:
        pivot_row = lax.dynamic_slice_in_dim(both, j, 1, axis=1, allow_negative_indices=False)
        pivot = lax.dynamic_slice_in_dim(pivot_row, j, 1, axis=2, allow_negative_indices=False)
        row = pivot_row / jnp.sqrt(pivot)
        return jnp.where(rows == j, row, both - jnp.where(rows > j, row[..., :size].mT, 0) * row)

    both = jnp.concatenate([stack, jnp.broadcast_to(identity, stack.shape)], axis=2)
    both = lax.fori_loop(0, size, clear_column, both).reshape(*covariance.shape[:-1], 2 * size)
    return jnp.tril(both[..., :size].mT), both[..., size:]


@jax.jit
@jax.custom_jvp
def eigh(matrices: Matrices) -> tuple[Float[Array, "... column"], Matrices]:
    """Ascending eigenvalues and their eigenvectors. Ties add nothing to the derivative."""
    return _one_at_a_time(lambda m: tuple(jnp.linalg.eigh(m, symmetrize_input=False)), matrices)


@eigh.__wrapped__.defjvp  # type: ignore[attr-defined]
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh(*primals)
    change = vectors.mT @ symmetric(*tangents) @ vectors
    gaps = values[..., None, :] - values[..., :, None]
    turn = change * jnp.where(gaps == 0, 0, 1 / jnp.where(gaps == 0, 1, gaps))
    return (values, vectors), (diagonal(change), vectors @ turn)


def diagonal(matrices: Matrices) -> Float[Array, "... column"]:
    """The diagonal of each matrix."""
    size = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], size * size)[..., :: size + 1]


def symmetric(matrices: Matrices) -> Matrices:
    """The symmetric part of each matrix."""
    return (matrices + matrices.mT) / 2


def outer(vectors: Float[Array, "... column"]) -> Matrices:
    """vvᵀ for each vector."""
    return vectors[..., :, None] * vectors[..., None, :]


def squared_distances(
    a: Float[Array, "first column"],
    b: Float[Array, "second column"],
    scale: Float[Array, " column"] | None = None,
) -> Float[Array, "first second"]:
    """‖(aᵢ - bⱼ)·scale‖², from differences so that no digits cancel."""

    def add_column(total: Any, column: tuple[Array, Array, Any]) -> tuple[Array, None]:
        first, second, factor = column
        gap = first[:, None] - second[None, :]
        return total + jnp.square(gap if factor is None else gap * factor), None

    zero = jnp.zeros((len(a), len(b)), a.dtype)
    return lax.scan(add_column, zero, (a.T, b.T, scale), unroll=16)[0]
