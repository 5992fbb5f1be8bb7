"""The classes that a file may name. A name stays here for good: if its class is renamed or moved,
point the old name at the new class and add the new name."""

from jaxem import families
from jaxem.core import constraints
from jaxem.families import low_rank, numpyro, regression, von_mises_fisher
from jaxem.models import (
    analysers,
    bayesian,
    experts,
    factor,
    gmm,
    hmm,
    kde,
    kmeans,
    mixture,
    nested,
    pca,
)

BUILT_IN: dict[str, type] = {
    # Models
    "BayesianGMM": bayesian.BayesianGMM,
    "FactorAnalysis": factor.FactorAnalysis,
    "GMM": gmm.GMM,
    "HMM": hmm.HMM,
    "KDE": kde.KDE,
    "KMeans": kmeans.KMeans,
    "Mixture": mixture.Mixture,
    "MixtureOfExperts": experts.MixtureOfExperts,
    "MixtureOfFactorAnalysers": analysers.MixtureOfFactorAnalysers,
    "PCA": pca.PCA,
    "PPCA": pca.PPCA,
    # Families
    "Bernoulli": families.Bernoulli,
    "Beta": families.Beta,
    "Binomial": families.Binomial,
    "Categorical": families.Categorical,
    "Constant": families.Constant,
    "Exponential": families.Exponential,
    "Gamma": families.Gamma,
    "Gaussian": families.Gaussian,
    "Independent": families.Independent,
    "LinearRegression": families.LinearRegression,
    "LogNormal": families.LogNormal,
    "LogisticRegression": families.LogisticRegression,
    "Multinomial": families.Multinomial,
    "NegativeBinomial": families.NegativeBinomial,
    "Poisson": families.Poisson,
    "PoissonRegression": families.PoissonRegression,
    "Product": families.Product,
    "StudentT": families.StudentT,
    "Uniform": families.Uniform,
    "Union": families.Union,
    "VonMisesFisher": families.VonMisesFisher,
    # Their parts
    "Centroid": kmeans.Centroid,
    "LowRankGaussian": low_rank.LowRankGaussian,
    "Nested": nested.Nested,
    "NumPyroFamily": numpyro.NumPyroFamily,
    "Prior": families.Prior,
    "_Beside": experts._Beside,
    "_Gate": experts._Gate,
    # Constraints
    "held": constraints.held,
    "positive": constraints.positive,
    "positive_definite": constraints.positive_definite,
    "real": constraints.real,
    "shared": constraints.shared,
    "simplex": constraints.simplex,
    "sphere": von_mises_fisher.sphere,
    "unit_interval": constraints.unit_interval,
    "whitened": regression.whitened,
}
