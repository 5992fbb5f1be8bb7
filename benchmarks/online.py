"""Online EM beside batch EM, on rows that are sorted by cluster."""

import numpy as np

import jaxem
from benchmarks.timing import seconds

TARGET = 0.01


def sorted_groups(n, d, k):
    """Overlapping groups of unequal sizes and shapes, one after another."""
    rng = np.random.default_rng(0)
    x, shares = rng.standard_normal((n, d), np.float32), np.geomspace(1, 0.01, k)
    for rows in np.split(x, (n * shares.cumsum()[:-1] / shares.sum()).astype(int)):
        rows[:] = rows @ (np.eye(d) + rng.normal(size=(d, d)) / d).astype(x.dtype)
        rows += 1.5 * rng.normal(size=d)
    return x


def online(gpu, n=10**7, d=8, k=8):
    print(f"Full GMM, {n:,} x {d}, K = {k}, float32, sorted (target: {TARGET} nat in two passes)")
    x, model = sorted_groups(n, d, k), jaxem.GMM(k)

    def fed():
        """From the first shuffled rows alone, and then scored."""
        run, order = jaxem.Online(model), np.random.default_rng(0).permutation(n)
        for rows in np.array_split(order, n // 2**14):
            run.update(x[rows])
        return run.result(x)

    calls = {
        "batch": lambda: jaxem.fit(model, x, progress=False),
        "online": lambda: jaxem.fit(model, x, algorithm="online", progress=False),
        "Online.update": fed,
    }
    results = {name: seconds(call) for name, call in calls.items()}
    # Different starts may find different optima, so batch EM also goes on from each result.
    best = max(
        jaxem.fit(model, x, init=fit, tol=1e-5, progress=False).log_likelihood
        for _, fit in results.values()
    )
    for name, (elapsed, fit) in results.items():
        gap, n_passes = (
            (best - fit.log_likelihood) / n,
            2 if name == "Online.update" else fit.n_passes,
        )
        print(f"  {name:<20}nat per row short {gap:<12.2g}passes {n_passes:<5}s {elapsed:.3g}")
