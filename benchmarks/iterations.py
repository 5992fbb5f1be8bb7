"""One EM iteration: the difference between a long and a short fit from the same start."""

import functools

import jax
import numpy as np

import jaxem
from benchmarks.timing import blobs, installed, ms, race, show

SHORT = 2

# Rows, columns, components, and the further iterations of the long fit.
GMM_SHAPES = [(2**20, 2, 8, 10), (2**18, 16, 16, 6), (2**16, 64, 32, 4)]
DIAGONAL_SHAPES = [(2**20, 2, 8, 10), (2**18, 16, 16, 10), (2**16, 128, 64, 8)]
KMEANS_SHAPES = [(2**20, 2, 8, 80), (2**18, 16, 64, 40), (2**17, 128, 256, 15), (2**18, 24, 8, 20)]
GPU_GMM_SHAPES = [(2**24, 2, 8, 20), (2**22, 16, 16, 20), (2**20, 64, 32, 20)]
GPU_KMEANS_SHAPES = [(2**24, 2, 8, 20), (2**22, 16, 64, 20), (2**20, 128, 1024, 20)]


def identities(x, k, covariance="full"):
    if covariance == "diag":
        return np.ones((k, x.shape[1]), x.dtype)
    return np.tile(np.eye(x.shape[1], dtype=x.dtype), (k, 1, 1))


def gaussian_start(x, k, covariance):
    name = "variance" if covariance == "diag" else "covariance"
    return {"mean": x[:k], name: identities(x, k, covariance)}


def jaxem_fit(model, x, init, n):
    fit = jaxem.fit(model, x, init=init, tol=0, max_iter=n, algorithm="em", progress=False)
    assert fit.n_iter == n
    return fit


# Each contender fits for n iterations, and returns a function that gives its objective per row.


def jaxem_gmm(x, k, n, covariance="full"):
    fit = jaxem_fit(jaxem.GMM(k, covariance), x, gaussian_start(x, k, covariance), n)
    return lambda: fit.log_likelihood / len(x)


def sklearn_gmm(x, k, n, covariance="full"):
    from sklearn.mixture import GaussianMixture

    start = {"weights_init": np.full(k, 1 / k), "precisions_init": identities(x, k, covariance)}
    start |= {"covariance_type": covariance}
    model = GaussianMixture(
        k, means_init=x[:k], init_params="random_from_data", tol=0, max_iter=n, **start
    )
    return functools.partial(model.fit(x).score, x)


def pomegranate_gmm(x, k, n, device="cpu", covariance="full"):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    parts = [Normal(x[i].copy(), c, covariance) for i, c in enumerate(identities(x, k, covariance))]
    rows = torch.from_numpy(x).to(device)
    model = GeneralMixtureModel(parts, max_iter=n, tol=0).to(device)
    for _ in range(n):  # Its `fit` is this loop, but stops when float32 noise hides the gain.
        model.summarize(rows)
        model.from_summaries()
    model.priors.cpu()
    return lambda: float(model.log_probability(rows).double().mean())


def gmmx_gmm(x, k, n):
    from gmmx import EMFitter, GaussianMixtureModelJax

    weights = np.full(k, 1 / k, x.dtype)
    model = GaussianMixtureModelJax.from_squeezed(x[:k], identities(x, k), weights)
    result = EMFitter(tol=0, max_iter=n).fit(x, model)
    assert int(result.n_iter) == n
    return lambda: float(result.gmm.score(x))


def jaxem_kmeans(x, k, n):
    fit = jaxem_fit(jaxem.KMeans(k), x, x[:k], n)
    return lambda: -fit.inertia / len(x)


def sklearn_kmeans(x, k, n):
    from sklearn.cluster import KMeans

    model = KMeans(k, init=x[:k], tol=0, max_iter=n).fit(x)
    assert model.n_iter_ == n
    return lambda: -model.inertia_ / len(x)


def faiss_kmeans(x, k, n):
    import faiss

    model = faiss.Kmeans(x.shape[1], k, niter=n, max_points_per_centroid=len(x))
    model.train(x, init_centroids=x[:k].copy())
    return lambda: -float(model.assign(x)[0].mean(dtype=float))


def compare(title, contenders, shapes, repeats):
    for n, d, k, extra in shapes:
        print(
            f"{title}, {n:,} x {d}, K = {k}, float32 (ms; a long fit is {SHORT + extra} iterations)"
        )
        x, present = blobs(n, d, k), installed(contenders)
        can_deadlock = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11)
        if d >= 64 and can_deadlock and present.pop("gmmx", None):
            print("  gmmx: skipped, its batched factorisations deadlock in jaxlib 0.10")
        fits = {name: functools.partial(fit, x, k) for name, fit in present.items()}
        show(per_iteration(fits, extra, repeats))


def per_iteration(fits, extra, repeats):
    calls = {
        (name, length): functools.partial(fit, length)
        for name, fit in fits.items()
        for length in (SHORT + extra, SHORT)
    }
    times, rows = race(calls, repeats), {}
    for name in fits:
        (cold, long, score), short = times[name, SHORT + extra], times[name, SHORT][1]
        figures = {"iteration": (long - short) / extra, "cold": cold, "warm": long}
        rows[name] = {label: ms(t) for label, t in figures.items()} | {"objective": score()}
    return rows


def gmm(gpu):
    contenders = {"jaxem": jaxem_gmm, "sklearn": sklearn_gmm, "gmmx": gmmx_gmm}
    compare("Full GMM", contenders | {"pomegranate": pomegranate_gmm}, GMM_SHAPES, repeats=2)


def diagonal(gpu, shapes=DIAGONAL_SHAPES):
    fits = {"jaxem": jaxem_gmm, "sklearn": sklearn_gmm, "pomegranate": pomegranate_gmm}
    contenders = {name: functools.partial(fit, covariance="diag") for name, fit in fits.items()}
    compare("Diagonal GMM", contenders, shapes, repeats=2)


def kmeans(gpu):
    contenders = {"jaxem": jaxem_kmeans, "sklearn": sklearn_kmeans, "faiss": faiss_kmeans}
    compare("k-means", contenders, KMEANS_SHAPES, repeats=5)
