"""How many principal components the data supports."""

import numpy as np
from jaxtyping import Float


def most_probable_count(variances: Float[np.ndarray, " column"], n_rows: float) -> int:
    """The q with the highest Laplace evidence for PPCA (Minka, 2000), from 1 to D - 1.

    Args:
        variances: All D eigenvalues of the covariance, largest first.
        n_rows: The number of observations.
    """
    from scipy.special import gammaln

    d, eps = len(variances), np.finfo(np.float64).eps
    rank = int((variances > d * eps * variances[0]).sum())
    if rank < d or d == 1:  # No noise is left at the rank, so the evidence there is unbounded.
        return rank

    def log_evidence(q: int) -> float:
        kept, noise = variances[:q], variances[q:].mean()
        halves, n_angles = (d - np.arange(q)) / 2, d * q - q * (q + 1) / 2
        log_prior = (gammaln(halves) - halves * np.log(np.pi) - np.log(2)).sum()
        log_likelihood = -n_rows / 2 * (np.log(kept).sum() + (d - q) * np.log(noise))
        # The curvature in the angle between each kept axis i and each later axis j.
        (i, j), fitted = np.triu_indices(q, 1, d), np.r_[kept, np.full(d - q, noise)]
        curvature = n_rows * (1 / fitted[j] - 1 / fitted[i]) * (variances[i] - variances[j])
        log_width = (n_angles + q) * np.log(2 * np.pi) - q * np.log(n_rows)
        log_width -= np.log(np.maximum(curvature, eps)).sum()
        return log_prior + log_likelihood + log_width / 2

    return max(range(1, d), key=log_evidence)
