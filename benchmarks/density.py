"""Exact KDE: building the estimate and scoring new rows."""

import numpy as np

import jaxem
from benchmarks.timing import blobs, installed, ms, race, show

BANDWIDTH = 0.2


def kde(gpu):
    n, n_queries = (2**18, 2**14) if gpu else (16384, 4096)
    print(f"Exact KDE, {n:,} x 2, {n_queries:,} queries, float32 (ms)")
    x, queries = blobs(n, 2, 4), blobs(n_queries, 2, 4, seed=1)
    # SciPy scales its kernel by the data's covariance, so make that the identity.
    x = ((x - x.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T).astype(np.float32)

    def with_scipy():
        from scipy.stats import gaussian_kde

        return np.log(gaussian_kde(x.T, BANDWIDTH)(queries.T))

    def with_sklearn():
        from sklearn.neighbors import KernelDensity

        return KernelDensity(bandwidth=BANDWIDTH).fit(x).score_samples(queries)

    contenders = {
        "jaxem": lambda: jaxem.fit(jaxem.KDE(BANDWIDTH), x).log_prob(queries),
        "scipy": with_scipy,
    }
    times = race(installed(contenders | ({} if gpu else {"sklearn": with_sklearn})), repeats=5)
    show(
        {
            name: {"warm": ms(warm), "cold": ms(cold), "objective": result.mean(dtype=float)}
            for name, (cold, warm, result) in times.items()
        }
    )
