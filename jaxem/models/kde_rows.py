"""Where a KDE's kernels stand, and which rows may teach it a bandwidth."""

import dataclasses

import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.reading import read


def place_kernels(data: Dataset, learning: bool) -> Params:
    """One kernel on each row: "centres", "weights", and each of the caller's rows' "own" kernel.

    Two kinds of row would spoil a learned bandwidth. Copies of a row explain each other at any
    bandwidth, however small, so they share one kernel and are left out together. A grossly
    isolated row would inflate it, so it keeps its kernel but is outside the objective (own = -1).
    Without an "own", row i owns kernel i.
    """
    centres, n = np.array(data.x, np.float64), len(data)
    weights = np.broadcast_to(1 / n, n) if data.weights is None else _shares(data.weights)
    if not learning and data.index is None and n > 1:
        return {"centres": centres, "weights": weights}
    own = np.arange(n)
    if learning:
        distinct, copy_of, n_copies = _distinct(centres)
        if _are_copies(distinct, n_copies, data.summary.spread):
            centres, weights, own = distinct, np.bincount(copy_of, weights), copy_of
            n_copies = np.ones_like(n_copies)
        is_isolated = _is_far(distinct / data.summary.spread) & (n_copies == 1)
        own = np.where(is_isolated[copy_of], -1, own)
    by_row = np.full(data.n_given, -1.0)
    if len(centres) > 1:
        by_row[data.row_numbers] = own
    return {"centres": centres, "weights": weights, "own": by_row}


def without_copies(data: Dataset) -> Dataset:
    """The data with each row's copies as its weight, if they would share a kernel."""
    column = np.sort(data.x[:, data.summary.spread.argmax()])
    if np.count_nonzero(column[1:] == column[:-1]) < len(data) / 4:
        return data
    distinct, copy_of, n_copies = _distinct(np.asarray(data.x, np.float64))
    if not _are_copies(distinct, n_copies, data.summary.spread):
        return data
    return _like(data, distinct, np.bincount(copy_of, data.weights))


def learning_sample(data: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    """At most `size` rows that stand for the data, and have its total weight."""
    data = without_copies(data)
    rows, shares = draw_rows(data.counts, size, rng)
    x = data.x[rows]
    if (x == x[0]).all():
        x[-1] = data.x[(data.x != x[0]).any(axis=1).argmax()]
        shares[-1] = data.counts.min() / data.total_weight
    return _like(data, x, _shares(shares) * data.total_weight)


def draw_rows(
    weights: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A priority sample, which misses no heavy row, and the share of the weight that each holds."""
    if len(weights) <= size:
        return np.arange(len(weights)), _shares(weights)
    priority = weights / (1 - rng.random(len(weights)))
    top = np.argpartition(priority, -size - 1)[-size - 1 :]
    rows = np.sort(top[1:])
    return rows, _shares(np.maximum(weights[rows], priority[top[0]]))


def effective_size(weights: np.ndarray) -> float:
    """Kish's (Σw)² / Σw²: the number of equal weights that give as much information."""
    return float(1 / np.square(_shares(weights)).sum())


def rescaled(bandwidth: np.ndarray, old: np.ndarray, new: np.ndarray, d: int) -> np.ndarray:
    """A bandwidth for kernels of the `old` weights, moved to the `new`: h ∝ n^(-1/(d + 4))."""
    factor = (effective_size(old) / effective_size(new)) ** (1 / (d + 4))
    return np.asarray(bandwidth * factor ** max(np.ndim(bandwidth), 1))


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def _like(data: Dataset, x: np.ndarray, weights: np.ndarray) -> Dataset:
    return dataclasses.replace(read(x, weights=weights, dtype=data.dtype), names=data.names)


def _distinct(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows, which of them each row is, and their counts; `np.unique` is far slower."""
    order = np.lexsort(x.T[::-1])
    x, copy_of = x[order], np.empty(len(x), np.intp)
    is_new = np.r_[True, (x[1:] != x[:-1]).any(axis=1)]
    copy_of[order] = np.cumsum(is_new) - 1
    return x[is_new], copy_of, np.bincount(copy_of)


def _are_copies(distinct: np.ndarray, n_copies: np.ndarray, spread: np.ndarray) -> bool:
    """Whether most rows have a twin, on a grid too fine for rounding to explain that."""
    n_rows = n_copies.sum()
    if n_copies[n_copies > 1].sum() < n_rows / 2 or len(distinct) < 3:
        return False
    gaps = np.diff(np.sort(distinct, axis=0), axis=0)
    finest = np.where(gaps > 1e-9 * spread, gaps, 4 * spread).min(axis=0)
    return bool(np.log(np.maximum(4 * spread / finest, 1)).sum() > np.log(50 * len(distinct)))


def _is_far(points: np.ndarray) -> np.ndarray:
    """Rows whose nearest neighbour is several spreads away, and far beyond the usual distance."""
    from scipy.spatial import KDTree

    distance = KDTree(points).query(points, k=2, eps=0.5, workers=-1)[0][:, 1]
    usual = np.quantile(distance, 0.75, method="lower")
    return distance > max(5 * np.sqrt(points.shape[1]), 10 * usual)
