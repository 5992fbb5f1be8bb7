"""The exponential distribution."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import expon
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.columnwise import Cells, Columnwise
from jaxem.families.degeneracy import collapses, ties
from jaxem.families.support import NON_NEGATIVE


class Exponential(Columnwise):
    """Independent waiting times, with one "rate" λ per column."""

    constraints = {"rate": positive()}
    support = NON_NEGATIVE
    _floor: Any = 1e-30

    def log_density(self, params: Params, x: Cells) -> Cells:
        """log λ - λx."""
        return expon.logpdf(x, scale=1 / params["rate"])

    def solve(self, params: Params, means: Any) -> Params:
        """λ = 1 / x̄."""
        return {"rate": 1 / jnp.maximum(means, self._floor)}

    def bounded(self, params: Params) -> Params:
        """1 / λ is at least the floor, or zeros would make λ infinite."""
        return {"rate": jnp.minimum(params["rate"], 1 / self._floor)}

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Take the floor from the data's spread."""
        return self.replace(_floor=1e-12 * summary.spread)

    def initial(self, summary: Summary) -> Params:
        """The data's own rate."""
        return {"rate": 1 / (summary.mean + self._floor)}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One time per column."""
        rate = params["rate"]
        return jax.random.exponential(key, rate.shape, rate.dtype) / rate

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components on the zeros, or on the few smallest values."""
        mean = 1 / params["rate"]
        tied = ties(mean < 1.5 * self._floor, mean, data)
        return tied | collapses(np.ones_like(mean), rows, fewest=2)
