"""Model-based agglomeration (Banfield and Raftery, 1993), as a start for EM.

It begins from many small groups rather than from single rows, so its cost is linear in the rows.
"""

import numpy as np

_MOST_GAUSSIAN_WORK = 3e7


def agglomerate(
    points: np.ndarray, weights: np.ndarray, labels: np.ndarray, k: int, gaussian: bool
) -> np.ndarray:
    """Merge groups until `k` are left, each time the pair that costs the least likelihood.

    A `gaussian` group has a full covariance of its own, shrunk towards the pooled one. Otherwise,
    or where that is too much work, all share one spherical covariance, which is Ward's criterion.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    n_groups, n_columns = labels.max() + 1, points.shape[1]
    gaussian = gaussian and n_groups**2 * n_columns**3 <= _MOST_GAUSSIAN_WORK
    weights = weights / weights.mean()
    groups = [np.flatnonzero(labels == group) for group in range(n_groups)]
    size = np.bincount(labels, weights)
    mean = np.stack([weights[rows] @ points[rows] for rows in groups]) / size[:, None]
    if gaussian:
        gaps = points - mean[labels]
        scatter = np.stack([(gaps[rows].T * weights[rows]) @ gaps[rows] for rows in groups])
        dof = n_columns + 2
        pooled = scatter.sum(axis=0) / size.sum()
        prior = dof * (pooled + (1e-3 * pooled.trace() / n_columns + 1e-12) * np.eye(n_columns))

    def deviance(n: np.ndarray, scatters: np.ndarray) -> np.ndarray:
        log_det = np.linalg.slogdet(scatters + prior)[1] - n_columns * np.log(n + dof)
        return (n + dof) * log_det

    def losses(i: int) -> np.ndarray:
        gap, harmonic = mean - mean[i], size * size[i] / (size + size[i])
        if not gaussian:
            return harmonic * np.einsum("gc,gc->g", gap, gap)
        joined = scatter + scatter[i] + harmonic[:, None, None] * gap[:, :, None] * gap[:, None]
        return deviance(size + size[i], joined) - alone - alone[i]

    alone = deviance(size, scatter) if gaussian else size
    loss = np.stack([losses(i) for i in range(n_groups)])
    np.fill_diagonal(loss, np.inf)
    owner, least = np.arange(n_groups), loss.min(axis=1)
    for _ in range(n_groups - k):
        i = least.argmin()
        j = loss[i].argmin()
        # Only these groups can lose their cheapest partner, so only their rows are searched again.
        is_stale = (np.minimum(loss[:, i], loss[:, j]) <= least) & (least < np.inf)
        is_stale[[i, j]] = True
        gap, total = mean[j] - mean[i], size[i] + size[j]
        if gaussian:
            scatter[i] += scatter[j] + size[i] * size[j] / total * np.outer(gap, gap)
            alone[i] = deviance(total, scatter[i])
        mean[i] += gap * size[j] / total
        size[i] = total
        owner[owner == j] = i
        is_other = (owner == np.arange(n_groups)) & (owner != i)
        loss[i] = loss[:, i] = np.where(is_other, losses(int(i)), np.inf)
        loss[j] = loss[:, j] = np.inf
        least = np.minimum(least, loss[i])
        least[is_stale] = loss[is_stale].min(axis=1)
    return np.unique(owner, return_inverse=True)[1][labels].astype(np.int32)
