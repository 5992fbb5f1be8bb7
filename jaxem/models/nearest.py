"""Each row's nearest centre, by the fastest formula that is accurate for the block at hand."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.core.branching import worst
from jaxem.core.linalg import squared_distances
from jaxem.core.posteriors import first_minimum

T = TypeVar("T")
Rows = Float[Array, "row column"]
Centres = Float[Array, "centre column"]

_MOST_CANCELLATION = 256
"""How many times ‖x‖² may exceed the distances that the product formula takes from it."""

_MOST_UNROLLED = 128
_MOST_DIRECT_COLUMNS = 4
_FEW_COLUMNS = 32


def uses_product(n_centres: int, n_columns: int) -> bool:
    """Whether ‖x‖² - 2x·c + ‖c‖², a matrix product, is worth the digits that it cancels."""
    return n_columns > _MOST_DIRECT_COLUMNS and not _is_unrolled(n_centres, n_columns)


def _is_unrolled(n_centres: int, n_columns: int) -> bool:
    return n_columns <= _FEW_COLUMNS and n_centres * n_columns <= _MOST_UNROLLED


def nearest(x: Rows, centres: Centres) -> tuple[Float[Array, " row"], Int[Array, " row"]]:
    """The squared distance to the nearest centre, and its index."""
    if _is_unrolled(*centres.shape):
        return _apart(_in_one_loop, x, centres)
    if not uses_product(*centres.shape):
        return _apart(lambda x, c: first_minimum(squared_distances(c, x)), x, centres)
    norms = _norms(x)
    least, labels = first_minimum(_without_norms(x, centres))
    rough = jnp.maximum(norms + 2 * least, 0)
    size, typical = _largest(norms), _mean(rough)
    tier = (size > _MOST_CANCELLATION * typical).astype(int) + _ranks_wrongly(size, typical)
    # A branch's operand is a copy, unless the product has needed the same array.
    is_flipped = x.shape[1] <= _FEW_COLUMNS
    kept = with_ones(x).T if is_flipped else x

    def rows() -> Rows:
        return kept[:-1].T if is_flipped else kept

    return lax.switch(
        worst(tier),
        [
            lambda: (rough, labels),
            lambda: (((rows() - centres[labels]) ** 2).sum(axis=1), labels),
            lambda: first_minimum(squared_distances(centres, rows())),
        ],
    )


def all_distances(x: Rows, centres: Centres) -> Float[Array, "centre row"]:
    """The squared distance from each centre to each row."""
    if not uses_product(*centres.shape):
        return _apart(lambda x, c: squared_distances(c, x), x, centres)
    norms = _norms(x)
    rough = jnp.maximum(norms[None] + 2 * _without_norms(x, centres), 0)
    is_accurate = norms.max() <= _MOST_CANCELLATION * rough.min(axis=0).mean()
    return lax.cond(worst(~is_accurate), lambda: squared_distances(centres, x), lambda: rough)


def with_ones(x: Rows) -> Float[Array, "row column+1"]:
    """The rows and a column of ones, joined in the order in which a block lies in memory."""
    ones = jnp.ones((len(x), 1), x.dtype)
    if x.shape[1] > _FEW_COLUMNS:
        return jnp.concatenate([x, ones], axis=1)
    return jnp.concatenate([x.T, ones.T]).T


def _apart(function: Callable[[Rows, Centres], T], x: Rows, centres: Centres) -> T:
    """`function(x, centres)` in a branch of its own, which only NaN centres do not take.

    XLA would otherwise fuse it with the slicing of the block or with the float64 sums, and then
    vectorise it in part or not at all.
    """
    columns, shapes = x.T, jax.eval_shape(function, x, centres)

    def unknown(shape: Any) -> Array:
        return jnp.full(shape.shape, jnp.nan if shape.dtype.kind == "f" else 0, shape.dtype)

    return lax.cond(
        jnp.isnan(centres[0, 0]),
        lambda: jax.tree.map(unknown, shapes),
        lambda: function(columns.T, centres),
    )


def _norms(x: Rows) -> Float[Array, " row"]:
    if x.shape[1] > _FEW_COLUMNS:
        return (x * x).sum(axis=1)
    return (x.T * x.T).sum(axis=0)


def _largest(values: Float[Array, " row"]) -> Array:
    return _folded(values, jnp.maximum).max()


def _mean(values: Float[Array, " row"]) -> Array:
    return _folded(values, jnp.add).sum() / len(values)


def _folded(values: Float[Array, " row"], combine: Any) -> Array:
    """XLA reduces a short vector one number at a time, so halve it elementwise first."""
    while len(values) % 2 == 0 and 32 < len(values) <= 1024:
        values = combine(*values.reshape(2, -1))
    return values


def _without_norms(x: Rows, centres: Centres) -> Float[Array, "centre row"]:
    """‖c‖² / 2 - x·c, as one product."""
    halves = 0.5 * (centres * centres).sum(axis=1, keepdims=True)
    if x.shape[1] > _FEW_COLUMNS and x.shape[1] >= len(centres):
        return halves - centres @ x.T  # Copying the rows would cost more than adding afterwards.
    return jnp.concatenate([-centres, halves], axis=1) @ with_ones(x).T


def _ranks_wrongly(size: Array, typical: Array) -> Array:
    return jnp.finfo(size.dtype).eps * size > 2e-3 * typical


def _in_one_loop(x: Rows, centres: Centres) -> tuple[Array, Array]:
    """A running minimum over few centres, which XLA fuses into one loop over the rows."""
    columns = list(x.T)
    distances = (sum((a - b) ** 2 for a, b in zip(columns, c, strict=True)) for c in centres)
    least, labels = jnp.asarray(next(distances)), jnp.zeros(len(x), jnp.int32)
    for k, distance in enumerate(distances, start=1):
        is_nearer = distance < least
        least, labels = jnp.where(is_nearer, distance, least), jnp.where(is_nearer, k, labels)
    return least, labels
