"""Whole fits with default settings, and what the search for a start adds to them."""

import functools

import jax
import numpy as np

import jaxem
from benchmarks.timing import blobs, installed, ms, race, seconds, show

# Rows, columns, components, and how far apart the groups lie.
GMM_SHAPES = [(300, 2, 3, 2), (100_000, 5, 6, 2), (1_000_000, 8, 10, 2)]
KMEANS_SHAPES = [
    (2_000, 10, 8, 2),
    (200_000, 24, 64, 2),
    (131_072, 128, 256, 0.5),
    (200_000, 16, 64, 0.5),
    (1_000_000, 3, 10, 2),
]

# Log-likelihoods per row that are this close count as the same: ten units of float32's rounding.
LEVEL = 1e-5


def fit(model, x):
    return jaxem.fit(model, x, progress=False)


def defaults(gpu):
    for kind, shapes in (("GMM", GMM_SHAPES), ("KMeans", KMEANS_SHAPES)):
        for n, d, k, apart in shapes:
            print(f"Default {kind}, {n:,} x {d}, K = {k}, separation {apart}, float32 (ms)")
            x, model = blobs(n, d, k, apart), getattr(jaxem, kind)(k)
            calls = {"jaxem": (fit, model, x), "sklearn": (sklearn_fit, kind, k, x)}
            times = race(installed({name: functools.partial(*c) for name, c in calls.items()}), 2)
            rows = {name: {"warm": ms(w), "cold": ms(c)} for name, (c, w, _) in times.items()}
            ours = times["jaxem"][2]
            rows["jaxem"]["objective"] = (ours.objective if kind == "GMM" else -ours.inertia) / n
            if n >= 100_000:
                rows["jaxem"]["final fit"] = ms(final_fit_seconds(ours, x))
            else:
                one = functools.partial(jaxem.fit, model, x, n_init=1)
                rows["jaxem"]["one start"] = ms(race({"one": one}, 2)["one"][1])
            if "sklearn" in times:
                rows["sklearn"]["objective"] = times["sklearn"][2].score(x) / (
                    1 if kind == "GMM" else n
                )
            show(rows)


def same_likelihood(gpu, shapes=GMM_SHAPES[1:]):
    """scikit-learn's default stops short, so give it the iterations to come level."""
    for n, d, k, apart in shapes:
        print(f"A first default GMM fit, {n:,} x {d}, K = {k}, and the same likelihood (ms)")
        x = blobs(n, d, k, apart)
        jax.clear_caches()
        elapsed, ours = seconds(fit, jaxem.GMM(k), x)
        rows = {"jaxem": {"cold": ms(elapsed), "objective": ours.objective / n}}
        for name, climb in installed({"sklearn": sklearn_climb}).items():
            elapsed, objective = climb(k, x, ours.objective / n - LEVEL)
            rows[name] = {"time": ms(elapsed), "objective": objective}
        show(rows)


def sklearn_climb(k, x, goal):
    """The time to the goal, or to where it gives up, and the objective there."""
    from sklearn.mixture import GaussianMixture

    def run(**options):
        return seconds(GaussianMixture(k, random_state=0, **options).fit, x)

    elapsed, trial = run(tol=LEVEL / 10)
    if len(level := np.flatnonzero(np.array(trial.lower_bounds_) >= goal)):
        elapsed, trial = run(tol=0, max_iter=max(int(level[0]), 1))
    return elapsed, trial.score(x)


def final_fit_seconds(ours, x):
    """The time of a fit with no search, and as many passes over all the rows as the winner made."""
    start = ours.params | {"mean": x[: ours.model.n_components]}
    options = {"init": start, "tol": 0, "max_iter": ours.n_passes - 1, "algorithm": "em"}
    call = functools.partial(jaxem.fit, ours.model, x, progress=False, **options)
    return race({"final": call}, 1)["final"][1]


def sklearn_fit(kind, k, x):
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture

    return (GaussianMixture if kind == "GMM" else KMeans)(k, random_state=0).fit(x)
