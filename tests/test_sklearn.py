"""The estimators against scikit-learn's own."""

import pickle

import numpy as np
import pytest
from helpers import groups, same_partition
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, decomposition, exceptions, mixture, neighbors
from sklearn.base import clone

import jaxem
from jaxem import sklearn as ours

slow = pytest.mark.slow

X, Z = groups(gap=4.0)
X = X @ [[1, 0.5], [0, 1]]
MEANS = np.array([[0.5, 0.0], [3.0, 2.0]])
COUNTS = np.random.default_rng(0).permutation(np.r_[[0, 2] * 8, [1] * 256])
_RNG = np.random.default_rng(1)
WIDE = _RNG.normal(size=(272, 2)) @ _RNG.normal(size=(2, 6)) + 0.5 * _RNG.normal(size=(272, 6)) + 9
ONE = {"n_init": 1, "random_state": 0}


def assert_same(a, b, names, rows=None, methods="", **tolerances):
    """The same values in the same shapes, for some attributes and some methods."""
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in names.split()}
    pairs |= {name: (getattr(a, name)(rows), getattr(b, name)(rows)) for name in methods.split()}
    for name, (first, second) in pairs.items():
        assert np.shape(first) == np.shape(second), name
        assert_allclose(first, second, err_msg=name, **({"rtol": 1e-8} | tolerances))


# Mixtures


@pytest.mark.parametrize(
    "kind, precisions",
    [
        ("full", [np.eye(2), [[2, 1], [1, 2]]]),
        pytest.param("spherical", [1.0, 2.0], marks=slow),
        pytest.param("tied", [[2, 1], [1, 2]], marks=slow),
        pytest.param("diag", [[1, 2], [3, 1]], marks=slow),
    ],
)
def test_a_gaussian_mixture_takes_scikit_learns_steps(kind, precisions):
    start = {"weights_init": [0.3, 0.7], "means_init": MEANS, "precisions_init": precisions}
    options = start | {"covariance_type": kind, "max_iter": 5, "tol": 0, "reg_covar": 0}
    fits = []
    for estimator in (ours.GaussianMixture(2, algorithm="em"), mixture.GaussianMixture(2)):
        with pytest.warns(exceptions.ConvergenceWarning):
            fits.append(estimator.set_params(**options).fit(X))
    names = "weights_ means_ covariances_ precisions_ precisions_cholesky_ n_iter_ converged_"
    assert_same(*fits, names, X, "predict predict_proba score_samples score aic bic")
    assert fits[0].lower_bound_ == fits[0].lower_bounds_[4] == pytest.approx(fits[1].score(X))


@pytest.mark.parametrize(
    "kind, prior",
    [("full", "dirichlet_process"), pytest.param("full", "dirichlet_distribution", marks=slow)]
    + [pytest.param(k, "dirichlet_process", marks=slow) for k in ("tied", "diag", "spherical")],
)
def test_the_variational_mixture_has_scikit_learns_posterior(kind, prior):
    # With certain labels, the families in which scikit-learn's E-step is inexact agree too.
    rows = X if kind == "full" else groups(gap=100.0)[0] * [1, 3]
    rows = np.vstack([rows[Z == 0], rows[Z == 0][:36] * 0.9, rows[Z == 1][:100]])
    options = {"covariance_type": kind, "weight_concentration_prior_type": prior, "tol": 1e-13}
    options |= {"n_components": 2, "max_iter": 1000, "reg_covar": 0, "random_state": 0}
    a = ours.BayesianGaussianMixture(n_init=1, **options).fit(rows)
    fits = (mixture.BayesianGaussianMixture(**options | {"random_state": i}) for i in range(20))
    b = next(b for b in fits if b.fit(rows).weights_.argmax() == a.weights_.argmax())
    names = (
        "weights_ means_ covariances_ precisions_ weight_concentration_ mean_precision_ "
        "degrees_of_freedom_ weight_concentration_prior_ mean_precision_prior_ mean_prior_ "
        "degrees_of_freedom_prior_ covariance_prior_"
    )
    assert_same(a, b, names, rows, "predict_proba", rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def gmm():
    return ours.GaussianMixture(2, **ONE).fit(X)


def test_an_integer_state_gives_the_fit_of_that_seed(gmm):
    assert_array_equal(gmm.fit_.history, jaxem.fit(jaxem.GMM(2), X, n_init=1, seed=0).history)


@pytest.mark.parametrize(
    "options",
    [{"init_params": p} for p in ("kmeans", "k-means++", "random", "random_from_data")]
    + [{"means_init": MEANS}, {"weights_init": [0.1, 0.9]}, {"precisions_init": [np.eye(2)] * 2}],
)
def test_every_start_is_used_and_reaches_the_optimum(gmm, options):
    state = np.random.RandomState(0)
    estimator = ours.GaussianMixture(2, n_init=2, random_state=state, **options)
    assert estimator.fit(X).lower_bound_ == pytest.approx(gmm.lower_bound_, abs=1e-7)
    estimator.set_params(max_iter=0).fit(X)
    assert estimator.lower_bound_ < gmm.lower_bound_ - 1e-4 and estimator.n_iter_ == 0
    if (name := next(iter(options))) != "init_params":
        assert_allclose(getattr(estimator, name.removesuffix("init")), options[name])


@pytest.mark.filterwarnings("ignore::jaxem.ConvergenceWarning")
def test_a_warm_start_goes_on_and_knows_when_it_is_done(gmm):
    estimator = ours.GaussianMixture(2, warm_start=True, max_iter=1, means_init=MEANS)
    bounds = [estimator.fit(X).lower_bound_]
    while not estimator.converged_ and len(bounds) < 200:
        bounds.append(estimator.fit(X).lower_bound_)
    assert 3 < len(bounds) < 200 and (np.diff(bounds) > 0).all()
    assert bounds[-1] == pytest.approx(gmm.lower_bound_, abs=1e-7)
    with pytest.raises(ValueError, match="warm_start continues"):
        estimator.set_params(n_components=3).fit(X)


def test_reg_covar_is_a_floor(gmm):
    assert_same(clone(gmm).set_params(reg_covar=0.1).fit(X), gmm, "covariances_", rtol=1e-4)
    floored = clone(gmm).set_params(reg_covar=1.0).fit(X)
    assert_allclose(np.linalg.eigvalsh(floored.covariances_)[:, 0], 1.0)


def test_float32_is_widened_where_it_cannot_hold_the_precisions(gmm):
    tiny = clone(gmm).fit((X * 1e-25).astype(np.float32))
    assert_allclose(np.sort(tiny.precisions_, 0), np.sort(gmm.precisions_, 0) * 1e50, rtol=1e-3)


def test_samples_come_with_their_components(gmm):
    rows, labels = gmm.sample(20_000)
    assert_allclose(np.bincount(labels) / 20_000, gmm.weights_, atol=0.015)
    for k in range(2):
        assert_allclose(rows[labels == k].mean(axis=0), gmm.means_[k], atol=0.05)
        assert_allclose(np.cov(rows[labels == k].T), gmm.covariances_[k], atol=0.07)


def test_predictions_follow_attributes_that_were_set_by_hand(gmm):
    swapped, built = pickle.loads(pickle.dumps(gmm)), ours.GaussianMixture(2)
    for name in ("weights_", "means_", "covariances_"):
        for estimator in (swapped, built):
            setattr(estimator, name, getattr(gmm, name)[::-1])
    assert_array_equal(swapped.predict(X), 1 - gmm.predict(X))
    assert_same(swapped, built, "", X, "predict_proba bic")
    centres = ours.KMeans(2, init=MEANS).fit(X)
    centres.cluster_centers_[:] = centres.cluster_centers_[::-1].copy()
    assert_array_equal(centres.predict(X), 1 - centres.labels_)


@slow
def test_masked_cells_are_missing():
    mask = np.zeros(X.shape, bool)
    mask[::7, 1] = True
    holed = np.where(mask, np.nan, X)
    estimator = ours.GaussianMixture(2, init_params="kmeans", random_state=0)
    estimator.fit(np.ma.array(np.where(mask, 1e6, X), mask=mask))
    assert estimator.score(holed) * 272 == pytest.approx(
        jaxem.fit(jaxem.GMM(2), holed, init=Z).log_likelihood
    )


@pytest.mark.filterwarnings("ignore::jaxem.DegenerateFitWarning")
@pytest.mark.parametrize("estimator", [ours.GaussianMixture(3, **ONE), ours.KMeans(3, **ONE)])
def test_groups_beyond_the_distinct_rows_stay_empty(estimator):
    with pytest.warns(exceptions.ConvergenceWarning, match="only 2 distinct rows"):
        labels = estimator.fit_predict(MEANS[Z])
    assert same_partition(labels, Z) and labels.max() == 1
    assert getattr(estimator, "means_", getattr(estimator, "cluster_centers_", 0)).shape == (3, 2)


# k-means


def test_kmeans_matches_scikit_learn_from_one_start():
    a = ours.KMeans(2, init=MEANS[::-1]).fit(X, sample_weight=COUNTS)
    b = cluster.KMeans(2, init=MEANS[::-1], tol=0).fit(X, sample_weight=COUNTS)
    assert_same(a, b, "cluster_centers_ labels_ inertia_ n_iter_", X, "predict transform score")
    assert a.score(X, sample_weight=COUNTS) == pytest.approx(-b.inertia_)


def test_the_kmeans_tolerance_is_relative_to_the_variance():
    start = np.array([[9.0, 5.0], [6.0, 4.0]])
    counts = [
        ours.KMeans(2, init=start * scale, tol=tol).fit(X * scale).n_iter_
        for tol, scale in [(0, 1), (0.5, 1), (0.5, 1e-6), (0.5, 1e6)]
    ]
    assert counts[0] > counts[1] == counts[2] == counts[3]


def test_a_callable_start_is_drawn_for_each_restart():
    drawn = []

    def draw(rows, k, random_state):
        drawn.append(rows[random_state.choice(len(rows), k, replace=False)])
        return drawn[-1]

    inertia = ours.KMeans(2, init=draw, n_init=3, max_iter=1, random_state=0).fit(X).inertia_
    each = [cluster.KMeans(2, init=centres, max_iter=1).fit(X).inertia_ for centres in drawn]
    assert len(set(each)) == 3 and inertia == pytest.approx(min(each))


def test_partial_fit_keeps_running_means_through_a_pickle():
    estimator = ours.MiniBatchKMeans(2, init=MEANS).partial_fit(X)
    sizes = np.bincount(estimator.labels_)
    sums = estimator.cluster_centers_ * sizes[:, None]
    for seed in (1, 2):
        batch = groups(gap=4.0, seed=seed)[0]
        members = np.eye(2)[estimator.predict(batch)] * COUNTS[:, None]
        sums, sizes = sums + members.T @ batch, sizes + members.sum(axis=0)
        estimator = pickle.loads(pickle.dumps(estimator)).partial_fit(batch, sample_weight=COUNTS)
        assert_allclose(estimator.cluster_centers_, sums / sizes[:, None])
    assert estimator.n_steps_ == 3
    assert estimator.inertia_ == pytest.approx(-estimator.score(batch, sample_weight=COUNTS))


@slow
def test_partial_fit_recovers_from_a_first_batch_of_one_value():
    with pytest.warns(exceptions.ConvergenceWarning, match="only 1 distinct"):
        estimator = ours.MiniBatchKMeans(2, **ONE).partial_fit(np.zeros((5, 2)))
    whole = ours.KMeans(2, **ONE).fit(np.vstack([np.zeros((5, 2)), X]))
    assert_same(estimator.partial_fit(X), whole, "cluster_centers_", atol=0.05)
    assert_array_equal(estimator.labels_, estimator.predict(X))


@slow
@pytest.mark.parametrize("init_size", [None, 200])
def test_mini_batches_come_close_to_the_optimum(init_size):
    options = {"batch_size": 68, "max_iter": 3, "max_no_improvement": None, "init_size": init_size}
    estimator = ours.MiniBatchKMeans(2, **options, **ONE).fit(X)
    assert (estimator.n_iter_, estimator.n_steps_) == (3, 12)
    assert estimator.inertia_ == pytest.approx(ours.KMeans(2, **ONE).fit(X).inertia_, rel=5e-3)


# Densities and projections


@pytest.mark.parametrize(
    "kernel, bandwidth",
    [("gaussian", "scott"), ("linear", 1.5)]
    + [pytest.param(k, "silverman", marks=slow) for k in ("tophat", "epanechnikov", "exponential")],
)
def test_the_kernel_density_is_scikit_learns(kernel, bandwidth):
    options = {"kernel": kernel, "bandwidth": bandwidth}
    a = ours.KernelDensity(**options).fit(X, sample_weight=COUNTS + 1)
    b = neighbors.KernelDensity(**options).fit(X, sample_weight=COUNTS + 1)
    assert_same(a, b, "bandwidth_", X + 0.01, "score_samples score")


@slow
def test_the_learned_bandwidth_is_a_radius_that_scales_with_the_data():
    a, b = (ours.KernelDensity(kernel="linear").fit(X * scale) for scale in (1, 1000))
    assert b.bandwidth_ == pytest.approx(1000 * a.bandwidth_)
    fixed = neighbors.KernelDensity(kernel="linear", bandwidth=a.bandwidth_).fit(X)
    assert_same(a, fixed, "", X + 0.01, "score_samples")


@pytest.mark.parametrize(
    "n_components, n_rows",
    [
        (2, 272),
        (0.8, 272),
        ("mle", 272),
        *(pytest.param(*a, marks=slow) for a in [(None, 272), (2, 5)]),
    ],
)
def test_pca_is_scikit_learns(n_components, n_rows):
    rows = WIDE[:n_rows]
    a, b = (m.PCA(n_components, svd_solver="full").fit(rows) for m in (ours, decomposition))
    names = (
        "components_ mean_ explained_variance_ explained_variance_ratio_ singular_values_ "
        "noise_variance_ n_components_ n_samples_"
    )
    assert_same(a, b, names, rows, "transform score_samples score")
    assert_same(a, b, "", b.transform(rows), "inverse_transform")
    assert_allclose(a.get_covariance(), b.get_covariance())
    assert_allclose(a.get_precision(), b.get_precision())


def test_mle_counts_as_scikit_learn_does_where_the_choice_is_close():
    rng, counts = np.random.default_rng(0), set()
    for strength in np.linspace(0, 2, 12):
        rows = rng.normal(size=(40, 6)) * (1 + strength * np.array([2, 1, 0.6, 0.3, 0, 0]))
        count = ours.PCA("mle").fit(rows).n_components_
        assert count == decomposition.PCA("mle").fit(rows).n_components_
        counts.add(count)
    assert len(counts) > 2


@slow
@pytest.mark.parametrize("rotation", [None, "varimax"])
def test_factor_analysis_is_scikit_learns_at_convergence(rotation):
    a = ours.FactorAnalysis(2, rotation=rotation).fit(WIDE)
    options = {"tol": 1e-11, "max_iter": 10_000, "svd_method": "lapack", "rotation": rotation}
    b = decomposition.FactorAnalysis(2, **options).fit(WIDE)
    order = np.abs(np.corrcoef(a.components_, b.components_)[:2, 2:]).argmax(axis=1)
    b.components_ = b.components_[order]
    b.components_ *= np.sign((a.components_ * b.components_).sum(axis=1))[:, None]
    names = "components_ noise_variance_ mean_"
    assert_same(a, b, names, WIDE, "transform score_samples", rtol=0, atol=5e-3)
    assert a.loglike_[-1] == pytest.approx(b.loglike_[-1])
    assert_allclose(a.get_precision() @ a.get_covariance(), np.eye(6), atol=1e-10)
