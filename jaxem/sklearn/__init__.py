"""scikit-learn estimators that fit with jaxem. Each keeps its `jaxem.Fit` in `fit_`."""

# ruff: noqa: E402
from jaxem.core.extras import require

require("sklearn", "sklearn")

from jaxem.sklearn.bayesian import BayesianGaussianMixture
from jaxem.sklearn.cluster import KMeans
from jaxem.sklearn.decomposition import PCA, FactorAnalysis
from jaxem.sklearn.density import KernelDensity
from jaxem.sklearn.gaussian import GaussianMixture
from jaxem.sklearn.general import EMEstimator
from jaxem.sklearn.minibatch import MiniBatchKMeans

__all__ = [
    "PCA",
    "BayesianGaussianMixture",
    "EMEstimator",
    "FactorAnalysis",
    "GaussianMixture",
    "KMeans",
    "KernelDensity",
    "MiniBatchKMeans",
]
