"""KDE: building the estimate, then scoring new rows exactly or filling a grid."""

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


def kde_grid(gpu):
    """From 10⁶ rows to a grid. The error is the largest at 64 points, as a share of the peak."""
    for d, size, h in ((1, 1024, 0.06), (2, 256, 0.1)):
        for dtype in (np.float32, np.float64):
            print(f"KDE grid, 1,000,000 x {d}, {size} points per axis, {dtype.__name__} (ms)")
            _race_to_grid(blobs(10**6, d, 4, dtype=dtype), size, h)


def _race_to_grid(x, size, h):
    def with_jaxem():
        return jaxem.fit(jaxem.KDE(h), x).grid(size)

    def with_kdepy():
        from KDEpy import FFTKDE

        points, density = FFTKDE(bw=h).fit(x).evaluate(size)
        return points.reshape(len(points), -1), density

    def error(points, density):
        if isinstance(points, tuple):
            points = np.stack(np.meshgrid(*points, indexing="ij"), axis=-1).reshape(
                density.size, -1
            )
        chosen = np.random.default_rng(0).choice(
            density.size, 64, p=density.ravel() / density.sum()
        )
        exact = np.exp(jaxem.fit(jaxem.KDE(h), x, dtype=float).log_prob(points[chosen]))
        return np.abs(density.ravel()[chosen] - exact).max() / exact.max()

    times = race(installed({"jaxem": with_jaxem, "KDEpy": with_kdepy}), repeats=9)
    show(
        {
            name: {"warm": ms(warm), "cold": ms(cold), "error": error(*result)}
            for name, (cold, warm, result) in times.items()
        }
    )
