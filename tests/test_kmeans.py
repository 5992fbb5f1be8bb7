"""k-means against scikit-learn's Lloyd, and as a limit of the Gaussian mixture."""

import numpy as np
import pytest
from helpers import groups, log_likelihood, same_partition, steps
from scipy.spatial.distance import cdist
from sklearn import cluster

import jaxem
from jaxem.models.agglomeration import agglomerate


def test_it_follows_lloyd_on_the_wine_data(load):
    x = load("wine_red.csv", 11)
    start = x[[3, 100, 500, 900, 1300]]
    for n in (1, 2, 5, 300):
        lloyd = cluster.KMeans(5, init=start, max_iter=n, tol=0).fit(x)
        model = jaxem.KMeans(5)
        fit = steps(model, x, start, n) if n < 300 else jaxem.fit(model, x, init=start)
        np.testing.assert_allclose(fit.params["mean"], lloyd.cluster_centers_, rtol=1e-10)
        np.testing.assert_array_equal(fit.predict(x), lloyd.labels_)
        assert fit.inertia == pytest.approx(lloyd.inertia_) == -2 * fit.objective
    # scikit-learn also counts the iteration that finds no label changed.
    assert fit.converged and fit.n_iter == lloyd.n_iter_ - 1
    np.testing.assert_allclose(fit.transform(x), lloyd.transform(x), rtol=1e-7)


@pytest.mark.parametrize(("d", "k"), [(2, 4), (2, 40), (12, 8), (24, 8), (12, 30), (40, 8)])
def test_every_kernel_is_exact_for_near_and_far_clusters_in_float32(d, k):
    rng = np.random.default_rng(0)
    for reach in (1, 50, 1e4):
        centres = 3 * rng.normal(size=(k, d)) + reach * rng.choice([-1, 1], size=(k, 1))
        x = (centres[np.arange(1200) % k] + rng.normal(size=(1200, d))).astype(np.float32)
        fit = jaxem.fit(jaxem.KMeans(k), x, init=centres)
        distances = cdist(x.astype(float), fit.params["mean"], "sqeuclidean")
        labels = fit.predict(x)
        assert (labels == distances.argmin(axis=1)).mean() > 0.998
        assert fit.inertia == pytest.approx(distances.min(axis=1).sum(), rel=1e-4)
        means = [x[labels == j].mean(axis=0, dtype=float) for j in range(k)]
        np.testing.assert_allclose(fit.params["mean"], means, atol=2e-3)


@pytest.mark.parametrize("n", [272, 400_000])
def test_empty_clusters_are_relocated(n):
    x, z = groups(n=n)
    x[::4, 1] += 15
    fit = jaxem.fit(jaxem.KMeans(3), x, init=[[6, 0], [500, 500], [-900, 0]])
    assert same_partition(fit.predict(x), z + 2 * (np.arange(n) % 4 == 0))


@pytest.mark.parametrize("seeding", ["k-means++", "random", "hierarchical"])
def test_each_seeding_finds_two_groups(seeding):
    x, z = groups()
    assert same_partition(jaxem.fit(jaxem.KMeans(2, seeding=seeding), x, n_init=3).predict(x), z)


def test_as_many_clusters_as_distinct_rows():
    fit = jaxem.fit(jaxem.KMeans(3), np.tile([[0.0, 1], [2, 2], [7, 1]], (91, 1)))
    assert fit.inertia == 0 and np.isfinite(fit.log_likelihood)


def test_a_cooling_mixture_becomes_k_means():
    x, start = groups(gap=2.0)[0], np.array([[0.0, 0.0], [2.0, 0.0]])
    hard = jaxem.fit(jaxem.KMeans(2), x, init=start)
    soft = [jaxem.fit(jaxem.KMeans(2, temperature=t), x, init=start) for t in (1.0, 0.1, 1e-5)]
    errors = [np.abs(fit.params["mean"] - hard.params["mean"]).max() for fit in soft]
    assert errors[0] > errors[1] > 1e-6 > errors[2]
    mixture = jaxem.GMM(2, "spherical", fixed={"weights": 0.5, "variance": 1.0})
    same = jaxem.fit(mixture, x, init={"mean": start})
    np.testing.assert_allclose(soft[0].params["mean"], same.params["mean"], atol=1e-4)
    assert soft[0].log_likelihood == pytest.approx(same.log_likelihood)
    frozen = jaxem.fit(mixture.replace(temperature=0), x, init={"mean": start})
    np.testing.assert_allclose(frozen.params["mean"], hard.params["mean"], atol=1e-12)
    np.testing.assert_allclose(
        jaxem.run(jaxem.KMeans(2), start, x).params["mean"], hard.params["mean"]
    )


def test_it_scores_as_a_mixture_with_the_pooled_variance():
    x = groups(gap=3.0)[0] * 1e-4
    fit = jaxem.fit(jaxem.KMeans(2), x)
    params = fit.params | {"variance": np.full((2, 2), fit.inertia / x.size)}
    assert fit.log_likelihood == pytest.approx(log_likelihood(params, x))
    assert fit.log_prob(x).sum() == pytest.approx(fit.log_likelihood)
    assert fit.sample(5000, seed=0).var(axis=0).sum() == pytest.approx(x.var(axis=0).sum(), 0.05)
    assert set(fit.posterior(x).ravel()) == {0, 1}


def test_a_default_fit_finds_each_of_many_clusters():
    rng = np.random.default_rng(0)
    centres, labels = 3 * rng.normal(size=(60, 12)), rng.integers(60, size=12_000)
    x = (centres[labels] + rng.normal(size=(12_000, 12))).astype(np.float32)
    planted = sum(((x[labels == k] - x[labels == k].mean(axis=0)) ** 2).sum() for k in range(60))
    assert jaxem.fit(jaxem.KMeans(60), x).inertia <= planted * (1 + 1e-5)


def test_merging_seeds_is_wards_method():
    from scipy.cluster.hierarchy import fcluster, linkage

    x = np.random.default_rng(0).normal(size=(200, 5))
    ours = agglomerate(x, np.ones(200), np.arange(200), 17, gaussian=False)
    theirs = fcluster(linkage(x, "ward"), 17, "maxclust")
    np.testing.assert_array_equal(ours[:, None] == ours, theirs[:, None] == theirs)
