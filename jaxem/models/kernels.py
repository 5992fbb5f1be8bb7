"""Where a KDE's kernels stand, and which rows may teach it a bandwidth."""

import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.model import Params


def place_kernels(data: Dataset, learning: bool) -> Params:
    """One kernel on each row: "centres", "weights", and each of the caller's rows' "own" kernel.

    Two kinds of row would spoil a learned bandwidth. Copies of a row explain each other at any
    bandwidth, however small, so they share one kernel and are left out together. A grossly
    isolated row would inflate it, so it keeps its kernel but is outside the objective (own = -1).
    """
    centres, weights, own = np.array(data.x, np.float64), data.counts, np.arange(len(data))
    if learning:
        distinct, copy_of, n_copies = np.unique(
            centres, axis=0, return_inverse=True, return_counts=True
        )
        copy_of = copy_of.ravel()
        if _are_copies(distinct, n_copies, data.summary.spread):
            centres, weights, own = distinct, np.bincount(copy_of, weights), copy_of
            n_copies = np.ones_like(n_copies)
        is_isolated = _is_far(distinct / data.summary.spread) & (n_copies == 1)
        own = np.where(is_isolated[copy_of], -1, own)
    by_row = np.full(data.n_given, -1.0)
    if len(centres) > 1:
        by_row[data.row_numbers] = own
    return {"centres": centres, "weights": weights / weights.sum(), "own": by_row}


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
