"""Small weighted samples that stand in for large data while starts compete."""

import numpy as np

from jaxem.core.data import Dataset


def sample_size(n_components: int, data: Dataset) -> int | None:
    """How many rows to search on; None if the data is small enough to search whole."""
    size = max(int(np.clip(n_components * 8 * data.n_columns, 4096, 16384)), 32 * n_components)
    return size if len(data) > 2 * size else None


def uniform(data: Dataset, size: int, rng: np.random.Generator) -> Dataset:
    """Rows drawn with equal chances, and weighted up to stand for all."""
    rows = np.sort(rng.choice(len(data), size, replace=False))
    weights = np.ones(size) if data.weights is None else data.weights[rows]
    return data.take(rows, weights * (len(data) / size))


def importance(data: Dataset, log_evidence: np.ndarray) -> np.ndarray:
    """Half by weight, and half by how badly a rough fit explains the row.

    A small, distant group is then in the sample whole, though a uniform one would miss it.
    """
    usual = np.median(log_evidence[:: len(data) // 4096 + 1])
    surprise = np.nan_to_num(np.maximum(usual - log_evidence.astype(np.float64), 0), posinf=1e100)
    # Capped, so that one wild outlier cannot use up the share of all the others.
    surprise = np.minimum(
        surprise, 100 * np.median(surprise[surprise > 0][:4096]) if surprise.any() else 0
    )
    surprise = data.counts * surprise**2
    chances = data.counts / data.total_weight + surprise / (surprise.sum() or 1)
    if data.labels is not None and (is_known := data.labels >= 0).any():
        chances += is_known / is_known.sum()
    return chances


def by_priority(data: Dataset, chances: np.ndarray, size: int, rng: np.random.Generator) -> Dataset:
    """Priority sampling (Duffield, Lund and Thorup, 2007): exactly `size` rows, with unbiased weights."""
    priority = chances / (1 - rng.random(len(data)))
    top = np.argpartition(priority, -size - 1)[-size - 1 :]
    threshold, rows = priority[top[0]], np.sort(top[1:])
    weights = 1.0 if data.weights is None else data.weights[rows]
    return data.take(rows, weights / np.minimum(chances[rows] / threshold, 1))
