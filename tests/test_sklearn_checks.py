"""scikit-learn's own conformance checks, with no expected failure."""

import jax
import pytest
from sklearn.utils import estimator_checks

import jaxem
from jaxem import sklearn as ours

ESTIMATORS = [
    ours.GaussianMixture(),
    ours.EMEstimator(jaxem.GMM(1)),
    ours.BayesianGaussianMixture(),
    ours.KMeans(),
    ours.MiniBatchKMeans(),
    ours.KernelDensity(),
    ours.PCA(),
    ours.FactorAnalysis(),
]

# Checks that scikit-learn runs on its own estimators besides those of `check_estimator`.
ON_FRAMES = ["check_dataframe_column_names_consistency"]
ON_TRANSFORMERS = [
    "check_get_feature_names_out_error",
    "check_transformer_get_feature_names_out",
    "check_transformer_get_feature_names_out_pandas",
    "check_set_output_transform",
    "check_set_output_transform_pandas",
    "check_global_set_output_transform_polars",
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X has only .* distinct rows")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_check_estimator(estimator):
    results = estimator_checks.check_estimator(estimator, on_fail=None)
    unpassed = {r["check_name"]: r["exception"] for r in results if r["status"] != "passed"}
    unpassed.pop("check_array_api_input", None)  # It skips unless SciPy's array API is on.
    assert len(results) > 35 and not unpassed
    for name in ON_FRAMES + ON_TRANSFORMERS * hasattr(estimator, "transform"):
        getattr(estimator_checks, name)(type(estimator).__name__, estimator)
    if type(estimator) not in (
        ours.GaussianMixture,
        ours.KMeans,
    ):  # The next reuses these programs.
        jax.clear_caches()
