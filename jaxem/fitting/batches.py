"""Batches that each resemble the whole data, in whatever order its rows lie."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel

_SAMPLE_ROWS, _SAMPLE_CELLS = 2**17, 2**23
_BATCH_CELLS = 2**22
_FALSE_ALARMS = 1e-4


def sample_rows(model: LatentVariableModel, data: Dataset) -> int:
    """The most rows to find a start on."""
    return max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // data.n_columns), 64 * (model.n_components or 16))


def default_size(n_rows: int, n_columns: int) -> int:
    """Enough rows that a step's overhead is small, and few enough for many steps in a pass."""
    return max(min(n_rows // 128, _BATCH_CELLS // n_columns), 4096)


def dealt(data: Dataset, size: int, rng: np.random.Generator) -> Iterator[Dataset]:
    """All the rows once, in batches that each take one row from every run of consecutive ones.

    Sorted data then gives every batch its share of every cluster, and no permutation is stored.
    Sequences are dealt whole.
    """
    n_units = len(data) if data.lengths is None else len(data.lengths)
    n_batches = min(-(-len(data) // size), n_units)
    starts = np.arange(0, n_units, n_batches)
    turns = rng.integers(n_batches, size=len(starts))
    for batch in rng.permutation(n_batches):
        units = starts + (turns + batch) % n_batches
        units = units if units[-1] < n_units else units[:-1]
        if data.lengths is not None:
            sizes = data.lengths[units]
            units = np.repeat(data.ends[units] - sizes.cumsum(), sizes) + np.arange(sizes.sum())
        yield data.take(units)


def are_alike(sample: Dataset, labels: np.ndarray | None, n_rows: int, size: int) -> bool:
    """Whether runs of `size` of the data's rows differ by no more than chance.

    It is an analysis of variance on a uniform sample: of each column's ranks, of their distance
    from the middle, and of each component's indicator.
    """
    from scipy import stats

    size = max(size, 64 * n_rows // len(sample))
    runs = np.unique(sample.row_numbers // size, return_inverse=True)[1]
    sizes = np.bincount(runs)

    def features() -> Iterator[np.ndarray]:
        for column in (*sample.x.T, *(a for a in (sample.weights, sample.labels) if a is not None)):
            ranks = stats.rankdata(np.nan_to_num(column, nan=np.inf))
            yield from (ranks, np.abs(ranks - ranks.mean()))
        if labels is not None:
            yield from (labels == k for k in np.flatnonzero(np.bincount(labels) > 2))

    def between(values: np.ndarray) -> float:
        gaps = values - values.mean()
        return float((np.bincount(runs, gaps) ** 2 / sizes).sum() / (gaps.var() or 1))

    found = [between(values) for values in features()]
    # A rare component's few rows give the statistic a longer tail than χ² has.
    return len(sizes) < 2 or max(found) < 1.25 * stats.chi2.isf(
        _FALSE_ALARMS / len(found), len(sizes) - 1
    )


def joined(parts: Sequence[Dataset]) -> Dataset:
    """The rows of all the parts, in new arrays."""
    weights = labels = lengths = None
    if parts[0].lengths is not None:
        lengths = np.concatenate([np.diff(part.ends, prepend=0) for part in parts])
    if any(part.weights is not None for part in parts):
        weights = np.concatenate([part.counts for part in parts])
    if any(part.labels is not None for part in parts):
        unknown = [np.full(len(p), -1, np.int32) if p.labels is None else p.labels for p in parts]
        labels = np.concatenate(unknown)
    x = np.concatenate([np.asarray(part.x) for part in parts])
    return dataclasses.replace(
        parts[0],
        x=x,
        dtype=max(part.dtype for part in parts),
        weights=weights,
        labels=labels,
        lengths=lengths,
        index=None,
        outline=None,
        n_given=len(x),
        missing=max(part.missing for part in parts),
        largest=max(part.largest for part in parts),
    )


def regrouped(parts: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same rows in new arrays of `size` rows, and then the rest."""
    waiting: list[np.ndarray] = []
    room = size
    for part in parts:
        while len(part) >= room:
            yield np.concatenate([*waiting, part[:room]])
            part, waiting, room = part[room:], [], size
        waiting.append(part.copy())  # The source may fill the same buffer again.
        room -= len(part)
    if room < size:
        yield np.concatenate(waiting)


class Reservoir:
    """A uniform sample that is held back from a stream (Vitter's algorithm R)."""

    def __init__(self, rows: np.ndarray, n_seen: int, rng: np.random.Generator) -> None:
        self.rows, self.n_seen, self.rng = rows.astype(np.float64), n_seen, rng

    def exchange(self, batch: np.ndarray) -> np.ndarray:
        """The batch, with the rows that enter the sample replaced by those that leave it."""
        slots = self.rng.integers(self.n_seen + 1 + np.arange(len(batch)))
        self.n_seen += len(batch)
        # Of several rows that draw one slot, the last stays there.
        entering = np.flatnonzero(slots < len(self.rows))[::-1]
        slots, last = np.unique(slots[entering], return_index=True)
        out = batch.astype(np.float64)
        out[entering[last]], self.rows[slots] = self.rows[slots], batch[entering[last]]
        return out
