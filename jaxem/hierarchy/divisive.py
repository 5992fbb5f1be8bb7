"""Top-down clustering: DIANA (Kaufman and Rousseeuw, 1990), in O(N) memory."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.hierarchy.rows import Merges, Points, grow, read_rows
from jaxem.hierarchy.tree import Tree

MOST_ROWS = 100_000

Distances = Callable[[Points, Points], np.ndarray]

_CELLS_AT_ONCE = 2**20
_MOST_SHRINKAGE = 1e3


def divide(data: Any, *, metric: str = "euclidean") -> Tree:
    """Split the widest group until every row is alone. The order of the rows plays no part.

    The row that is on average farthest from the others founds a splinter group. Rows then join it
    one at a time, for as long as one is on average nearer to it than to the rest. A split's height
    is the diameter of the group that it divides.

    Args:
        data: Rows by columns, as an array or a data frame. A 1-D array is one column.
        metric: The distance between two rows: "euclidean", "cityblock", "chebyshev" or "cosine".

    Raises:
        ValueError: The data is unusable, or has over 100,000 rows.
    """
    from scipy.spatial.distance import cdist

    distances = functools.partial(cdist, metric=metric)
    rows = read_rows(data, metric, MOST_ROWS)
    return grow(rows, metric, "diana", functools.partial(_splits, distances))


class _Group(NamedTuple):
    """Rows that are still together.

    Attributes:
        rows: Their places among the points, in rising order.
        totals: Each one's summed distance to the others.
        summed_at: The diameter of the group in which the totals were last summed afresh.
        parent: The split that made the group, and its side of it.
    """

    rows: np.ndarray
    totals: np.ndarray
    summed_at: float
    parent: tuple[int, int]


def _splits(distances: Distances, points: Points) -> Merges:
    n = len(points)
    totals = _totals(distances, points)
    order = np.argsort(-totals, kind="stable")
    points = points[order]
    diameter_of = _Diameters(distances, points)
    # Row 0 stands for the root's parent. Until the splits are sorted, split i is group n + i.
    splits = np.zeros((n, 4))
    everything = np.arange(n)
    waiting = collections.deque(
        [_Group(everything, totals[order], diameter_of(everything), (0, 0))]
    )
    for i in range(1, n):
        rows, totals, summed_at, parent = waiting.popleft()
        own, diameter = points[rows], diameter_of(rows)
        if summed_at > _MOST_SHRINKAGE * diameter:  # Subtraction has cost the totals digits.
            totals, summed_at = _totals(distances, own), diameter
        splits[parent], splits[i, 2:] = n + i, (diameter, len(rows))
        has_left, to_splinter = _splinter(distances, own, totals)
        for side, (is_in, sums) in enumerate(
            [(has_left, to_splinter), (~has_left, totals - to_splinter)]
        ):
            if len(part := rows[is_in]) == 1:
                splits[i, side] = order[part[0]]
            else:
                waiting.append(_Group(part, sums[is_in], summed_at, (i, side)))
    return _as_merges(splits[1:])


def _splinter(
    distances: Distances, points: Points, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which points leave, and every point's summed distance to those that do."""
    n = len(points)
    has_left, to_splinter = np.zeros(n, bool), np.zeros(n)
    mover = int(totals.argmax())
    for size in range(1, n):
        has_left[mover] = True
        to_splinter += distances(points[mover : mover + 1], points)[0]
        if size == n - 1:
            break
        # The mean distance to the others that stay, less the mean distance to the splinter.
        pull = (totals - to_splinter) / (n - size - 1) - to_splinter / size
        pull[has_left] = 0
        if pull[mover := int(pull.argmax())] <= 0:
            break
    return has_left, to_splinter


def _totals(distances: Distances, points: Points) -> np.ndarray:
    step = max(1, _CELLS_AT_ONCE // len(points))
    starts = range(0, len(points), step)
    return np.concatenate([distances(points[i : i + step], points).sum(axis=1) for i in starts])


class _Diameters:
    """The diameters of ever smaller groups, without measuring every pair in each.

    A point's reach is its distance to the farthest later point of its group. A split can only
    shorten that, so an old reach is a bound, and is exact while that partner stays. Outliers come
    first, so that peeling them off one by one takes nobody's partner.
    """

    def __init__(self, distances: Distances, points: Points) -> None:
        self.distances, self.points = distances, points
        self.reach = np.full(len(points), np.inf)
        self.partner = np.full(len(points), -1)

    def __call__(self, rows: np.ndarray) -> float:
        points, diameter = self.points[rows], 0.0
        for place in np.argsort(-self.reach[rows]):
            row = rows[place]
            if self.reach[row] <= diameter:
                break
            found = min(rows.searchsorted(self.partner[row]), len(rows) - 1)
            if rows[found] != self.partner[row]:
                gaps = self.distances(points[place : place + 1], points[place:])[0]
                self.reach[row], self.partner[row] = gaps.max(), rows[place + gaps.argmax()]
            diameter = max(diameter, self.reach[row])
        return diameter


def _as_merges(splits: Merges) -> Merges:
    """The splits from the lowest up, with each below its parent even where they tie."""
    n = len(splits) + 1
    order = np.argsort(-splits[:, 2], kind="stable")[::-1]
    names = np.r_[np.arange(n + 1), n + order.argsort()]
    merges = splits[order]
    merges[:, :2] = names[merges[:, :2].astype(int)]
    return merges
