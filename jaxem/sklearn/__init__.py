"""scikit-learn estimators that fit with jaxem. Each keeps its `jaxem.Fit` in `fit_`."""

from jaxem.core.extras import require

require("sklearn", "sklearn")

from jaxem.sklearn.bayesian import BayesianGaussianMixture  # noqa: E402
from jaxem.sklearn.cluster import KMeans  # noqa: E402
from jaxem.sklearn.gaussian import GaussianMixture  # noqa: E402
from jaxem.sklearn.general import EMEstimator  # noqa: E402

__all__ = ["BayesianGaussianMixture", "EMEstimator", "GaussianMixture", "KMeans"]
