"""The log-normal distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.constraints import positive, real
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.columnwise import Cells, Columnwise, resolution
from jaxem.families.degeneracy import collapses, ties
from jaxem.families.support import POSITIVE


class LogNormal(Columnwise):
    """Independent positive values whose logarithms have mean "mu" and deviation "sigma"."""

    constraints = {"mu": real(), "sigma": positive()}
    support = POSITIVE

    def log_density(self, params: Params, x: Cells) -> Cells:
        """log N(log x | μ, σ²) - log x."""
        return norm.logpdf(jnp.log(x), params["mu"], params["sigma"]) - jnp.log(x)

    def terms(self, params: Params, x: Cells) -> Any:
        """log x - μ and its square. About the current μ, they lose no digits."""
        gap = jnp.log(x) - params["mu"]
        return gap, gap * gap

    def solve(self, params: Params, means: Any) -> Params:
        """The mean and the standard deviation of log x."""
        shift, square = means
        variance = jnp.maximum(square - shift**2, 16 * resolution() * square)
        sigma = jnp.sqrt(jnp.maximum(variance, _floor() ** 2))
        return {"mu": params["mu"] + shift, "sigma": sigma}

    def bounded(self, params: Params) -> Params:
        """σ is at least the floor."""
        return params | {"sigma": jnp.maximum(params["sigma"], _floor())}

    def size(self, params: Params) -> Any:
        """Rounding μ matters in proportion to 1 / σ."""
        return jnp.abs(params["mu"]) / params["sigma"]

    def initial(self, summary: Summary) -> Params:
        """Centred on the logarithm of a central value."""
        log = np.log if isinstance(summary.centre, np.ndarray) else jnp.log
        return {"mu": log(summary.centre), "sigma": np.ones(len(summary.centre))}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One value per column."""
        mu = params["mu"]
        return jnp.exp(mu + params["sigma"] * jax.random.normal(key, mu.shape, mu.dtype))

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components on a few rows or on tied values."""
        sigma = params["sigma"]
        tied = ties(sigma < 1.5 * _floor(), sigma * np.exp(params["mu"] + sigma), data)
        return tied | collapses(sigma, rows, fewest=2)


def _floor() -> float:
    return resolution() ** (2 / 3)
