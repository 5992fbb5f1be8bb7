"""Distributions for the components of a mixture."""

from jaxem.families.gaussian import Gaussian
from jaxem.families.prior import Prior

__all__ = ["Gaussian", "Prior"]
