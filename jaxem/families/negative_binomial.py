"""The negative binomial distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.constraints import positive
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.columnwise import Cells, Columnwise
from jaxem.families.poisson import draw_counts
from jaxem.families.special import log_factorial, log_rising
from jaxem.families.support import COUNTS


class NegativeBinomial(Columnwise):
    """Independent counts with a "mean" μ and a "dispersion" α per column, and variance μ + αμ².

    α has no finite sufficient statistic, so the M-step is numerical.
    """

    constraints = {"mean": positive(), "dispersion": positive()}
    support = COUNTS

    def log_density(self, params: Params, x: Cells) -> Cells:
        """log Γ(n + x) / Γ(n)x! + x·log(μ / n) - (n + x)·log(1 + μ / n), where n = 1 / α.

        `nbinom.logpmf` loses every digit as α → 0, which is where Poisson data leads.
        """
        mean, n = params["mean"], 1 / (params["dispersion"] + 1e-30)
        return log_rising(n, x) - log_factorial(x) + xlogy(x, mean) - (n + x) * jnp.log1p(mean / n)

    def size(self, params: Params) -> Any:
        """μ·log μ."""
        return 8 + params["mean"] * (4 + jnp.log1p(params["mean"]))

    def initial(self, summary: Summary) -> Params:
        """Near the data's own mean and variance."""
        mean = summary.mean + 1e-3
        return {"mean": mean, "dispersion": (summary.variance + mean / 10) / mean**2}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """A Poisson count whose rate is drawn from a gamma distribution."""
        first, second = jax.random.split(key)
        n = 1 / jnp.maximum(params["dispersion"], 1e-12)
        return draw_counts(second, params["mean"] * jax.random.gamma(first, n, dtype=n.dtype) / n)
