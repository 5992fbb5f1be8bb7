"""Partitions of the rows, from which any mixture can start.

They are drawn in NumPy, many at once, because on small data compiling would cost far more.
"""

from collections.abc import Sequence

import numpy as np

from jaxem.core.data import Dataset
from jaxem.models.agglomeration import agglomerate

SEEDINGS = ("varied", "k-means++", "random", "hierarchical")
SPACES = ("standardised", "whitened", "robust")

MOST_HIERARCHICAL = 128
_ROUND_CELLS = 2**17


def embed(data: Dataset, space: str) -> np.ndarray:
    """The rows, centred and with missing cells at the mean, in coordinates for measuring distance.

    "raw" keeps the data's units, "standardised" and "robust" divide each column by its standard
    deviation or its spread, and "whitened" removes correlations too.
    """
    summary = data.summary
    points = np.asarray(data.x, np.float64) - summary.centre
    if data.missing:
        points = np.where(np.isnan(points), summary.mean - summary.centre, points)
    if space == "raw":
        return points
    if space == "robust":
        return points / summary.spread
    scale = np.where(summary.variance > 0, np.sqrt(summary.variance), 1)
    if space == "standardised" or data.n_columns > 256:
        return points / scale
    values, vectors = np.linalg.eigh(summary.covariance / np.outer(scale, scale))
    kept = values >= 1e-8 * values[-1]
    return (points / scale) @ (vectors[:, kept] / np.sqrt(np.maximum(values[kept], 1e-300)))


def partitions(
    data: Dataset, k: int, n: int, rng: np.random.Generator, seeding: str, spaces: Sequence[str]
) -> list[np.ndarray]:
    """`n` partitions into `k` groups, spread over the seedings and the spaces."""
    if k == 1:
        return [np.zeros(len(data), np.int32)] * n
    cycle = [(seeding, space) for space in spaces]
    if seeding == "varied":
        cycle = [(rule, space) for rule in ("k-means++", "random") for space in spaces[:2]]
        cycle = [*cycle, ("k-means++", spaces[-1]), ("unweighted", spaces[-1])]
    plan = [cycle[i % len(cycle)] for i in range(n)]
    points = {space: embed(data, space) for space in {space for _, space in plan}}
    drawn = {}
    for rule, space in dict.fromkeys(plan):
        count, x = plan.count((rule, space)), points[space]
        weights = np.ones(len(x)) if rule == "unweighted" else data.counts
        if rule == "hierarchical":
            n_fine = max(k, min(max(3 * k, 24), len(x) // 3))
            fine = plus_plus(x, weights, n_fine, count, rng, 2, in_rounds=n_fine >= 2 * k)
            labels = [agglomerate(x, weights, one, k, gaussian=space != "raw") for one in fine]
        elif rule == "random":
            labels = [nearest(x, x[_distinct_rows(x, weights, k, rng)]) for _ in range(count)]
        else:
            labels = list(plus_plus(x, weights, k, count, rng, 2 + int(np.log(k))))
        drawn[rule, space] = labels
    return [drawn[key].pop() for key in plan]


def plus_plus(
    points: np.ndarray,
    weights: np.ndarray,
    k: int,
    n: int,
    rng: np.random.Generator,
    n_trials: int,
    in_rounds: bool = False,
) -> np.ndarray:
    """`n` partitions by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    Each new centre is the best of some rows drawn in proportion to their squared distance from
    the centres so far. `in_rounds`, later centres are drawn several at a time. Two may then land
    in one cluster, which does no harm if groups are merged afterwards.
    """
    norms = (points**2).sum(axis=1)
    lifted = np.vstack([-2 * points.T, norms, np.ones(len(points))])
    closest, labels = np.full((n, len(points)), np.inf), np.zeros((n, len(points)), np.int32)
    j = 0
    while j < k:
        size = (
            min(j // 16, max(_ROUND_CELLS // closest.size, 1), k - j)
            if in_rounds and j >= 48
            else 1
        )
        chances = np.cumsum(weights * (np.maximum(closest, 0) if j else np.ones_like(closest)), 1)
        draws = rng.random((n, size * n_trials if j else 1)) * chances[:, -1:]
        rows = np.array([c.searchsorted(d) for c, d in zip(chances, draws, strict=True)]).ravel()
        trial = np.column_stack([points[rows], np.ones(len(rows)), norms[rows]]) @ lifted
        trial = trial.reshape(n, size, -1, len(points))
        np.minimum(trial, closest[:, None, None], out=trial)
        for i, choice in enumerate((trial @ weights).argmin(axis=2).T):
            best = trial[np.arange(n), i, choice]
            labels[best < closest] = j + i
            np.minimum(closest, best, out=closest)
        j += size
    return labels


def neighbours(
    data: Dataset, labels: np.ndarray, k: int, n: int, rng: np.random.Generator, space: str
) -> list[np.ndarray]:
    """`n` partitions that each dissolve one group of `labels` and found it again elsewhere.

    EM cannot move a component past another, so this is how a search leaves a local optimum.
    """
    points, weights = embed(data, space), data.counts
    centres, sizes = group_means(points, weights, labels, k)
    costs = _squared_distances(points, centres)
    own = np.maximum(costs[np.arange(len(points)), labels], 0)
    costs[np.arange(len(points)), labels] = np.inf
    costs[:, sizes == 0] = np.inf
    runner_up = costs.argmin(axis=1)
    loss = np.bincount(labels, weights * np.minimum(costs.min(axis=1) - own, 1e300), k)
    # Groups that would be missed least, and rows that fit worst, are the likeliest choices.
    drop = 1 / (1 + loss.argsort().argsort())
    misfit = weights * own + 1e-300
    found = []
    for _ in range(n):
        group = rng.choice(k, p=drop / drop.sum())
        new = np.where(labels == group, runner_up, labels).astype(np.int32)
        chances = misfit if rng.random() < 0.5 else weights
        row = rng.choice(len(points), p=chances / chances.sum())
        members = np.flatnonzero(new == new[row])
        distance = ((points[members] - points[row]) ** 2).sum(axis=1)
        size = max(1, int(len(members) * rng.uniform(0.1, 0.5)))
        new[members[np.argpartition(distance, size - 1)[:size]]] = group
        found.append(new)
    return found


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The index of each point's nearest centre."""
    step = max(1, 2**20 // len(centres))
    chunks = (points[start : start + step] for start in range(0, len(points), step))
    labels = [_squared_distances(chunk, centres).argmin(axis=1) for chunk in chunks]
    return np.concatenate(labels).astype(np.int32)


def group_means(
    points: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's weighted mean (0 for an empty one) and total weight."""
    sizes = np.bincount(labels, weights, k)
    sums = np.column_stack([np.bincount(labels, weights * column, k) for column in points.T])
    return sums / np.where(sizes > 0, sizes, 1)[:, None], sizes


def align(labels: np.ndarray, known: np.ndarray, k: int) -> np.ndarray:
    """Renumber a partition to agree as far as it can with the known labels, then impose them."""
    from scipy.optimize import linear_sum_assignment

    has_label = known >= 0
    overlap = np.bincount(labels[has_label] * k + known[has_label], minlength=k * k)
    renumbered = linear_sum_assignment(overlap.reshape(k, k), maximize=True)[1][labels]
    return np.where(has_label, known, renumbered).astype(np.int32)


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)


def _distinct_rows(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    order = np.argsort(rng.exponential(size=len(points)) / weights)
    fingerprints = points[order] @ rng.normal(size=points.shape[1])
    return order[np.sort(np.unique(fingerprints, return_index=True)[1])[:k]]
