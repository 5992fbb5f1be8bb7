"""The gamma distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.columnwise import Cells, Columnwise, sharpest
from jaxem.families.degeneracy import collapses, ties
from jaxem.families.special import gamma_shape
from jaxem.families.support import POSITIVE


class Gamma(Columnwise):
    """Independent positive values, with one "shape" a and one "rate" b per column."""

    constraints = {"shape": positive(), "rate": positive()}
    support = POSITIVE

    def log_density(self, params: Params, x: Cells) -> Cells:
        """a·log b - log Γ(a) + (a - 1)·log x - bx, with one logarithm for all components."""
        a, b = params["shape"], params["rate"]
        return a * jnp.log(b) - gammaln(a) + (a - 1) * jnp.log(x) - b * x

    def terms(self, params: Params, x: Cells) -> Any:
        """x and log x."""
        return x, jnp.log(x)

    def solve(self, params: Params, means: Any) -> Params:
        """log a - ψ(a) = log x̄ - mean(log x), and b = a / x̄."""
        mean = jnp.where(means[0] > 0, means[0], 1)
        shape = gamma_shape(jnp.log(mean) - means[1], 0.0, sharpest())
        return {"shape": shape, "rate": shape / mean}

    def bounded(self, params: Params) -> Params:
        """a has a ceiling, which is a floor on the relative standard deviation 1 / √a."""
        cut = jnp.minimum(1, sharpest() / params["shape"])
        return {name: value * cut for name, value in params.items()}

    def size(self, params: Params) -> Any:
        """a·log a and a·log b."""
        return params["shape"] * (jnp.log1p(params["shape"]) + jnp.abs(jnp.log(params["rate"])))

    def initial(self, summary: Summary) -> Params:
        """The exponential distribution with the data's mean."""
        return {"shape": np.ones(len(summary.mean)), "rate": 1 / summary.mean}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One value per column."""
        draws = jax.random.gamma(key, params["shape"], dtype=params["shape"].dtype)
        return jnp.maximum(draws / params["rate"], jnp.finfo(draws.dtype).tiny)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components on a few rows or on tied values."""
        root = np.sqrt(params["shape"])
        tied = ties(params["shape"] > sharpest() / 2, root / params["rate"], data)
        return tied | collapses(1 / root, rows, fewest=2)
