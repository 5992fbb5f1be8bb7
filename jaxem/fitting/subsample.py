"""Small weighted samples that stand in for large data while starts compete."""

import dataclasses

import numpy as np

from jaxem.core import sequences
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel


def sample_size(model: LatentVariableModel, data: Dataset) -> int | None:
    """How many rows to search on; None if the data is small enough to search whole."""
    k = model.n_components
    size = max(int(np.clip(k * model.search_rows(data.n_columns), 4096, 32768)), 32 * k)
    return size if len(data) > 2 * size else None


def uniform(data: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    """Rows drawn with equal chances, and weighted up to stand for all."""
    rows = data.sample_rows(size, rng)
    weights = np.ones(size) if data.weights is None else data.weights[rows]
    return data.take(rows, weights * (len(data) / size))


def importance(data: Dataset, labels: np.ndarray, log_evidence: np.ndarray) -> np.ndarray:
    """Chances by weight, by how badly a rough fit explains the row, and evenly by its component.

    A small, distant group is then in the sample whole, whether or not the rough fit found it.
    """
    usual, low = np.quantile(np.nan_to_num(log_evidence[:: len(data) // 4096 + 1]), [0.5, 0.1])
    # Capped, so that one wild outlier cannot use up the share of all the others.
    chances = np.fmin(np.maximum((usual - log_evidence) / ((usual - low) or 1), 0), 100)
    chances *= chances
    chances /= (chances.sum() if data.weights is None else chances @ data.weights) or 1
    sizes = np.maximum(np.bincount(labels, data.weights), 1e-9 * data.total_weight)
    chances += (0.5 / data.total_weight + 0.5 / len(sizes) / sizes).astype(chances.dtype)[labels]
    if data.weights is not None:
        chances *= data.weights
    if data.labels is not None and (is_known := data.labels >= 0).any():
        chances += is_known / is_known.sum()
    return chances


def by_priority(
    data: Dataset, chances: np.ndarray, size: int, n: int, rng: np.random.Generator
) -> list[Dataset]:
    """`n` priority samples (Duffield et al., 2007): exactly `size` rows, weighted without bias."""
    if data.lengths is not None:
        return [_runs_by_priority(data, data.lengths, chances, size, rng) for _ in range(n)]
    samples = []
    for _ in range(n):
        priority = chances / (1 - rng.random(len(data), np.result_type(chances)))
        # The threshold is near 1 / size, and sorting only what might pass it is far cheaper.
        near = np.flatnonzero(priority > 0.25 / size)
        near = near if len(near) > size else np.arange(len(data))
        top = near[np.argpartition(priority[near], -size - 1)[-size - 1 :]]
        threshold, rows = priority[top[0]], np.sort(top[1:])
        weights = np.ones(size) if data.weights is None else data.weights[rows]
        samples.append(data.take(rows, weights / np.minimum(chances[rows] / threshold, 1)))
    return samples


def _runs_by_priority(
    data: Dataset, lengths: np.ndarray, chances: np.ndarray, size: int, rng: np.random.Generator
) -> Dataset:
    """The same for sequences, in whole runs, so that a short regime is not missed."""
    starts, sizes = sequences.runs_for(lengths, size)
    chances = np.add.reduceat(chances, starts, dtype=np.float64)
    priority = chances / (1 - rng.random(len(starts)))
    order = np.argsort(-priority)
    n_runs = np.cumsum(sizes[order]).searchsorted(size, "right")
    threshold, runs = priority[order[n_runs]], np.sort(order[:n_runs])
    rows = sequences.rows_of(starts[runs], sizes[runs])
    weights = 1 if data.weights is None else data.weights[rows]
    weights = weights / np.minimum(chances[runs] / threshold, 1).repeat(sizes[runs])
    return dataclasses.replace(data.take(rows, weights), lengths=sizes[runs])
