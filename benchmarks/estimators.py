"""What the scikit-learn estimators add to a warm `jaxem.fit` of the same model."""

import time

import jaxem
from benchmarks.timing import blobs, installed, ms


def pairs(x, k):
    """Each estimator, and the call of `jaxem.fit` that does the same work."""
    from jaxem import sklearn

    d, seeded = x.shape[1], {"random_state": 0}
    bayesian = sklearn.BayesianGaussianMixture(k, n_init=1, **seeded)
    return [
        (sklearn.GaussianMixture(k, n_init=1, **seeded), jaxem.GMM(k), {"n_init": 1}),
        (sklearn.EMEstimator(jaxem.GMM(k), n_init=1, **seeded), jaxem.GMM(k), {"n_init": 1}),
        (bayesian, bayesian.fit(x).fit_.model, {"n_init": 1}),
        (sklearn.KMeans(k, **seeded), jaxem.KMeans(k), {}),
        (
            sklearn.MiniBatchKMeans(k, **seeded),
            jaxem.KMeans(k),
            {"algorithm": "online"} if len(x) > 2**17 else {},
        ),
        (sklearn.KernelDensity(bandwidth=0.5), jaxem.KDE(0.5), {}),
        (sklearn.PCA(d // 2), jaxem.PCA(d // 2), {}),
        (sklearn.FactorAnalysis(d // 4), jaxem.FactorAnalysis(d // 4), {}),
    ]


def estimators(gpu, shapes=((300, 4, 3), (200_000, 8, 5)), repeats=9):
    if not installed({"sklearn": None}):
        return
    for n, d, k in shapes:
        print(f"Warm fits, {n:,} x {d}, K = {k}, float32 (ms); the aim is within 10% or 2 ms")
        x = blobs(n, d, k, separation=2.0)
        for estimator, model, options in pairs(x, k):
            times = [
                (
                    _seconds(estimator.fit, x),
                    _seconds(jaxem.fit, model, x, progress=False, **options),
                )
                for _ in range(repeats + 1)
            ]
            wrapped, plain = map(min, zip(*times[1:], strict=True))
            print(
                f"  {type(estimator).__name__:<25}estimator {ms(wrapped):<9}fit {ms(plain):<9}"
                f"extra {1000 * (wrapped - plain):+.2f} ({wrapped / plain - 1:+.0%})",
                flush=True,
            )


def _seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start
