"""Latent-variable models fitted by expectation-maximisation in JAX."""

import importlib
from types import ModuleType

from jaxem import constraints, families, hierarchy, testing
from jaxem.analysis.bootstrap import likelihood_ratio_test
from jaxem.analysis.elbo import Bound, elbo
from jaxem.analysis.selection import Selection, select
from jaxem.analysis.stepping import Step, steps
from jaxem.analysis.uncertainty import StandardErrorWarning, standard_errors
from jaxem.core.batch import Batch, as_batch
from jaxem.core.family import Family, Moments
from jaxem.core.model import Largest, LatentVariableModel, Search, Start
from jaxem.core.posteriors import Categorical, Normal, PointMass, Posterior
from jaxem.engine.loop import Result, run
from jaxem.engine.verdict import Status
from jaxem.families.prior import Prior
from jaxem.fitting.density import Density
from jaxem.fitting.errors import ConvergenceWarning, DegenerateFitWarning, MonotonicityError
from jaxem.fitting.fit import fit
from jaxem.fitting.online import Online
from jaxem.fitting.result import Fit
from jaxem.models.analysers import MixtureOfFactorAnalysers
from jaxem.models.bandwidths import bandwidth
from jaxem.models.bayesian import BayesianGMM
from jaxem.models.experts import MixtureOfExperts
from jaxem.models.factor import FactorAnalysis
from jaxem.models.gmm import GMM
from jaxem.models.histogram import Histogram
from jaxem.models.hmm import HMM
from jaxem.models.kde import KDE
from jaxem.models.kmeans import KMeans
from jaxem.models.mixture import Mixture
from jaxem.models.pca import PCA, PPCA
from jaxem.storage import load


def __getattr__(name: str) -> ModuleType:
    """`jaxem.plot` and `jaxem.sklearn` need optional libraries, so they load on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")


__all__ = [
    "Batch",
    "BayesianGMM",
    "Bound",
    "Categorical",
    "ConvergenceWarning",
    "DegenerateFitWarning",
    "Density",
    "FactorAnalysis",
    "Family",
    "Fit",
    "GMM",
    "HMM",
    "Histogram",
    "KDE",
    "KMeans",
    "Largest",
    "LatentVariableModel",
    "Mixture",
    "MixtureOfExperts",
    "MixtureOfFactorAnalysers",
    "Moments",
    "MonotonicityError",
    "Normal",
    "Online",
    "PCA",
    "PPCA",
    "PointMass",
    "Posterior",
    "Prior",
    "Result",
    "Search",
    "Selection",
    "StandardErrorWarning",
    "Start",
    "Status",
    "Step",
    "as_batch",
    "bandwidth",
    "constraints",
    "elbo",
    "families",
    "fit",
    "hierarchy",
    "likelihood_ratio_test",
    "load",
    "run",
    "select",
    "standard_errors",
    "steps",
    "testing",
]
