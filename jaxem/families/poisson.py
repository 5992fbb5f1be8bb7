"""The Poisson distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import poisson
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import positive
from jaxem.core.model import Params
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families.columnwise import Cells, Columnwise, resolution, sum_of_logs
from jaxem.families.special import log_factorial
from jaxem.families.support import COUNTS

_LARGEST_EXACT_DRAW = 1e4


class Poisson(Columnwise):
    """Independent counts, with one "rate" λ per column."""

    constraints = {"rate": positive()}
    support = COUNTS

    def log_density(self, params: Params, x: Cells) -> Cells:
        """x·log λ - λ - log x!."""
        return poisson.logpmf(x, params["rate"])

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """Its sum over columns, as matrix products, with one log x! for all components."""
        (x, seen), rate = self._filled(batch.x), jnp.asarray(params["rate"], wide())
        total = sum_of_logs(rate, x) - rate @ seen.T - log_factorial(x).sum(axis=1)[None]
        return total.astype(batch.dtype).T

    def solve(self, params: Params, means: Any) -> Params:
        """λ = x̄."""
        return {"rate": means}

    def bounded(self, params: Params) -> Params:
        """λ stays above 0."""
        return {"rate": jnp.maximum(params["rate"], resolution())}

    def size(self, params: Params) -> Any:
        """λ·log λ."""
        return params["rate"] * jnp.log1p(params["rate"])

    def initial(self, summary: Summary) -> Params:
        """The data's mean."""
        return {"rate": summary.mean + 1e-3}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One count per column."""
        return draw_counts(key, params["rate"])


def draw_counts(key: PRNGKeyArray, rate: Float[Array, "..."]) -> Float[Array, "..."]:
    """Poisson draws at any rate.

    JAX's sampler works in float32, which distorts it at large rates. There a normal draw with the
    Cornish-Fisher correction for skew is closer, being off by about 1 / λ.
    """
    first, second = jax.random.split(key)
    is_small = rate < _LARGEST_EXACT_DRAW
    z = jax.random.normal(second, np.shape(rate), rate.dtype)
    large = jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6)
    small = jax.random.poisson(first, jnp.where(is_small, rate, 1)).astype(rate.dtype)
    return jnp.where(is_small, small, large)
