"""The data laid out in cache-sized blocks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.module import Module
from jaxem.core.precision import wide
from jaxem.engine.sequences import in_lanes, lane_shape, places
from jaxem.engine.threads import parallel_map

_MOST_COLUMNS_ROWS_LAST = 32
_COPIED_BYTES = 2**16


class Layout(NamedTuple):
    """The rows in a block, and the lanes that they form if they are sequences."""

    size: int
    lanes: int = 1

    def places(self, data: Dataset) -> Any:
        """An index that finds the data's rows among those of its blocks."""
        if data.lengths is None:
            return slice(len(data))
        return places(data, self.size // self.lanes)

    def n_blocks(self, data: Dataset) -> int:
        """How many blocks the data fills."""
        if data.lengths is None:
            return -(-len(data) // self.size)
        return -(-(len(data.edges(self.size // self.lanes)) - 1) // self.lanes)


class Blocks(Module):
    """Rows in equal blocks, the last of them padded with a real row of weight 0.

    A block of few columns is stored with the row axis last, where a CPU can vectorise along it.
    `weights` and `index` are None where they follow from `n_rows`. If it `is_raw`, `x` holds the
    rows as they were read, and each block is centred and turned only when it is in cache.
    """

    def __init__(
        self,
        x: Float[Array, "block first second"],
        origin: Float[Array, " column"],
        n_rows: Any,
        total_weight: Any,
        weights: Float[Array, "block row"] | None,
        index: Int[Array, "block row"] | None,
        labels: Int[Array, "block row"] | None,
        missing: int,
        is_first: Bool[Array, "block row"] | None = None,
        lanes: int = 1,
        is_raw: bool = False,
    ) -> None:
        self.x = x
        self.origin = origin
        self.n_rows = n_rows
        self.total_weight = total_weight
        self.weights = weights
        self.index = index
        self.labels = labels
        self.missing = missing
        self.is_first = is_first
        self.lanes = lanes
        self.is_raw = is_raw

    @property
    def size(self) -> int:
        """The number of rows in a block."""
        return self.x.shape[2 if _rows_last(len(self.origin)) and not self.is_raw else 1]

    @property
    def n_used(self) -> Any:
        """The number of blocks that hold data."""
        return (self.n_rows + self.size - 1) // self.size

    @property
    def shape(self) -> tuple[int, int]:
        """The number of blocks, and of rows in each."""
        return len(self.x), self.size

    def batch(self, i: Any) -> Batch:
        """Block `i`."""

        def block(array: Any) -> Any:
            if array is None:
                return None
            return lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)

        x, weights, index, labels = map(block, (self.x, self.weights, self.index, self.labels))
        places = jnp.arange(self.size, dtype=jnp.int32)
        if weights is None:
            n_left = jnp.minimum(self.n_rows - i * self.size, self.size).astype(jnp.int32)
            weights = (places < n_left).astype(x.dtype)
        if index is None:
            index = jnp.minimum(i * self.size + places, self.n_rows - 1).astype(jnp.int32)
        if self.is_raw:
            x = x - self.origin.astype(x.dtype)
            # The barrier stops XLA from doing this again inside every use of the block.
            x = lax.optimization_barrier(x.T if _rows_last(len(self.origin)) else x)
        x = x.T if _rows_last(len(self.origin)) else x
        return Batch(
            x, self.origin, weights, index, labels, self.missing, block(self.is_first), self.lanes
        )


def per_row(values: Any, shape: tuple[int, int], dtype: Any, padding: Any = None) -> Any:
    """One value per row, or None, in blocks. The padding repeats the last value by default."""
    if values is None:
        return None
    out = _aligned(shape, dtype)
    flat = out.reshape(-1)
    flat[: len(values)] = values
    flat[len(values) :] = values[-1] if padding is None else padding
    return to_device(out)


def layout_for(width: int, data: Dataset) -> Layout:
    """The blocks for a pass that holds `width` numbers per row."""
    if data.lengths is None:
        return Layout(block_size(width, len(data)))
    lanes, steps = lane_shape(data.lengths, width)
    return Layout(lanes * steps, lanes)


def block_size(width: int, n_rows: int) -> int:
    """Rows per block, for a pass that holds `width` numbers per row.

    On a CPU a block's arrays should stay in cache, yet be long enough for a fast matrix product.
    """
    if jax.default_backend() == "cpu":
        most = max(min(2**16 // width, 4096), min(2**19 // width, 256), 1)
    else:
        most = max(2**26 // width, 1)
    most = 1 << (most.bit_length() - 1)
    n_blocks = -(-n_rows // most)
    return min(most, round_up(max(-(-n_rows // n_blocks), 8), steps=4))


def pack(
    data: Dataset,
    origin: np.ndarray,
    layout: Layout,
    capacity: int | None = None,
    once: bool = False,
) -> Blocks:
    """Centre, cast and lay out validated data, in one copy that JAX then shares.

    There is room for one of a few block counts, so that similar row counts share a program.
    Rows that are read only `once` are not worth the copy, and stay raw if their type allows.
    """
    size, is_first = layout.size, None
    if data.lengths is not None:
        data, is_first = in_lanes(data, size // layout.lanes)
    n_used, dtype = -(-len(data) // size), min(data.dtype, wide())
    capacity = capacity if capacity and capacity >= n_used else round_up(n_used, steps=1)
    origin = comparable(origin, data)
    lay_out = _on_device if isinstance(data.x, jax.Array) else _on_host
    shape, is_raw = (capacity, size), once and data.x.dtype == dtype
    return Blocks(
        to_device(_cut(data.x, *shape) if is_raw else lay_out(data.x, origin, *shape, dtype)),
        to_device(origin.astype(wide())),
        n_rows=to_device(np.array(len(data))),
        total_weight=to_device(np.array(data.total_weight, wide())),
        weights=per_row(data.weights, shape, dtype, padding=0),
        index=per_row(data.index, shape, np.int32),
        labels=per_row(data.labels, shape, np.int32),
        missing=data.missing,
        is_first=per_row(is_first, shape, bool, padding=True),
        lanes=layout.lanes,
        is_raw=is_raw,
    )


def comparable(origin: np.ndarray, data: Dataset) -> np.ndarray:
    """Subtract in the wider of the two precisions, from an origin that both can hold."""
    return origin.astype(min(np.result_type(data.x.dtype, data.dtype), wide()))


def _cut(rows: np.ndarray, n_blocks: int, size: int) -> np.ndarray:
    """The rows as blocks, uncopied unless the last row must be repeated to fill them."""
    if short := n_blocks * size - len(rows):
        rows = np.concatenate([rows, np.broadcast_to(rows[-1], (short, rows.shape[1]))])
    return rows.reshape(n_blocks, size, -1)


def _on_host(rows: np.ndarray, origin: np.ndarray, capacity: int, size: int, dtype: Any) -> Any:
    n_columns, exact = rows.shape[1], np.result_type(rows.dtype, dtype)
    x = _aligned(
        (capacity, *((n_columns, size) if _rows_last(n_columns) else (size, n_columns))), dtype
    )
    step = max(1, 2**18 // (size * n_columns))

    def fill(first: int) -> None:
        run = rows[first * size : (first + step) * size]
        source, shift = _cut(run, -(-len(run) // size), size), origin
        if _rows_last(n_columns):
            source, shift = source.swapaxes(1, 2), origin[:, None]
        np.subtract(
            source, shift, out=x[first : first + len(source)], dtype=exact, casting="unsafe"
        )

    parallel_map(fill, range(0, -(-len(rows) // size), step))
    return x


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _on_device(rows: Array, origin: Array, capacity: int, size: int, dtype: Any) -> Any:
    x = _split((rows - origin[None]).astype(dtype), capacity, size)
    return x.swapaxes(1, 2) if _rows_last(len(origin)) else x


def _split(values: Any, n_blocks: int, size: int, mode: str = "edge") -> Any:
    if values is None:
        return None
    widths: Any = [(0, n_blocks * size - len(values))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, widths, mode).reshape(n_blocks, size, *values.shape[1:])


def to_device(array: Any) -> Any:
    """Place a large array once. On a CPU, a small one costs less to pass with each call."""
    is_large = isinstance(array, np.ndarray) and array.nbytes > _COPIED_BYTES
    is_placed = is_large or jax.default_backend() != "cpu"
    return jax.device_put(array, may_alias=True) if is_placed else array


def pack_traced(batch: Batch, origin: Float[Array, " column"], size: int) -> Blocks:
    """Lay out a batch from within a traced function. Sequences take one block."""
    n_rows = len(batch.centred)
    size = size if batch.is_first is None else n_rows
    split = functools.partial(_split, n_blocks=-(-n_rows // size), size=size)
    origin = origin.astype(batch.dtype)
    x = _on_device(batch.x, origin, -(-n_rows // size), size, batch.dtype)
    weights, labels = split(batch.weights, mode="constant"), split(batch.labels)
    total = batch.weights.astype(wide()).sum()
    rest = (labels, batch.missing, split(batch.is_first), batch.lanes)
    return Blocks(x, origin.astype(wide()), n_rows, total, weights, None, *rest)


def _rows_last(n_columns: int) -> bool:
    return n_columns <= _MOST_COLUMNS_ROWS_LAST


def round_up(n: int, steps: int) -> int:
    """The next size at or above `n`, of `steps` sizes to each doubling."""
    unit = max(1, (1 << (n.bit_length() - 1)) // steps)
    return -(-n // unit) * unit


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Memory that XLA can use in place. Pages that are never written cost nothing."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes <= _COPIED_BYTES:
        return np.empty(shape, dtype)
    raw = np.empty(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + n_bytes].view(dtype).reshape(shape)
