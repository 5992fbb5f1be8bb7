"""The estimators' errors, and their work inside scikit-learn's tools."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import exceptions
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_sklearn import COUNTS, MEANS, ONE, X, Z, assert_same, slow

import jaxem
from jaxem import sklearn as ours

# Arguments


@pytest.mark.parametrize(
    "estimator, message",
    [
        (ours.GaussianMixture(273), "n_samples=272 is fewer than n_components=273"),
        (ours.GaussianMixture(covariance_type="VEV"), "covariance_type must be one of"),
        (ours.GaussianMixture(2, weights_init=[0.5, 0.6]), "weights_init must be .* sum to 1"),
        (ours.GaussianMixture(2, means_init=[[0, 0]]), r"means_init has shape \(1, 2\)"),
        (ours.GaussianMixture(precisions_init=np.ones((1, 2, 2))), "precisions_init must be"),
        (ours.GaussianMixture(reg_covar=-1), "reg_covar must be"),
        (ours.GaussianMixture(means_init=[[0, 0]], n_init=0), "n_init must be at least 1"),
        (ours.BayesianGaussianMixture(degrees_of_freedom_prior=1), "freedom_prior must .* above 1"),
        (ours.BayesianGaussianMixture(covariance_prior=[1, 1]), "covariance_prior has shape"),
        (ours.KMeans(2, init=[[0, np.nan], [1, 1]]), "init must be finite"),
        (ours.MiniBatchKMeans(max_no_improvement=3), "max_no_improvement=3 cannot be honoured"),
        (ours.MiniBatchKMeans(reassignment_ratio=0.5), "reassignment_ratio=0.5 cannot be"),
        (ours.KernelDensity(metric="haversine"), "only the Euclidean distance"),
        (ours.KernelDensity(metric="minkowski", metric_params={"p": 1}), "only the Euclidean"),
        (ours.PCA(3), "ask for at most 2"),
        (ours.FactorAnalysis(1, noise_variance_init=[1, 0]), "noise_variance_init must be pos"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)
    with pytest.raises(exceptions.NotFittedError):
        estimator.score(X)


@pytest.mark.parametrize(
    "estimator",
    [
        ours.KMeans(2, init=MEANS, algorithm="elkan"),
        ours.KMeans(2, init=MEANS, n_init=5),
        ours.MiniBatchKMeans(2, init=MEANS, reassignment_ratio=0.01),
        ours.KernelDensity(bandwidth=1.0, leaf_size=5),
        ours.PCA(svd_solver="randomized"),
    ],
)
def test_an_argument_with_no_effect_says_so(estimator):
    with pytest.warns(Warning, match="has no effect"):
        estimator.fit(X)


def test_sparse_input_is_refused():
    with pytest.raises(TypeError, match="Sparse data was passed"):
        ours.KMeans(2).fit(sparse.csr_array(X))


@slow
def test_the_error_without_scikit_learn_names_the_extra():
    script = "import sys; sys.modules['sklearn'] = None; import jaxem.sklearn"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'jaxem[sklearn]'" in done.stderr


# Inside scikit-learn's tools


def test_a_pipeline_passes_names_and_weights_on():
    frame = pd.DataFrame(X, columns=["a", "b"], index=np.arange(272) + 5)
    steps = [StandardScaler(), ours.EMEstimator(jaxem.GMM(2), init=Z)]
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    out = clone(pipeline).fit_transform(frame, emestimator__sample_weight=COUNTS)
    scaled = StandardScaler().fit_transform(X)
    expected = jaxem.fit(jaxem.GMM(2), scaled, weights=COUNTS, init=Z).posterior(scaled)
    assert list(out.columns) == ["emestimator0", "emestimator1"] and out.index.equals(frame.index)
    assert_allclose(out, expected)


@slow
def test_summaries_and_errors_name_a_frames_columns():
    frame, estimator = pd.DataFrame(X, columns=["a", "b"]), ours.MiniBatchKMeans(2, init=MEANS)
    assert "centre[b]" in repr(estimator.fit(frame, sample_weight=COUNTS).partial_fit(frame).fit_)
    assert "centre[b]" in repr(estimator.set_params(batch_size=68).fit(frame).fit_)
    with pytest.raises(ValueError, match="column 'b' is NaN in row 0"):
        estimator.fit(frame.assign(b=np.nan))
    with pytest.raises(TypeError, match="column 'c' is text"):
        estimator.fit(frame.assign(c="red"))


def test_the_general_estimator_offers_what_its_model_has():
    estimator = ours.EMEstimator(jaxem.KMeans(2), init=MEANS).fit(X)
    assert_same(estimator, ours.KMeans(2, init=MEANS).fit(X), "", X, "predict transform")
    assert len(estimator.get_feature_names_out()) == 2 and estimator.sample(3).shape == (3, 2)
    assert not hasattr(ours.EMEstimator(jaxem.KDE()), "predict")


@slow
def test_the_general_estimator_takes_sequences_and_categories():
    estimator = ours.EMEstimator(jaxem.HMM(jaxem.families.Gaussian(), 2), init=Z, tol=1e-3)
    options = {"lengths": [200, 72], "sample_weight": [2, 1]}
    assert (estimator.fit_predict(X, **options) == Z).mean() > 0.99
    assert estimator.score(X, **options) * 472 == pytest.approx(estimator.fit_.log_likelihood)

    frame = pd.DataFrame({"colour": np.array(["red", "blue", "red", "red"])[np.arange(272) % 4]})
    estimator = ours.EMEstimator(jaxem.Mixture(jaxem.families.Categorical(), 1)).fit(frame)
    assert_allclose(np.exp(estimator.score_samples(frame[1:3])), [0.25, 0.75])


@slow
def test_a_grid_search_in_two_processes_finds_the_number_of_groups():
    options = [ours.GaussianMixture(k, **ONE) for k in (1, 2)]
    pipeline = make_pipeline(ours.PCA(2), ours.EMEstimator(jaxem.GMM(1), **ONE))
    grid = [{"emestimator": options}, {"emestimator__model": [jaxem.GMM(1), jaxem.GMM(2)]}]
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, refit=False, error_score="raise").fit(X)
    scores = search.cv_results_["mean_test_score"]
    assert scores[1] > scores[0] + 0.05
    assert_allclose(scores[:2], scores[2:])
