"""One iteration on a GPU, beside plain JAX, plain PyTorch, other libraries and the card's limits.

`python -m benchmarks.gpu` runs the same code at tiny sizes on any device, to check that it works.
Each contender gets its rows on the device already, and multiplies in full float32.
"""

import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxem
from benchmarks.iterations import GPU_GMM_SHAPES, GPU_KMEANS_SHAPES, SHORT, identities, jaxem_fit
from benchmarks.timing import blobs, installed, ms, race, show

TINY_SHAPES = [(4096, 16, 4, 4)]


@functools.cache
def limits(gpu):
    """The measured bytes per second of a copy, and operations per second of a float32 product."""
    vector, matrix = jnp.ones(2**28 if gpu else 2**20), jnp.ones((8192 if gpu else 256,) * 2)
    copy, square = jax.jit(lambda a: a + 1), jax.jit(lambda a: jnp.dot(a, a, precision="highest"))

    def repeated(function, value, n=20):
        for _ in range(n):
            result = function(value)
        result.block_until_ready()

    calls = {"copy": (copy, vector), "square": (square, matrix)}
    times = race({name: functools.partial(repeated, *call) for name, call in calls.items()}, 3)
    return 40 * vector.nbytes / times["copy"][1], 40 * len(matrix) ** 3 / times["square"][1]


# Each contender is given the rows and K. It places the rows, and returns a function that fits for
# n iterations and returns the means as a NumPy array.


def jaxem_gmm(x, k):
    rows, start = jax.device_put(x), {"mean": x[:k], "covariance": identities(x, k)}
    return lambda n: jaxem_fit(jaxem.GMM(k), rows, start, n).params["mean"]


def jaxem_kmeans(x, k):
    rows = jax.device_put(x)
    return lambda n: jaxem_fit(jaxem.KMeans(k), rows, x[:k], n).params["mean"]


def in_jax(step, start, x):
    rows = jax.device_put(x)
    loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, p: step(x, *p), start)[0])

    def fit(n):
        with jax.default_matmul_precision("highest"):
            return np.asarray(loop(rows, n))

    return fit


def jax_gmm(x, k):
    def step(x, mean, covariance, weights):
        factor = jnp.linalg.cholesky(covariance)
        z = (x - mean[:, None]) @ jnp.linalg.inv(factor).mT
        log_det = jnp.log(jnp.diagonal(factor, axis1=1, axis2=2)).sum(1)
        r = jax.nn.softmax((jnp.log(weights) - log_det)[:, None] - (z * z).sum(2) / 2, axis=0)
        count = r.sum(1)
        mean = r @ x / count[:, None]
        gaps = x - mean[:, None]
        return mean, (r[:, :, None] * gaps).mT @ gaps / count[:, None, None], count / len(x)

    return in_jax(step, (x[:k], identities(x, k), np.full(k, 1 / k, x.dtype)), x)


def jax_kmeans(x, k):
    def step(x, mean):
        labels = ((mean * mean).sum(1) - 2 * x @ mean.T).argmin(1)
        count = jnp.bincount(labels, length=k)[:, None]
        return (jnp.where(count > 0, jax.ops.segment_sum(x, labels, k) / count, mean),)

    return in_jax(step, (x[:k],), x)


def to_torch(x):
    import torch

    torch.set_float32_matmul_precision("highest")
    return torch.from_numpy(x).to("cuda" if torch.cuda.is_available() else "cpu")


def torch_gmm(x, k):
    import torch

    x, start = to_torch(x), to_torch(identities(x, k))

    def fit(n):
        mean, covariance, count = x[:k], start, torch.ones_like(x[:k, 0])
        for _ in range(n):
            factor = torch.linalg.cholesky(covariance)
            z = (x - mean[:, None]) @ torch.linalg.inv(factor).mT
            log_det = factor.diagonal(dim1=1, dim2=2).log().sum(1)
            r = ((count.log() - log_det)[:, None] - (z * z).sum(2) / 2).softmax(0)
            count = r.sum(1)
            mean = r @ x / count[:, None]
            gaps = x - mean[:, None]
            covariance = (r[:, :, None] * gaps).mT @ gaps / count[:, None, None]
        return mean.cpu().numpy()

    return fit


def torch_kmeans(x, k):
    import torch

    x = to_torch(x)

    def fit(n):
        mean = x[:k]
        for _ in range(n):
            labels = torch.addmm((mean * mean).sum(1), x, mean.T, alpha=-2).argmin(1)
            count = torch.bincount(labels, minlength=k)[:, None]
            total = torch.zeros_like(mean).index_add_(0, labels, x)
            mean = torch.where(count > 0, total / count, mean)
        return mean.cpu().numpy()

    return fit


def pomegranate_gmm(x, k):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    rows = to_torch(x)

    def fit(n):
        parts = [Normal(x[i].copy(), c) for i, c in enumerate(identities(x, k))]
        model = GeneralMixtureModel(parts).to(rows.device)
        for _ in range(n):  # Its `fit` is this loop, but stops when float32 noise hides the gain.
            model.summarize(rows)
            model.from_summaries()
        return torch.stack([part.means for part in model.distributions]).detach().cpu().numpy()

    return fit


def flash_kmeans(x, k):
    # Its kernels leave the precision of `tl.dot` to Triton, whose default for float32 is TF32.
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    from flash_kmeans import batch_kmeans_Euclid

    rows = to_torch(x)[None]

    def fit(n):
        _, mean, n_iter = batch_kmeans_Euclid(rows, k, n, 0.0, init_centroids=rows[:, :k].clone())
        assert n_iter == n
        return mean[0].cpu().numpy()

    return fit


def measure(contender, x, k, extra):
    """The milliseconds of an iteration and of a long fit, cold and warm; and that fit's means."""
    fit = contender(x, k)
    times = race({n: functools.partial(fit, n) for n in (SHORT + extra, SHORT)}, repeats=3)
    (cold, warm, means), short = times[SHORT + extra], times[SHORT][1]
    return {"iteration": ms((warm - short) / extra), "cold": ms(cold), "warm": ms(warm)}, means


def compare(title, contenders, shapes, operations, gpu):
    """`operations(d, k)` counts those of the products that one row needs in one iteration."""
    (bandwidth, rate), present = limits(gpu), installed(contenders)
    print(f"The device copies {bandwidth / 1e9:,.0f} GB/s and multiplies {rate / 1e9:,.0f} GFLOP/s")
    if gpu and "torch" in present and not to_torch(np.ones(1)).is_cuda:
        print("  PyTorch and the libraries on it: skipped, it sees no GPU")
        present = {name: c for name, c in present.items() if name.startswith("jax")}
    for n, d, k, extra in shapes if gpu else TINY_SHAPES:
        print(f"{title}, {n:,} x {d}, K = {k}, float32 (ms; {SHORT + extra} iterations)")
        x, rows, means = blobs(n, d, k), {}, {}
        for name, contender in present.items():
            try:
                rows[name], means[name] = measure(contender, x, k, extra)
            except RuntimeError as error:  # Whole-array code needs K×N×D numbers.
                if name == "jaxem" or "out of memory" not in str(error).lower():
                    raise
                print(f"  {name}: skipped, out of memory")
                continue
            finally:
                if gpu and not name.startswith("jax"):
                    import torch

                    torch.cuda.empty_cache()
            rows[name]["means differ by"] = np.abs(means[name] - means["jaxem"]).max()
        show(rows)
        reading, products = ms(x.nbytes / bandwidth), ms(n * operations(d, k) / rate)
        print(f"  limits: {reading} to read the rows once, {products} for the products")


def gpu_gmm(gpu):
    contenders = {"jaxem": jaxem_gmm, "jax": jax_gmm, "torch": torch_gmm}
    contenders["pomegranate"] = pomegranate_gmm
    compare("Full GMM", contenders, GPU_GMM_SHAPES, lambda d, k: 4 * k * d * d, gpu)


def gpu_kmeans(gpu):
    contenders = {"jaxem": jaxem_kmeans, "jax": jax_kmeans, "torch": torch_kmeans}
    contenders["flash_kmeans"] = flash_kmeans
    compare("k-means", contenders, GPU_KMEANS_SHAPES, lambda d, k: 2 * k * d, gpu)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gpu_gmm(gpu=False)
    gpu_kmeans(gpu=False)
