"""Distributions for the components of a mixture."""

from jaxem.families.bernoulli import Bernoulli
from jaxem.families.beta import Beta
from jaxem.families.binomial import Binomial
from jaxem.families.categorical import Categorical
from jaxem.families.exponential import Exponential
from jaxem.families.gamma import Gamma
from jaxem.families.gaussian import Gaussian
from jaxem.families.independent import Independent
from jaxem.families.known import Constant, Uniform
from jaxem.families.linear_regression import LinearRegression
from jaxem.families.log_normal import LogNormal
from jaxem.families.logistic_regression import LogisticRegression
from jaxem.families.low_rank import LowRankGaussian
from jaxem.families.multinomial import Multinomial
from jaxem.families.negative_binomial import NegativeBinomial
from jaxem.families.numpyro import from_numpyro
from jaxem.families.poisson import Poisson
from jaxem.families.poisson_regression import PoissonRegression
from jaxem.families.prior import Prior
from jaxem.families.product import Product
from jaxem.families.regression import predict_responses, sample_responses
from jaxem.families.student_t import StudentT
from jaxem.families.union import Union
from jaxem.families.von_mises_fisher import VonMisesFisher

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Constant",
    "Exponential",
    "Gamma",
    "Gaussian",
    "Independent",
    "LinearRegression",
    "LogNormal",
    "LogisticRegression",
    "LowRankGaussian",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "PoissonRegression",
    "Prior",
    "Product",
    "StudentT",
    "Uniform",
    "Union",
    "VonMisesFisher",
    "from_numpyro",
    "predict_responses",
    "sample_responses",
]
