"""A bounded support, by reflection: what a kernel puts beyond a bound is folded back inside.

Mirrors at the bounds tile each axis. Tile 0 is the support, and a point's density is the sum of the
unbounded density over its images in all the tiles. That integrates to 1 for any kernel.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.data import Dataset


def read_ranges(name: str, ranges: Any) -> Float[np.ndarray, "column 2"]:
    """One (low, high) for all columns or one for each, as rows. None is an open end."""
    form = f"{name} must be (low, high), or one such pair per column; got {ranges!r}"
    try:
        is_one_pair = len(ranges) == 2 and not any(map(np.ndim, ranges))
        pairs = [(None, None) if p is None else p for p in ([ranges] if is_one_pair else ranges)]
        ends = np.array(
            [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in pairs]
        )
    except (TypeError, ValueError):
        raise TypeError(form) from None
    if ends.ndim != 2 or ends.dtype.kind not in "iuf":
        raise TypeError(form)
    if not (ends[:, 0] < ends[:, 1]).all():
        raise ValueError(f"each low in {name} must be below its high; got {ranges!r}")
    return ends.astype(float)


def per_column(name: str, ranges: np.ndarray, n_columns: int) -> Float[np.ndarray, "column 2"]:
    """The ranges, with one for each column."""
    if len(ranges) not in (1, n_columns):
        raise ValueError(f"{name} has {len(ranges)} pairs, for {n_columns} columns")
    return np.array(np.broadcast_to(ranges, (n_columns, 2)))


def ranges_for(name: str, ranges: np.ndarray, data: Dataset) -> Float[np.ndarray, "column 2"]:
    """The ranges as the data's precision holds them, once every row is known to lie inside."""
    ranges = per_column(name, ranges, data.n_columns)
    if data.x.dtype == np.float32:
        with np.errstate(over="ignore"):
            rounded = ranges.astype(np.float32)
        ranges = np.c_[np.fmin(ranges, rounded)[:, 0], np.fmax(ranges, rounded)[:, 1]]
    if cell := data.locate(lambda x: (x < ranges[:, 0]) | (x > ranges[:, 1])):
        raise ValueError(
            f"{cell[0]} is {cell[2]!r} in row {cell[1]}, outside the {name}; drop the row or widen "
            f"the {name}"
        )
    return ranges


def tiles(bounds: Any, reach: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """For each column, the first tile within `reach` of the support, and how many there are."""
    low, high = bounds.T
    layers = xp.clip(xp.ceil(reach / (high - low)), 1, 2**20).astype(np.int32)
    below, above = xp.where(xp.isfinite(low), layers, 0), xp.where(xp.isfinite(high), layers, 0)
    return -below, below + 1 + above


def image(x: Any, tile: Any, low: Any, high: Any, xp: Any = jnp) -> Any:
    """Where x appears in a tile. Odd tiles are mirrored."""
    width, k = xp.where(xp.isfinite(high - low), high - low, 0), xp.asarray(tile, x.dtype)
    mirrored = xp.where(k < 0, 2 * low - x + (k + 1) * width, 2 * high - x + (k - 1) * width)
    return xp.where(tile % 2 == 0, x + k * width, mirrored)


def fold(x: Float[Array, "row column"], bounds: Any) -> Float[Array, "row column"]:
    """The points of the support whose images these are."""
    low, high = jnp.asarray(bounds).T[:, None]
    x = jnp.where(x < low, 2 * low - x, x)
    x = jnp.where(jnp.isfinite(high - low), low + (x - low) % (2 * (high - low)), x)
    return jnp.clip(jnp.where(x > high, 2 * high - x, x), low, high)
