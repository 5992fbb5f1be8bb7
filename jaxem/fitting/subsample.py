"""Small weighted samples that stand in for large data while starts compete."""

import numpy as np

from jaxem.core.data import Dataset


def sample_size(n_components: int, data: Dataset) -> int | None:
    """How many rows to search on; None if the data is small enough to search whole."""
    size = max(int(np.clip(n_components * 16 * data.n_columns, 4096, 32768)), 32 * n_components)
    return size if len(data) > 2 * size else None


def uniform(data: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    """Rows drawn with equal chances, and weighted up to stand for all."""
    rows = np.sort(rng.choice(len(data), size, replace=False))
    weights = np.ones(size) if data.weights is None else data.weights[rows]
    return data.take(rows, weights * (len(data) / size))


def importance(data: Dataset, log_evidence: np.ndarray) -> np.ndarray:
    """Chances that go half by weight, and half by how badly a rough fit explains the row.

    A small, distant group is then in the sample whole, though a uniform one would miss it.
    """
    usual, low = np.quantile(np.nan_to_num(log_evidence[:: len(data) // 4096 + 1]), [0.5, 0.1])
    # Capped, so that one wild outlier cannot use up the share of all the others.
    surprise = np.fmin(np.maximum((usual - log_evidence) / ((usual - low) or 1), 0), 100)
    surprise *= surprise
    if data.weights is None:
        chances = surprise / (surprise.sum() or 1) + 1 / len(data)
    else:
        surprise = surprise * data.weights
        chances = surprise / (surprise.sum() or 1) + data.weights / data.total_weight
    if data.labels is not None and (is_known := data.labels >= 0).any():
        chances += is_known / is_known.sum()
    return chances


def by_priority(
    data: Dataset, chances: np.ndarray, size: int, n: int, rng: np.random.Generator
) -> list[Dataset]:
    """`n` priority samples (Duffield et al., 2007): exactly `size` rows, weighted without bias."""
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
