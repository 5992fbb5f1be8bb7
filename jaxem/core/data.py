"""Validated data. The caller's arrays are read and never written."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxem.core import sequences
from jaxem.core.convert import Names, column_name
from jaxem.core.source import Source, is_on_device
from jaxem.core.summary import Summary, summarise

_SUMMARY_ROWS = 8192


class Outline(NamedTuple):
    """What is known in one place about rows that are not, over all processes.

    Attributes:
        stand_in: A uniform sample, weighted up to the whole, on which starts are made.
        typical: The rows to summarise.
        is_streamed: Whether any process streams its rows.
        pick: Takes one value for each of this process's rows, and gives those of the stand-in.
    """

    stand_in: "Dataset"
    typical: "Dataset"
    n_rows: int
    total_weight: float
    n_missing: int
    is_streamed: bool
    pick: Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Rows that passed validation, without those of weight 0.

    Attributes:
        x: The rows, in the caller's dtype and memory layout. They may be on an accelerator, or a
            `Source`; a model's hooks for starts and flaws always get a NumPy array.
        dtype: The precision to compute in.
        weights: None if every row counts once.
        labels: Known components, with -1 for unknown.
        index: Each row's position in the caller's data; None if no row was dropped.
        n_given: The number of rows in the caller's data.
        names: A data frame's column names.
        missing: The most NaN cells in any one row.
        largest: The largest absolute value.
        lengths: For a sequential model, those of the sequences, whose rows lie end to end.
        outline: Set if the rows are streamed, on devices or spread over hosts.
    """

    x: Any
    dtype: np.dtype
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None
    index: np.ndarray | None = None
    n_given: int = 0
    names: Names = None
    missing: int = 0
    largest: float = 0.0
    lengths: np.ndarray | None = None
    outline: Outline | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def n_columns(self) -> int:
        """The number of columns."""
        return self.x.shape[1]

    @property
    def is_streamed(self) -> bool:
        """Whether each pass reads the rows again."""
        return isinstance(self.x, Source)

    @property
    def is_ordered_only(self) -> bool:
        """Whether reaching any one row takes a pass over those before it."""
        return self.is_streamed and self.x.is_ordered_only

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
        if self.outline:
            return self.outline.total_weight
        return float(len(self) if self.weights is None else self.weights.sum())

    @functools.cached_property
    def n_missing(self) -> int:
        """The number of NaN cells."""
        if self.outline:
            return self.outline.n_missing
        return sum(int((x != x).sum()) for x in self.chunks()) if self.missing else 0

    @functools.cached_property
    def summary(self) -> Summary:
        """The data's location and scale."""
        summary = summarise(self.typical.x, self.typical.counts, self.total_weight)
        return summary._replace(is_float32=self.dtype == np.float32, names=self.names)

    @functools.cached_property
    def typical(self) -> "Dataset":
        """The rows to summarise, in memory: a fixed sample if there are many."""
        if self.outline:
            return self.outline.typical
        if len(rows := summary_rows(len(self))) == len(self):
            return dataclasses.replace(self, x=np.asarray(self.x))
        return self.with_rare(rows)[1]

    def with_rare(self, rows: np.ndarray) -> tuple[np.ndarray, "Dataset"]:
        """These sorted positions and any `rare_rows` that they miss, and all those rows, loaded."""
        sample = self.take(rows).loaded()
        if len(rows) == len(self):
            return rows, sample
        wider = union(rows, self.rare_rows(sample.x))
        return wider, sample if len(wider) == len(rows) else self.take(wider).loaded()

    @property
    def stand_in(self) -> "Dataset":
        """Rows in memory that stand for all, with the same summary: a sample, or the data."""
        if self.outline is None:
            return self
        rows = dataclasses.replace(self.outline.stand_in, dtype=self.dtype)
        vars(rows)["summary"] = self.summary
        return rows

    def rare_rows(self, sample: np.ndarray) -> np.ndarray:
        """The rows with the extremes of each column that looks constant or empty in a sample."""
        columns = np.flatnonzero(~(np.fmax.reduce(sample) > np.fmin.reduce(sample)))
        best, rows = np.full((2, len(columns)), -np.inf), np.zeros((2, len(columns)), int)
        start = 0
        for x in self.chunks() if len(columns) else ():
            for side, sign in enumerate((-1.0, 1.0)):
                values = x.__array_namespace__().fmax(sign * x[:, columns], -np.inf)
                top = np.asarray(values.max(axis=0))
                if (is_new := top > best[side]).any():
                    rows[side, is_new] = start + np.asarray(values.argmax(axis=0))[is_new]
                    best[side, is_new] = top[is_new]
            start += len(x)
        return np.unique(rows[best > -np.inf])

    def loaded(self) -> "Dataset":
        """The same rows as a NumPy array."""
        return dataclasses.replace(self, x=np.asarray(self.x), outline=None)

    def take(self, rows: Any, weights: np.ndarray | None = None) -> "Dataset":
        """Some of the rows, with new weights if given. A gap breaks a sequence in two."""
        lengths = None if self.lengths is None else sequences.lengths_among(self.ends, rows)
        part = self.part(rows, self.x[rows], np.asarray(rows), lengths)
        return part if weights is None else dataclasses.replace(part, weights=weights)

    def sample_rows(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The positions of `size` rows drawn with equal chances, in runs if they are sequences."""
        if self.lengths is not None:
            return sequences.sample_runs(self.lengths, size, rng)
        return np.sort(rng.choice(len(self), size, replace=False))

    def window(self, start: int, stop: int, x: Any = None) -> "Dataset":
        """A run of consecutive rows, uncopied. `x` holds them, if they have been read already."""
        rows, lengths = slice(start, stop := min(stop, len(self))), None
        if self.lengths is not None:
            inner = self.ends[slice(*self.ends.searchsorted([start + 1, stop]))]
            lengths = np.diff(np.r_[start, inner, stop])
        return self.part(rows, self.x[rows] if x is None else x, np.arange(start, stop), lengths)

    def part(self, rows: Any, x: Any, positions: np.ndarray, lengths: Any) -> "Dataset":
        """The cells `x`, with the weights, labels and row numbers that `rows` picks."""
        return dataclasses.replace(
            self,
            x=x,
            weights=None if self.weights is None else self.weights[rows],
            labels=None if self.labels is None else self.labels[rows],
            index=positions if self.index is None else self.index[rows],
            lengths=lengths,
            outline=None,
        )

    def edges(self, n_rows: int) -> list[int]:
        """Where to cut the rows into runs of `n_rows`. A sequence is never cut."""
        if self.lengths is not None:
            return sequences.cuts(self.ends, n_rows)
        return [*range(0, len(self), n_rows), len(self)]

    def pieces(self, n_rows: int | None = None) -> Iterator["Dataset"]:
        """All the rows in order, as runs of `n_rows` that are in memory."""
        edges = self.edges(n_rows or max(1, (1 << 18) // self.n_columns))
        runs = self.x.runs(edges) if self.is_streamed else [None] * (len(edges) - 1)
        return (self.window(*at, x) for at, x in zip(itertools.pairwise(edges), runs, strict=True))

    def chunks(self) -> Iterator[Any]:
        """The cells, in runs that suit the cache. An accelerator takes them at once."""
        step = len(self) if is_on_device(self.x) else max(1, (1 << 18) // self.n_columns)
        starts = range(0, len(self), step)
        if self.is_streamed:
            return self.x.runs([*starts, len(self)])
        return (self.x[start : start + step] for start in starts)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """One value for each of the caller's rows; a dropped row gets the first row's."""
        if self.index is None:
            return values
        source = np.zeros(self.n_given, int)
        source[self.index] = np.arange(len(self))
        return values[source]

    def locate(self, is_bad: Any) -> tuple[str, int, float] | None:
        """The column's name, the row and the value of the first cell for which `is_bad` holds."""
        step = max(1, (1 << 18) // self.n_columns)
        for start in range(0, len(self), step):
            x = np.asarray(self.x[start : start + step])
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


def union(rows: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Two sets of positions as one, sorted. `np.union1d` hashes them, which can take seconds."""
    return np.sort(np.concatenate([rows, np.setdiff1d(more, rows, assume_unique=True)]))


def summary_rows(n_rows: int) -> np.ndarray:
    """The positions of the fixed sample from which that many rows are summarised."""
    if n_rows <= _SUMMARY_ROWS:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, _SUMMARY_ROWS, replace=False))
