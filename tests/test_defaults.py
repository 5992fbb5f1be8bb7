"""Default settings find the right answer: restarts, degenerate fits and convergence."""

import numpy as np
import pytest
from helpers import groups, same_partition

import jaxem

SEEDS = range(10)


@pytest.mark.parametrize(
    ("key", "file", "d"), [("faithful_k3", "faithful", 2), ("iris_k3", "iris", 4)]
)
def test_the_best_known_optimum_is_found(key, file, d, references, load):
    best, x = (
        references["gmm_families"][key]["families"]["VVV"]["best_of_starts"],
        load(f"{file}.csv", d),
    )
    fits = [jaxem.fit(jaxem.GMM(3), x, seed=seed) for seed in SEEDS]
    assert sum(abs(fit.log_likelihood - best["loglik"]) < 0.5 for fit in fits) >= 9


@pytest.mark.parametrize("k", [4, 8])
def test_k_means_finds_the_best_known_inertia(k, references, load):
    x = load("wine_red.csv", 11)
    for key, data in (("raw", x), ("standardised", (x - x.mean(0)) / x.std(0))):
        best = references["wine_kmeans"][key][str(k)]["best_inertia"]
        for seed in range(3):
            assert jaxem.fit(jaxem.KMeans(k), data, seed=seed).inertia < 1.001 * best


@pytest.mark.parametrize(
    "transform",
    [np.diag([1e-6, 1e6]), 1e-5 * np.eye(2), np.array([[1, 1], [-50, 50]])],
    ids=["mixed units", "tiny units", "thin parallel groups"],
)
def test_clean_groups_are_found_in_any_coordinates(transform):
    x, z = groups()
    for seed in SEEDS:
        assert same_partition(
            jaxem.fit(jaxem.GMM(2), x @ transform, seed=seed).predict(x @ transform), z
        )


def test_k_means_finds_every_one_of_many_groups():
    z = np.arange(49 * 30) % 49
    x = 9.0 * np.column_stack(divmod(z, 7)) + np.random.default_rng(0).normal(size=(len(z), 2))
    for seed in range(4):
        assert same_partition(jaxem.fit(jaxem.KMeans(49), x, seed=seed).predict(x), z)


@pytest.mark.parametrize(
    ("model", "distance"), [(jaxem.GMM(3), 25), (jaxem.KMeans(3), 300)], ids=repr
)
def test_a_small_distant_group_survives_large_data(model, distance):
    x, z = groups(n=300_000)
    x[1000:1015, 1] += distance
    x[1000:1015, 0] -= 12 * z[1000:1015]
    for seed in range(4):
        labels = jaxem.fit(model, x.astype(np.float32), seed=seed).predict(x)
        np.testing.assert_array_equal(np.flatnonzero(labels == labels[1000]), np.arange(1000, 1015))


def test_a_collapse_never_beats_a_sound_fit():
    x, z = groups()
    x[0] = 99999
    for seed in range(4):
        fit = jaxem.fit(jaxem.GMM(2), x, seed=seed)
        assert not fit.degenerate and same_partition(fit.predict(x)[1:], z[1:])
    with pytest.warns(jaxem.DegenerateFitWarning, match="component 1 has collapsed onto 1 row"):
        collapsed = jaxem.fit(jaxem.GMM(2), x, init=(np.arange(272) == 0).astype(int))
    assert collapsed.log_likelihood > fit.log_likelihood and "Degenerate" in str(collapsed)


def test_a_collapse_onto_ties_is_reported_if_it_is_all_there_is():
    x, z = groups()
    x[:, 0] = z
    with pytest.warns(jaxem.DegenerateFitWarning, match="tied values of column 0"):
        assert jaxem.fit(jaxem.GMM(2), x, init=z).degenerate


def overlapping(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=5000) + 2 * (rng.random(5000) < 0.2)


def passes_to_reach(target, x, algorithm):
    options = {"init": np.array([[-0.5], [0.5]]), "algorithm": algorithm, "tol": 1e-12}
    n = int((jaxem.fit(jaxem.GMM(2), x, **options).history >= target).argmax())
    with pytest.warns(jaxem.ConvergenceWarning):
        return jaxem.fit(jaxem.GMM(2), x, max_iter=n, **options).n_passes


def test_squarem_needs_a_tenth_of_the_passes_on_overlapping_components():
    x = overlapping(1)
    fit = jaxem.fit(jaxem.GMM(2), x, init=np.array([[-0.5], [0.5]]), algorithm="squarem", tol=1e-12)
    assert (np.diff(fit.history) > -1e-9).all()
    passes = [passes_to_reach(fit.objective - 0.01, x, name) for name in ("em", "squarem", "auto")]
    assert passes[0] >= 10 * max(passes[1:]), passes


@pytest.mark.parametrize(("algorithm", "dtype"), [("em", "f8"), ("auto", "f8"), ("auto", "f4")])
def test_slow_progress_is_not_mistaken_for_the_optimum(algorithm, dtype):
    x, options = overlapping(1), {"init": np.array([[-0.5], [0.5]])}
    optimum = jaxem.fit(jaxem.GMM(2), x, tol=1e-14, **options).objective
    fit = jaxem.fit(jaxem.GMM(2), x.astype(dtype), algorithm=algorithm, tol=1e-6, **options)
    assert optimum - fit.objective < 2 * 1e-6 * len(x)


def test_annealing_escapes_a_poor_start():
    z = np.arange(272) % 3
    x = groups(gap=0.0)[0] + np.array([[0, 0], [8, 0], [40, 0]])[z]
    start = np.array([[4.0, 0.0], [40.0, -1.0], [40.0, 1.0]])
    assert not same_partition(jaxem.fit(jaxem.KMeans(3), x, init=start).predict(x), z)
    escaped = [
        jaxem.fit(jaxem.KMeans(3), x, init=start, anneal=np.geomspace(1000, 1, 12), seed=seed)
        for seed in range(4)
    ]
    assert any(same_partition(fit.predict(x), z) for fit in escaped)
