"""Small jobs, in which overheads are the whole cost."""

import functools
import pathlib
import subprocess
import sys
import timeit

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxem
from benchmarks.defaults import sklearn_fit
from benchmarks.timing import blobs, installed, ms, race, show

FAITHFUL = pathlib.Path(__file__).parents[1] / "examples" / "data" / "faithful.csv"
FIRST_FIT = """
import sys, numpy, jaxem
jaxem.fit(jaxem.GMM(2), numpy.loadtxt(sys.argv[1], delimiter=",", skiprows=1))
"""

# Pairs of tolerances, at each of which jaxem should reach scikit-learn's objective or better.
TOLERANCES = [(1e-9, 1e-6), (3e-3, 1e-3)]
N_FITS = 1000


def first_fit(gpu):
    print("A first default GMM fit on Old Faithful, as a whole process (ms)")
    calls = {
        name: functools.partial(subprocess.run, [sys.executable, "-c", code, FAITHFUL], check=True)
        for name, code in {"jaxem": FIRST_FIT, "import jax": "import jax"}.items()
    }
    show({name: {"process": ms(min(t[:2]))} for name, t in race(calls, 1).items()})


def many_fits(gpu, n=200, d=2, k=3):
    x = np.stack([blobs(n, d, k, separation=3, seed=seed) for seed in range(N_FITS)])
    start = {"weights": np.full(k, 1 / k), "covariance": np.tile(np.eye(d), (k, 1, 1))}

    def one(rows, tol):
        return jaxem.run(jaxem.GMM(k), start | {"mean": rows[:k]}, rows, tol=tol).objective

    together = jax.jit(jax.vmap(one, (0, None)))

    def ours(tol):
        return np.asarray(together(x, tol))

    def theirs(tol):
        from sklearn.mixture import GaussianMixture

        given = {"weights_init": start["weights"], "precisions_init": start["covariance"]}
        options = {"init_params": "random_from_data", "tol": tol, "max_iter": 1000, **given}
        with threadpool_limits(1):  # With which it is fastest.
            return [GaussianMixture(k, means_init=rows[:k], **options).fit(rows) for rows in x]

    for our_tol, their_tol in TOLERANCES:
        print(f"{N_FITS:,} GMMs of {n} x {d}, K = {k}, to scikit-learn's tol = {their_tol} (ms)")
        calls = {"jaxem": (ours, our_tol), "sklearn": (theirs, their_tol)}
        times = race(installed({name: functools.partial(*c) for name, c in calls.items()}), 1)
        cold, warm, found = times["jaxem"]
        objective = found.mean() / n
        rows = {"jaxem": {"warm": ms(warm), "objective": objective, "cold": ms(cold)}}
        if "sklearn" in times:
            _, warm, fits = times["sklearn"]
            objective = np.mean([fit.score(part) for fit, part in zip(fits, x, strict=True)])
            rows["sklearn"] = {"warm": ms(warm), "objective": objective}
        show(rows)


def one_row(gpu, k=5, n_calls=300):
    x = blobs(1000, 8, k, separation=2, dtype=np.float64)
    for kind in ("GMM", "KMeans"):
        print(f"{kind}.predict on one row of 8, K = {k} (microseconds)")
        calls = {
            "jaxem": functools.partial(jaxem.fit, getattr(jaxem, kind)(k), x, n_init=1),
            "sklearn": functools.partial(sklearn_fit, kind, k, x),
        }
        loops = {
            name: functools.partial(
                timeit.timeit, functools.partial(fit().predict, x[:1]), number=n_calls
            )
            for name, fit in installed(calls).items()
        }
        show({name: {"warm": ms(1000 * t[1] / n_calls)} for name, t in race(loops, 5).items()})
