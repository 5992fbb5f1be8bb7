"""PCA, factor analysis and Ward's tree: the whole call, against scikit-learn and SciPy."""

import numpy as np

import jaxem
from benchmarks.timing import blobs, installed, ms, race, show

N_FACTORS = 10


def low_rank(n, d, dtype):
    """Twenty factors of falling strength, and noise that differs between columns."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(20, d)) * 0.8 ** np.arange(20)[:, None]
    x = rng.standard_normal((n, d), dtype) * rng.uniform(0.5, 1.5, d).astype(dtype)
    return x + rng.standard_normal((n, 20), dtype) @ loadings.astype(dtype)


def compare(title, contenders, figure, repeats):
    """Race the contenders, each of which returns the figure that shows its quality."""
    print(f"{title} (ms)")
    times = race(installed(contenders), repeats)
    show({k: {"warm": ms(w), "cold": ms(c), figure: v} for k, (c, w, v) in times.items()})


def pca(gpu, shapes=((2**18, 64), (2**15, 512), (512, 2**15)), dtypes=("float64", "float32")):
    def ours(x):
        return jaxem.fit(jaxem.PCA(N_FACTORS), x).params["explained_variance"].sum()

    def with_sklearn(x):
        from sklearn.decomposition import PCA

        return PCA(N_FACTORS, random_state=0).fit(x).explained_variance_.sum()

    for (n, d), dtype in ((shape, dtype) for shape in shapes for dtype in dtypes):
        x = low_rank(n, d, dtype)
        contenders = {"jaxem": lambda x=x: ours(x), "sklearn": lambda x=x: with_sklearn(x)}
        compare(f"PCA({N_FACTORS}), {n:,} x {d:,}, {dtype}", contenders, "variance", repeats=3)


def factors(gpu, shapes=((2**15, 64), (512, 2**13))):
    def ours(x):
        return jaxem.fit(jaxem.FactorAnalysis(N_FACTORS), x, progress=False).log_likelihood / len(x)

    def with_sklearn(x):
        from sklearn.decomposition import FactorAnalysis

        return FactorAnalysis(N_FACTORS).fit(x).loglike_[-1] / len(x)

    for n, d in shapes:
        x = low_rank(n, d, "float64")
        contenders = {"jaxem": lambda x=x: ours(x), "sklearn": lambda x=x: with_sklearn(x)}
        compare(f"FactorAnalysis({N_FACTORS}), {n:,} x {d:,}", contenders, "objective", repeats=2)


def ward(gpu):
    x = blobs(10_000, 8, 8, dtype=np.float64)

    def with_scipy():
        from scipy.cluster.hierarchy import linkage

        return linkage(x, "ward")[:, 2].sum()

    contenders = {
        "jaxem": lambda: jaxem.hierarchy.agglomerate(x, "ward").heights.sum(),
        "scipy": with_scipy,
    }
    compare("Ward's tree, 10,000 x 8", contenders, "heights", repeats=2)
