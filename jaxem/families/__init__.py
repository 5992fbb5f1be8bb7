"""Distributions for the components of a mixture."""

from jaxem.families.bernoulli import Bernoulli
from jaxem.families.binomial import Binomial
from jaxem.families.categorical import Categorical
from jaxem.families.gaussian import Gaussian
from jaxem.families.linear_regression import LinearRegression
from jaxem.families.poisson import Poisson
from jaxem.families.prior import Prior
from jaxem.families.regression import predict_responses, sample_responses

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gaussian",
    "LinearRegression",
    "Poisson",
    "Prior",
    "predict_responses",
    "sample_responses",
]
