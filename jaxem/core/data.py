"""Validated data on the host. The caller's arrays are read and never written."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxem.core import sequences
from jaxem.core.convert import Names, column_name, to_matrix
from jaxem.core.summary import Summary, summarise

LARGEST_VALUE = 1e150
"""Beyond this, a square overflows float64."""

_SUMMARY_ROWS = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Rows that passed validation, without those of weight 0.

    Attributes:
        x: The rows, in the caller's dtype and memory layout.
        dtype: The precision to compute in.
        weights: None if every row counts once.
        labels: Known components, with -1 for unknown.
        index: Each row's position in the caller's data; None if no row was dropped.
        n_given: The number of rows in the caller's data.
        names: A data frame's column names.
        missing: The most NaN cells in any one row.
        largest: The largest absolute value.
        lengths: For a sequential model, those of the sequences, whose rows lie end to end.
    """

    x: np.ndarray
    dtype: np.dtype
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None
    index: np.ndarray | None = None
    n_given: int = 0
    names: Names = None
    missing: int = 0
    largest: float = 0.0
    lengths: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_columns(self) -> int:
        """The number of columns."""
        return self.x.shape[1]

    @property
    def counts(self) -> np.ndarray:
        """The weights, as an array even where none were given."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def row_numbers(self) -> np.ndarray:
        """Each row's position in the caller's data."""
        return np.arange(len(self)) if self.index is None else self.index

    @functools.cached_property
    def ends(self) -> np.ndarray:
        """The row after the last of each sequence."""
        return np.cumsum([len(self)] if self.lengths is None else self.lengths)

    @functools.cached_property
    def total_weight(self) -> float:
        """The number of observations."""
        return float(len(self) if self.weights is None else self.weights.sum())

    @functools.cached_property
    def n_missing(self) -> int:
        """The number of NaN cells."""
        return sum(int(np.isnan(x).sum()) for _, x in _chunks(self.x)) if self.missing else 0

    @functools.cached_property
    def summary(self) -> Summary:
        """The data's location and scale, from a fixed sample if there are many rows."""
        rows = np.arange(min(len(self), _SUMMARY_ROWS))
        if len(self) > _SUMMARY_ROWS:
            rows = np.sort(np.random.default_rng(0).choice(len(self), len(rows), replace=False))
            # A column that looks constant or empty in the sample may vary in a few other rows.
            for j in np.flatnonzero(~(np.fmax.reduce(x := self.x[rows]) > np.fmin.reduce(x))):
                column = self.x[:, j]
                rows = np.union1d(rows, [np.nanargmin(column), np.nanargmax(column)])
        sample = self.take(rows) if len(rows) < len(self) else self
        summary = summarise(np.asarray(sample.x), sample.counts, self.total_weight)
        return summary._replace(is_float32=self.dtype == np.float32, names=self.names)

    def take(self, rows: Any, weights: np.ndarray | None = None) -> "Dataset":
        """Some of the rows, with new weights if given. A gap breaks a sequence in two."""
        if weights is None and self.weights is not None:
            weights = self.weights[rows]
        labels = None if self.labels is None else self.labels[rows]
        index = np.asarray(rows) if self.index is None else self.index[rows]
        lengths = None if self.lengths is None else sequences.lengths_among(self.ends, rows)
        return dataclasses.replace(
            self, x=self.x[rows], weights=weights, labels=labels, index=index, lengths=lengths
        )

    def sample_rows(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The positions of `size` rows drawn with equal chances, in runs if they are sequences."""
        if self.lengths is not None:
            return sequences.sample_runs(self.lengths, size, rng)
        return np.sort(rng.choice(len(self), size, replace=False))

    def window(self, start: int, stop: int) -> "Dataset":
        """A run of consecutive rows, uncopied."""
        stop = min(stop, len(self))
        arrays: dict[str, Any] = {"x": self.x, "weights": self.weights, "labels": self.labels}
        arrays = {name: a if a is None else a[start:stop] for name, a in arrays.items()}
        index = np.arange(start, stop) if self.index is None else self.index[start:stop]
        if self.lengths is not None:
            inner = self.ends[slice(*self.ends.searchsorted([start + 1, stop]))]
            arrays["lengths"] = np.diff(np.r_[start, inner, stop])
        return dataclasses.replace(self, **arrays, index=index)

    def edges(self, n_rows: int) -> list[int]:
        """Where to cut the rows into runs of `n_rows`. A sequence is never cut."""
        if self.lengths is not None:
            return sequences.cuts(self.ends, n_rows)
        return [*range(0, len(self), n_rows), len(self)]

    def pieces(self, n_rows: int | None = None) -> Iterator["Dataset"]:
        """All the rows in order, as runs of `n_rows` that are in memory."""
        edges = self.edges(n_rows or max(1, (1 << 18) // self.n_columns))
        return itertools.starmap(self.window, itertools.pairwise(edges))

    def expand(self, values: np.ndarray) -> np.ndarray:
        """One value for each of the caller's rows; a dropped row gets the first row's."""
        if self.index is None:
            return values
        source = np.zeros(self.n_given, int)
        source[self.index] = np.arange(len(self))
        return values[source]

    def locate(self, is_bad: Any) -> tuple[str, int, float] | None:
        """The column's name, the row and the value of the first cell for which `is_bad` holds."""
        for start, x in _chunks(self.x):
            if (bad := np.asarray(is_bad(x))).any():
                row, column = np.argwhere(bad)[0]
                number = int(self.row_numbers[start + row])
                return column_name(self.names, column), number, float(x[row, column])
        return None

    def count_distinct(self, enough: int) -> int:
        """The number of distinct rows, counted only until there are `enough`."""
        seen = np.empty((0, self.n_columns))
        start, size = 0, 2 * enough
        while len(seen) < enough and start < len(self):
            rows = np.asarray(self.x[start : start + size], np.float64)
            seen = np.unique(np.vstack([seen, np.nan_to_num(rows, nan=np.inf)]), axis=0)
            start, size = start + size, min(4 * size, max(size, 1 << 18))
        return len(seen)


def read(
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    dtype: Any = None,
    names: Names = None,
) -> Dataset:
    """Validate the user's data, and raise an error that names the cause and the place."""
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
        dataset = dataset.take(np.flatnonzero(weights))
    return _check_cells(dataset)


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


def _check_cells(data: Dataset) -> Dataset:
    missing, largest = 0, 0.0
    for _, x in _chunks(data.x):
        extreme = max(-float(x.min()), float(x.max()))
        if np.isnan(extreme):
            missing = max(missing, int(np.isnan(x).sum(axis=1).max()))
            extreme = float(np.fmax.reduce(np.abs(x), axis=None, initial=0))
        largest = max(largest, extreme)
    if largest > LARGEST_VALUE and (cell := data.locate(_is_too_large)):
        column, row, value = cell
        what = "infinite" if np.isinf(value) else f"too large to square ({value:g})"
        raise ValueError(f"{column} is {what} in row {row}; drop the row or set the cell to NaN")
    return dataclasses.replace(data, missing=missing, largest=largest)


def _is_too_large(x: np.ndarray) -> np.ndarray:
    return np.abs(x) > np.float64(LARGEST_VALUE)


def _chunks(x: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    size = max(1, (1 << 18) // x.shape[1])
    return ((start, x[start : start + size]) for start in range(0, len(x), size))
