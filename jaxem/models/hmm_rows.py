"""How a sequence's rows reach a family: a cache-sized tile at a time, and without missing steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.precision import ROWS_IN_A_SUM, wide

_FEWEST_ROWS = 512


def seen_rows(data: Dataset) -> tuple[Dataset, np.ndarray]:
    """The rows that have any cell, as if they were independent, and their positions."""
    rows = dataclasses.replace(data, lengths=None)
    kept = np.arange(len(data))
    if data.missing == data.n_columns:
        gaps = np.isnan(data.x).sum(axis=1)
        kept = np.flatnonzero(gaps < data.n_columns)
        rows = dataclasses.replace(rows.take(kept), missing=int(gaps[kept].max(initial=0)))
    if "summary" in vars(data):
        vars(rows)["summary"] = data.summary
    return rows, kept


def map_tiles(
    function: Callable[[Batch], Float[Array, "row state"]], batch: Batch, width: int
) -> Float[Array, "row state"]:
    """`function(batch)`, for a function that treats rows one by one."""
    n_rows = len(batch.weights)
    if (size := _tile_size(n_rows, width)) == n_rows:
        return function(_tile(batch, _rows_last(batch)))
    tiles = _split(_rows_last(batch), size)
    values = jax.lax.map(lambda parts: function(_tile(batch, parts)).T, tiles)
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)[:, :n_rows].T


def sum_tiles(
    function: Callable[[Batch, Float[Array, "state row"]], Any],
    batch: Batch,
    probs: Float[Array, "state row"],
    width: int,
) -> Any:
    """`function(batch, probs)`, for a sum over rows to which those with `probs` of 0 add 0."""
    n_rows = len(batch.weights)
    if (size := _tile_size(n_rows, width)) == n_rows:
        return function(_tile(batch, _rows_last(batch)), probs)
    tiles = (_split(_rows_last(batch), size), _split(probs, size, "constant"))
    sums = jax.lax.map(lambda parts: function(_tile(batch, parts[0]), parts[1]), tiles)
    return jax.tree.map(lambda a: a.astype(wide()).sum(axis=0), sums)


def _tile_size(n_rows: int, width: int) -> int:
    """A block holds a whole sequence, however long, and a family's work on it would not fit."""
    on_cpu = jax.default_backend() == "cpu"
    size = max(min(2**17 // width, ROWS_IN_A_SUM) if on_cpu else 2**26 // width, _FEWEST_ROWS)
    return n_rows if n_rows <= 4 * size else 1 << (size.bit_length() - 1)


def _rows_last(batch: Batch) -> tuple[Any, ...]:
    return batch.centred.T, batch.weights, batch.index


def _tile(batch: Batch, parts: tuple[Any, ...]) -> Batch:
    return Batch(parts[0].T, batch.origin, parts[1], parts[2], missing=batch.missing)


def _split(arrays: Any, size: int, mode: str = "edge") -> Any:
    def one(a: Array) -> Array:
        a = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % size)], mode)
        return jnp.moveaxis(a.reshape(*a.shape[:-1], -1, size), -2, 0)

    return jax.tree.map(one, arrays)
