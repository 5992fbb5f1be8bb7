"""From what a user passes to a `Dataset`, or to an error that names the cause and the place."""

import dataclasses
from typing import Any

import numpy as np

from jaxem.core import sequences
from jaxem.core.convert import Names, to_matrix
from jaxem.core.data import Dataset
from jaxem.core.source import Source, is_on_device

LARGEST_VALUE = 1e150
"""Beyond this, a square overflows float64."""


def read(data: Any, **options: Any) -> Dataset:
    """Validate the user's data, and raise an error that names the cause and the place.

    The options are those of `assemble`.
    """
    return check_cells(assemble(data, **options).loaded())


def assemble(
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    dtype: Any = None,
    names: Names = None,
) -> Dataset:
    """The data with its weights, labels and lengths checked, but not yet its cells."""
    x: Any
    if isinstance(data, Source):
        x, names = data, data.names
    elif is_on_device(data) and data.ndim in (1, 2) and data.dtype in (np.float32, np.float64):
        x, names = data.reshape(len(data), -1), None
    else:
        x, names = to_matrix(data, names)
    if x.size == 0:
        raise ValueError(f"the data is empty: it has {x.shape[0]} rows and {x.shape[1]} columns")
    if dtype is None:
        dtype = np.float32 if x.dtype.kind == "f" and x.dtype.itemsize == 4 else np.float64
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
    lengths = None if lengths is None else sequences.read_lengths(lengths, len(x))
    if weights is not None and lengths is not None:
        weights = np.repeat(_read_weights(weights, len(lengths), "sequence"), lengths)
    elif weights is not None:
        weights = _read_weights(weights, len(x), "row")
    labels = None if labels is None else read_labels(labels, len(x), "labels", lowest=-1)
    dataset = Dataset(
        x, np.dtype(dtype), weights, labels, n_given=len(x), names=names, lengths=lengths
    )
    if weights is not None and not weights.all():
        rows = np.flatnonzero(weights)
        lengths = None if lengths is None else lengths[weights[dataset.ends - 1] > 0]
        dataset = dataset.part(
            rows, x.only(rows) if dataset.is_streamed else x[rows], rows, lengths
        )
    return dataset


def read_labels(labels: Any, n_rows: int, name: str, lowest: int) -> np.ndarray:
    """One whole number per row, none below `lowest`."""
    values = _one_per_row(labels, n_rows, name)
    bad = ~((values == np.round(values)) & (values >= lowest) & (values < 2**31))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"{name} is {values[row]:g} in row {row}; use whole numbers from {lowest} up"
        )
    return values.astype(np.int32)


def _one_per_row(values: Any, n_rows: int, name: str, unit: str = "row") -> np.ndarray:
    try:
        column = to_matrix(values)[0]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be one number per {unit}: {error}") from None
    if column.shape != (n_rows, 1):
        raise ValueError(f"{name} has shape {np.shape(values)}, but there are {n_rows} {unit}s")
    return np.asarray(column[:, 0], np.float64)


def _read_weights(weights: Any, n_rows: int, unit: str) -> np.ndarray:
    values = _one_per_row(weights, n_rows, "weights", unit)
    bad = ~(np.isfinite(values) & (values >= 0))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"the weight of {unit} {row} is {values[row]:g}; weights must be finite and not "
            "negative"
        )
    if not values.any():
        raise ValueError("all weights are zero, so there is no data")
    return values


def check_cells(data: Dataset) -> Dataset:
    """The data with `missing` and `largest` filled in, unless a cell is infinite or too large."""
    missing, largest = 0, 0.0
    for x in data.chunks():
        extreme = max(-float(x.min()), float(x.max()))
        if np.isnan(extreme):
            missing = max(missing, int((x != x).sum(axis=1).max()))
            extreme = float(x.__array_namespace__().fmax(abs(x), 0).max())
        largest = max(largest, extreme)
    if largest > LARGEST_VALUE and (cell := data.locate(_is_too_large)):
        column, row, value = cell
        what = "infinite" if np.isinf(value) else f"too large to square ({value:g})"
        raise ValueError(f"{column} is {what} in row {row}; drop the row or set the cell to NaN")
    return dataclasses.replace(data, missing=missing, largest=largest)


def _is_too_large(x: np.ndarray) -> np.ndarray:
    return np.abs(x) > np.float64(LARGEST_VALUE)
