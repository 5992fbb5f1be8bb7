"""Every model by every route, at shapes drawn afresh on each run. JAXEM_SEED repeats a run."""

import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxem
from benchmarks.timing import blobs, installed, ms, race
from jaxem import families

FEWEST_ROWS, MOST_ROWS = 200, 10**7
ROUTES = ("fit", "run", "select", "sklearn")

# Each of a fit's methods, by scikit-learn's name for it.
METHODS = {
    "predict": "predict",
    "predict_proba": "posterior",
    "score_samples": "log_prob",
    "transform": "transform",
    "sample": "sample",
}
MIXTURE = ("predict", "predict_proba", "score_samples", "sample")
LINEAR = ("transform", "score_samples", "sample")
DENSITY = ("score_samples", "sample")


class Entry(NamedTuple):
    """A model of size K, and what it can be asked."""

    model: Callable
    peer: tuple | None = None  # scikit-learn's module, class and arguments for size K
    work: float = 2e7  # The most N x D x K, which keeps a case to seconds
    methods: tuple = MIXTURE
    missing: bool = True
    rows: Callable = np.asarray  # From Gaussian groups to the model's support
    columns: tuple = (2, 24)
    routes: tuple = ROUTES


def sized(module, name, **options):
    return (
        module,
        name,
        lambda k: {"n_clusters" if "KMeans" in name else "n_components": k} | options,
    )


def gaussian(covariance, work):
    peer = sized("mixture", "GaussianMixture", covariance_type=covariance)
    return Entry(lambda k: jaxem.GMM(k, covariance), peer, work)


def mixture(family, rows, missing=True):
    return Entry(lambda k: jaxem.Mixture(family, k), work=1e6, rows=rows, missing=missing)


def counts(x):
    return np.floor(np.exp(x / 2))


def unit_length(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


MODELS = {
    "KMeans": Entry(
        jaxem.KMeans, sized("cluster", "KMeans"), 6e7, ("predict", "transform", "sample"), False
    ),
    "full GMM": gaussian("full", 1e7),
    "diagonal GMM": gaussian("diag", 2e7),
    "tied GMM": gaussian("tied", 1e7),
    "BayesianGMM": Entry(
        jaxem.BayesianGMM, sized("mixture", "BayesianGaussianMixture"), 2e6, missing=False
    ),
    "PCA": Entry(jaxem.PCA, sized("decomposition", "PCA"), 3e8, LINEAR, columns=(24, 200)),
    "PPCA": Entry(jaxem.PPCA, None, 1e8, LINEAR, columns=(24, 200)),
    "FactorAnalysis": Entry(
        jaxem.FactorAnalysis,
        sized("decomposition", "FactorAnalysis"),
        5e6,
        LINEAR,
        columns=(24, 200),
    ),
    "KDE": Entry(
        lambda k: jaxem.KDE(1 / k),
        ("neighbors", "KernelDensity", lambda k: {"bandwidth": 1 / k}),
        *(4e4, DENSITY, False),
        columns=(2, 4),
        routes=("fit", "sklearn"),
    ),
    "Histogram": Entry(
        lambda k: jaxem.Histogram(4 * k),
        None,
        1e8,
        DENSITY,
        False,
        columns=(1, 3),
        routes=("fit", "select"),
    ),
    "HMM": Entry(lambda k: jaxem.HMM(families.Gaussian(), k), work=1e6, columns=(1, 6)),
    "factor analysers": Entry(
        lambda k: jaxem.MixtureOfFactorAnalysers(k, 2), work=1e6, columns=(6, 24)
    ),
    "experts": Entry(
        lambda k: jaxem.MixtureOfExperts(families.LinearRegression(), k),
        *(None, 2e5, MIXTURE[:3], False),
        columns=(2, 5),
    ),
}
FAMILIES = {
    "Poisson": mixture(families.Poisson(), counts),
    "NegativeBinomial": mixture(families.NegativeBinomial(), counts),
    "Multinomial": mixture(families.Multinomial(), lambda x: 1 + counts(x), missing=False),
    "Bernoulli": mixture(families.Bernoulli(), lambda x: (x > 0).astype(x.dtype)),
    "Categorical": mixture(families.Categorical(4), lambda x: np.minimum(counts(x), 3)),
    "Gamma": mixture(families.Gamma(), np.exp),
    "LogNormal": mixture(families.LogNormal(), np.exp),
    "Beta": mixture(families.Beta(), lambda x: 1 / (1 + np.exp(-x / 2))),
    "StudentT": mixture(families.StudentT(), np.asarray),
    "VonMisesFisher": mixture(families.VonMisesFisher(), unit_length, missing=False),
}


class Case(NamedTuple):
    name: str
    route: str
    n: int
    d: int
    k: int
    dtype: str
    variant: str  # "plain", "weights" or "missing"


def draw(name, rng, n=None):
    """Sizes are uniform in their logarithms. D and K shrink to make room for many rows."""

    def between(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(max(high, low) + 1))))

    entry = (MODELS | FAMILIES)[name]
    variants = ["plain", "plain", "weights"] + ["missing"] * entry.missing
    route, variant = rng.choice(entry.routes), rng.choice(variants)
    route, variant = (route, variant) if n is None else ("fit", "plain")
    variant = "plain" if name == "HMM" and variant == "weights" else variant
    work = entry.work / (3 if route == "select" else 1) / (10 if variant == "missing" else 1)
    n = n or between(FEWEST_ROWS, min(MOST_ROWS, work / entry.columns[0] / 2))
    d = between(entry.columns[0], min(entry.columns[1], work / n / 2))
    k = between(2, min(12, n / 50, work / n / d))
    return Case(name, str(route), n, d, k, str(rng.choice(["float32", "float64"])), str(variant))


def estimator(entry, k, package):
    """The entry's estimator in `sklearn` or in `jaxem.sklearn`."""
    if entry.peer is None:
        return jaxem.sklearn.EMEstimator(entry.model(k))
    module, name, arguments = entry.peer
    home = jaxem.sklearn if package == "jaxem" else __import__(f"sklearn.{module}", fromlist=[name])
    made = getattr(home, name)(**arguments(k))
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def our_fit(entry, case, x, weights):
    """A call that fits by the case's route, and returns something that has the methods."""
    options = {"weights": weights, "progress": False}
    model = entry.model(case.k)
    if case.route == "sklearn":
        return lambda: estimator(entry, case.k, "jaxem").fit(x, sample_weight=weights)
    if case.route == "select":
        models = [entry.model(k) for k in range(case.k - 1, case.k + 2)]
        return lambda: jaxem.select(models, x, **options).best
    if case.route == "fit":
        return lambda: jaxem.fit(model, x, **options)
    begun = jaxem.fit(model, x, n_init=1, max_iter=1, **options)

    def run():
        with jax.enable_x64():
            result = jaxem.run(begun.model, begun.params, x, weights=weights, max_iter=20)
        params = jax.device_get(result.params)
        return jaxem.Density(begun.model, params, None, begun.dtype, begun.origin)

    return run


def peer_fit(entry, case, x, weights):
    """The same with scikit-learn, or None where it cannot do the job."""
    from sklearn.utils.validation import has_fit_parameter

    if entry.peer is None or case.variant == "missing":
        return None
    model = estimator(entry, case.k, "sklearn")
    if weights is not None and not has_fit_parameter(model, "sample_weight"):
        return None
    options = {} if weights is None else {"sample_weight": weights}
    if case.route == "select" and hasattr(model, "bic"):
        models = [estimator(entry, k, "sklearn") for k in range(case.k - 1, case.k + 2)]
        return lambda: min((m.fit(x) for m in models), key=lambda m: m.bic(x))
    return lambda: model.fit(x, **options)


def method(fitted, name):
    return getattr(fitted, METHODS[name] if isinstance(fitted, jaxem.Density) else name, None)


def objective(entry, fitted, x):
    """The log-likelihood, or minus the inertia, per row."""
    if "score_samples" in entry.methods:
        return float(method(fitted, "score_samples")(x).mean(dtype=float))
    return -float((fitted.transform(x).min(axis=1) ** 2).mean(dtype=float))


def report(job, times, note=""):
    """Print one line, and return how many times the peer's speed jaxem has."""
    cold, warm, _ = times["jaxem"]
    line, ratio = f"  {job:<15}cold {ms(cold):<9g}warm {ms(warm):<9g}", None
    if "sklearn" in times:
        ratio = times["sklearn"][1] / warm
        line += f"sklearn {ms(times['sklearn'][1]):<9g}{ratio:.2f}x"
    print(line + note, flush=True)
    return ratio


def measure(case, rng):
    """Time the fit and then each method. Returns the ratio to the peer for each."""
    entry = (MODELS | FAMILIES)[case.name]
    print("{} by {}, {:,} x {}, K = {}, {}, {} (ms)".format(*case), flush=True)
    x = entry.rows(blobs(case.n, case.d, case.k, 2, rng.integers(2**32), case.dtype))
    weights = rng.integers(1, 5, case.n).astype(float) if case.variant == "weights" else None
    if case.variant == "missing":
        x[rng.random(x.shape) < 0.05] = np.nan
    ours, peer = (make(entry, case, x, weights) for make in (our_fit, peer_fit))
    times = race({"jaxem": ours} | ({"sklearn": peer} if peer else {}), 1)
    fitted = {name: result for name, (_, _, result) in times.items()}
    scores = " against ".join(f"{objective(entry, f, x):.5g}" for f in fitted.values())
    if case.route == "run" or (
        case.route == "select" and not hasattr(fitted.get("sklearn"), "bic")
    ):
        times.pop("sklearn", None)  # It has no such job, but its methods still compare.
    ratios = {case.route: report(case.route, times, f"  objective {scores}")}
    for name in entry.methods:
        argument = case.n if name == "sample" else x
        found = {who: method(result, name) for who, result in fitted.items()}
        if found["jaxem"]:
            calls = {who: functools.partial(f, argument) for who, f in found.items() if f}
            ratios[name] = report(name, race(calls, 1))
    return {(job, case): ratio for job, ratio in ratios.items() if ratio is not None}


def paths(gpu, seconds=150):
    if not installed({"sklearn": None}):
        return
    seed = int(os.environ.get("JAXEM_SEED") or np.random.default_rng().integers(10**6))
    print(f"Paths, with JAXEM_SEED={seed}; the aim is 2x the peer")
    rng, end = np.random.default_rng(seed), time.perf_counter() + seconds
    names = rng.permutation([*MODELS, *rng.choice(list(FAMILIES), 2, replace=False)])
    cases = [draw(str(rng.choice(["KMeans", "Histogram"])), rng, MOST_ROWS)]
    cases += [draw(str(name), rng) for name in names]
    ratios = {}
    for case in cases:
        if time.perf_counter() < end:
            ratios |= measure(case, rng)
        else:
            print(f"{case.name}: skipped, out of time")
    print(f"  => {sum(r >= 2 for r in ratios.values())} of {len(ratios)} reach 2x. The worst:")
    for job, case in sorted(ratios, key=ratios.get)[:5]:
        print(f"     {ratios[job, case]:.2f}x  {job}: {case.name}, {case.n:,} x {case.d}")
