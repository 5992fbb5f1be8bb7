"""The rows that a model sees at one time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxem.core.data import Dataset
from jaxem.core.module import Module
from jaxem.core.precision import wide
from jaxem.core.reading import read
from jaxem.core.sequences import first_rows, read_lengths


class Batch(Module):
    """Some rows of the data, with their weights.

    Attributes:
        centred: `x - origin`, subtracted before any cast, so that a large offset costs no digits.
        origin: Zero unless the model is `shift_invariant`.
        weights: How many times each row counts. Padding is a real row with weight 0.
        index: Each row's position in the caller's data.
        labels: Known components, with -1 for unknown; None if no row has one.
        missing: The most NaN cells in any one row. Static, and 0 for complete data.
        is_first: For a `sequential` model, whether each row begins a sequence. A batch holds whole
            sequences, a row has its sequence's weight, and padding begins one in every row.
        lanes: How many runs of equal length the rows form, each beginning with a sequence, so that
            a recursion can go along all of them at once. Static.
    """

    def __init__(
        self,
        centred: Float[Array, "row column"],
        origin: Float[Array, " column"],
        weights: Float[Array, " row"],
        index: Int[Array, " row"],
        labels: Int[Array, " row"] | None = None,
        missing: int = 0,
        is_first: Bool[Array, " row"] | None = None,
        lanes: int = 1,
    ) -> None:
        self.centred = centred
        self.origin = origin
        self.weights = weights
        self.index = index
        self.labels = labels
        self.missing = missing
        self.is_first = is_first
        self.lanes = lanes

    @property
    def x(self) -> Float[Array, "row column"]:
        """The rows in the data's own units, with NaN for a missing cell."""
        return self.centred + jnp.asarray(self.origin, self.dtype)

    @property
    def observed(self) -> Bool[Array, "row column"]:
        """False at each missing cell."""
        return ~jnp.isnan(self.centred)

    @property
    def dtype(self) -> np.dtype:
        """The precision in which to do the work on rows."""
        return self.centred.dtype

    def shift(self, points: Float[Array, "... column"]) -> Float[Array, "... column"]:
        """Points in the data's units, moved and cast to compare with `centred`."""
        return (jnp.asarray(points) - self.origin).astype(self.dtype)


def as_batch(data: Any, weights: Any = None, labels: Any = None, lengths: Any = None) -> Batch:
    """All of `data` as one batch, for calling a model's steps by hand or under `jit`.

    Rows of weight 0 stay in place, overwritten by a row that counts, since 0 × NaN is NaN.
    With `lengths` the rows are sequences, and there is one weight for each of those.
    """
    if isinstance(data, Batch):
        return data
    missing = 0
    if not any(isinstance(a, jax.core.Tracer) for a in (data, weights, labels)):
        dataset = read(data, weights=weights, labels=labels, lengths=lengths)
        missing = dataset.missing
        data = np.asarray(dataset.expand(dataset.x), dataset.dtype)
    x = jnp.asarray(data)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or x.size == 0:
        raise ValueError(f"the data must be rows by columns, and not empty; got shape {x.shape}")
    x = x if x.dtype in (np.float32, np.float64) else x.astype(wide())
    lengths = None if lengths is None else read_lengths(lengths, len(x))
    if lengths is not None and weights is not None:
        if np.shape(weights) != lengths.shape:
            raise ValueError(
                f"weights has shape {np.shape(weights)}, but there are {len(lengths)} sequences"
            )
        weights = jnp.asarray(weights)[np.repeat(np.arange(len(lengths)), lengths)]
    for name, values in (("weights", weights), ("labels", labels)):
        if values is not None and np.shape(values) != x.shape[:1]:
            raise ValueError(f"{name} has shape {np.shape(values)}, but there are {len(x)} rows")
    w = jnp.ones(len(x), x.dtype)
    if weights is not None:
        w = jnp.asarray(weights, x.dtype)
        x = jnp.where((w != 0)[:, None], x, x[jnp.argmax(w)])
    labels = None if labels is None else jnp.asarray(labels, jnp.int32)
    index = jnp.arange(len(x), dtype=jnp.int32)
    return Batch(x, jnp.zeros(x.shape[1], wide()), w, index, labels, missing, *_lanes(lengths))


def whole_batch(data: Dataset) -> Batch:
    """A validated data set as one batch, built without compiling anything."""
    parts: Any = (
        np.asarray(data.x, data.dtype),
        np.zeros(data.n_columns),
        data.counts.astype(data.dtype),
        data.row_numbers.astype(np.int32),
        data.labels,
    )
    is_first, lanes = _lanes(data.lengths)
    batch = Batch(*jax.device_put(parts))
    return batch.replace(missing=data.missing, is_first=jax.device_put(is_first), lanes=lanes)


def _lanes(lengths: np.ndarray | None) -> tuple[Any, int]:
    """Sequences of one length each take a lane, and any others share one."""
    if lengths is None:
        return None, 1
    return first_rows(lengths), len(lengths) if np.ptp(lengths) == 0 else 1
