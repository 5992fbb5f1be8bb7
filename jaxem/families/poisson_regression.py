"""Poisson regression."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.columnwise import resolution
from jaxem.families.poisson import draw_counts
from jaxem.families.regression import Regression, Responses
from jaxem.families.special import log_factorial
from jaxem.families.support import COUNTS

# A rate that overflowed would turn the derivatives of the rows that it cannot explain into NaN.
_LARGEST_LOG_RATE = 60.0


class PoissonRegression(Regression):
    """y is a Poisson count with rate exp(η). The M-step is a Newton step."""

    support = COUNTS

    def log_density(self, params: Params, eta: Responses, y: Responses) -> Responses:
        """yη - exp(η) - log y!, from η itself since the rate can underflow."""
        y = jnp.round(y)
        return y * eta - self.mean(eta) - log_factorial(y)

    def mean(self, eta: Responses) -> Responses:
        """The rate."""
        return jnp.exp(jnp.minimum(eta, _LARGEST_LOG_RATE))

    def draw(self, key: PRNGKeyArray, params: Params, eta: Responses) -> Responses:
        """A count."""
        return draw_counts(key, self.mean(eta))

    def link(self, y: np.ndarray) -> np.ndarray:
        """About log y."""
        return np.log(y + 0.5)

    def initial(self, summary: Summary) -> Params:
        """The response's own mean."""
        log = np.log if isinstance(summary.mean, np.ndarray) else jnp.log
        return self.flat(summary, log(summary.mean[-1] + 1e-3))

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """None: a probability mass is bounded, so it gains nothing by collapsing."""
        return {}

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """log y! cancels, and an error in η is multiplied by y - exp(η), which is about √y."""
        y = self.responses(batch)[0].mean()
        slip = weights @ self.slip(params, batch)
        return 8 * resolution() * y * jnp.log1p(y) + 4 * slip * jnp.sqrt(1 + y)
