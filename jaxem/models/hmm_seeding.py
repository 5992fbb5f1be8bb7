"""Partitions that use the order of the rows, from which a hidden Markov model can start.

States that overlap, that differ only in spread, or that each cover several clusters cannot be
told apart row by row, but stretches of rows can.
"""

import numpy as np

from jaxem.core.data import Dataset
from jaxem.models import seeding

_LONGEST_WINDOW = 256


def in_order(
    rows: Dataset, progress: np.ndarray, allowed: np.ndarray, n: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """`n` partitions by context, or half of them by time if the chain cannot go back."""
    k, n_timed = len(allowed), 0 if reachable(allowed).all() else (n + 1) // 2
    found = by_time(progress, k, n_timed, rng)
    return found + (by_context(rows, k, n - n_timed, rng) if n > n_timed else [])


def by_context(rows: Dataset, k: int, n: int, rng: np.random.Generator) -> list[np.ndarray]:
    """`n` partitions that group rows by how often each of some small clusters occurs near them."""
    n_cells = min(3 * k, len(rows))
    longest = np.clip(len(rows) // (4 * k), 2, _LONGEST_WINDOW)
    points, place = seeding.embed(rows, "standardised"), np.arange(len(rows))
    found = []
    for cells in seeding.plus_plus(points, rows.counts, n_cells, n, rng, 2):
        reach = int(np.exp(rng.uniform(0, np.log(longest))))
        totals = np.cumsum(np.eye(n_cells + 1, n_cells)[np.r_[n_cells, cells]], axis=0)
        start, stop = np.maximum(place - reach, 0), np.minimum(place + reach + 1, len(rows))
        shares = np.sqrt((totals[stop] - totals[start]) / (stop - start)[:, None])
        labels = seeding.plus_plus(shares, rows.counts, k, 1, rng, 2 + int(np.log(k)))[0]
        for _ in range(3):
            labels = seeding.nearest(shares, seeding.group_means(shares, rows.counts, labels, k)[0])
        found.append(labels)
    return found


def by_time(progress: np.ndarray, k: int, n: int, rng: np.random.Generator) -> list[np.ndarray]:
    """`n` partitions that cut every sequence into `k` runs: equal ones first, then random ones."""
    runs = [np.full(k, 1 / k), *rng.dirichlet(np.full(k, 3.0), n)][:n]
    return [np.cumsum(run)[:-1].searchsorted(progress).astype(np.int32) for run in runs]


def progress_of(data: Dataset) -> np.ndarray:
    """How far through its sequence each row is, between 0 and 1."""
    lengths = np.diff(data.ends, prepend=0)
    before = np.repeat(data.ends - lengths, lengths)
    return (np.arange(len(data)) - before + 0.5) / np.repeat(lengths, lengths)


def reachable(allowed: np.ndarray) -> np.ndarray:
    """Whether a path leads from each state to each other."""
    reach = allowed | np.eye(len(allowed), dtype=bool)
    for _ in range(len(allowed).bit_length()):
        reach = reach @ reach
    return reach


def arranged(
    labels: np.ndarray, progress: np.ndarray, allowed: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A partition with its groups renumbered to suit the moves that the chain allows."""
    k, reach = len(allowed), reachable(allowed)
    if not reach.all():
        # The earliest groups go to the states from which most can still be reached.
        times = seeding.group_means(progress[:, None], np.ones(len(labels)), labels, k)[0][:, 0]
        states = np.argsort(rng.random(k) - reach.sum(axis=1))
        return states[times.argsort().argsort()][labels]
    moves = np.bincount(labels[:-1] * k + labels[1:], minlength=k * k).reshape(k, k)
    order = rng.permutation(k)
    kept = (moves * allowed[np.ix_(order, order)]).sum()
    for pair in rng.integers(k, size=(min(4 * k * k, 2000), 2)):
        trial = order.copy()
        trial[pair] = order[pair[::-1]]
        if (count := (moves * allowed[np.ix_(trial, trial)]).sum()) >= kept:
            order, kept = trial, count
    return order[labels]
