"""Several processes that fit one model, each with its own rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxem.core.data import Dataset, Outline, summary_rows, union
from jaxem.core.encoding import fingerprint
from jaxem.core.names import categories_of
from jaxem.core.outline import weighted_sample


def spans_hosts(mesh: Mesh | None) -> bool:
    """Whether the mesh has devices of other processes."""
    return mesh is not None and mesh.is_multi_process


def gathered(tree: Any) -> Any:
    """Every process's arrays, stacked along a new first axis."""
    from jax.experimental.multihost_utils import process_allgather

    return process_allgather(jax.tree.map(np.asarray, tree))


def from_first(tree: Any) -> Any:
    """The first process's arrays, so that all go on from exactly the same values."""
    return jax.tree.map(lambda a: a[0], gathered(tree))


def agree(what: str, value: Any) -> None:
    """Raise, in every process, unless all have the same value."""
    marks = gathered(np.frombuffer(bytes.fromhex(fingerprint(value)), np.uint8))
    if (differs := (marks != marks[0]).any(axis=1)).any():
        raise ValueError(f"process {differs.argmax()} differs from process 0 in {what}")


@contextlib.contextmanager
def together(mesh: Mesh | None) -> Iterator[None]:
    """If this block fails in one process it fails in all, which would otherwise wait for ever."""
    if not spans_hosts(mesh):
        yield
        return
    try:
        yield
    except Exception:
        gathered(True)
        raise
    if (failed := gathered(False)).any():
        raise ValueError(f"process {failed.argmax()} cannot go on; its own error says why")


def pooled(data: Dataset) -> Dataset:
    """This process's rows, with the outline of everyone's, taken in the order of the processes."""
    names = data.names and (tuple(data.names), dict(categories_of(data.names)))
    agree("its columns", (data.n_columns, names))
    given = (data.weights is not None, data.labels is not None)
    own = (len(data), data.total_weight, data.n_missing, data.missing, data.largest)
    sizes, weights, n_missing, missing, largest, itemsize, has_weights, has_labels = gathered(
        (*own, data.dtype.itemsize, *given)
    )
    data = dataclasses.replace(
        data,
        dtype=np.dtype(f"f{itemsize.max()}"),
        weights=data.counts if has_weights.any() else None,
        labels=np.full(len(data), -1, np.int32) if has_labels.any() > given[1] else data.labels,
        missing=int(missing.max()),
        largest=float(largest.max()),
    )
    is_streamed = bool(gathered(data.is_streamed).any())
    n_rows, before = int(sizes.sum()), sizes[: jax.process_index()].sum()
    rows, stand_in = weighted_sample(data, n_rows)
    usual = summary_rows(n_rows) - before
    usual = usual[(usual >= 0) & (usual < len(data))]
    rare = data.rare_rows(_joined(np.asarray(data.take(usual).x)))
    figures = (n_rows, float(weights.sum()), int(n_missing.sum()), is_streamed)

    def pick(values: Any) -> Any:
        return _joined(values[rows])

    typical = _pool(data.take(union(usual, rare)))
    return dataclasses.replace(data, outline=Outline(_pool(stand_in), typical, *figures, pick))


def _pool(part: Dataset) -> Dataset:
    x, weights = _joined(np.asarray(part.x, np.float64)), _joined(part.counts)
    return dataclasses.replace(
        part,
        x=x,
        weights=None if (weights == 1).all() else weights,
        labels=None if part.labels is None else _joined(part.labels),
        lengths=None if part.lengths is None else _joined(part.lengths),
        index=None,
        n_given=len(x),
    )


def _joined(values: np.ndarray) -> np.ndarray:
    """Every process's rows end to end. They may differ in number."""
    sizes = gathered(len(values))
    values = values.astype(np.float64 if values.ndim == 2 else values.dtype)
    padded = np.zeros((sizes.max(), *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return np.concatenate([part[:n] for part, n in zip(gathered(padded), sizes, strict=True)])
