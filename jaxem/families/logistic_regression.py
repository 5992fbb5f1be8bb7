"""Logistic regression."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.summary import Summary
from jaxem.families.regression import Regression, Responses
from jaxem.families.support import BINARY

_ROWS_EXAMINED = 8192


class LogisticRegression(Regression):
    """y is 1 with chance 1 / (1 + exp(-η)), and otherwise 0. The M-step is a Newton step."""

    support = BINARY

    def log_density(self, params: Params, eta: Responses, y: Responses) -> Responses:
        """log σ(±η), from η itself since the chance rounds to 0 or 1."""
        return jax.nn.log_sigmoid(jnp.where(y > 0.5, eta, -eta))

    def mean(self, eta: Responses) -> Responses:
        """The chance of a 1."""
        return jax.nn.sigmoid(eta)

    def draw(self, key: PRNGKeyArray, params: Params, eta: Responses) -> Responses:
        """A 0 or a 1."""
        return jax.random.bernoulli(key, self.mean(eta)).astype(eta.dtype)

    def initial(self, summary: Summary) -> Params:
        """Even odds."""
        return self.flat(summary, 0.0)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components that have become a step, whose best coefficients are infinite."""
        coefficients, stride = params["coefficients"], -(-len(data) // _ROWS_EXAMINED)
        x = np.asarray(data.x[::stride, :-1], np.float64)
        eta = coefficients @ np.vstack([np.ones((int(self.intercept), len(x))), x.T])
        n_unsure = (abs(eta) < 4) @ data.counts[::stride] / data.counts.min(initial=1)
        is_step = (n_unsure < x.shape[1] + 2) & (eta.min(axis=1) < -8) & (eta.max(axis=1) > 8)
        how = "separates the responses perfectly, so its coefficients have no finite best value"
        return {int(k): how for k in np.flatnonzero(is_step)}
