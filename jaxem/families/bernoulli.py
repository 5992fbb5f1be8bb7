"""The Bernoulli distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.stats import bernoulli
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import unit_interval
from jaxem.core.model import Params
from jaxem.families.columnwise import Cells, Columnwise, resolution, sum_of_logs
from jaxem.families.support import BINARY


class Bernoulli(Columnwise):
    """Independent cells of 0 or 1, with each column's chance of a 1 in "probs"."""

    constraints = {"probs": unit_interval()}
    support = BINARY

    def log_density(self, params: Params, x: Cells) -> Cells:
        """x·log p + (1 - x)·log(1 - p)."""
        return bernoulli.logpmf(x, params["probs"])

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """Its sum over columns, as matrix products. A missing cell is neither a 1 nor a 0."""
        probs, x = jnp.asarray(params["probs"]), batch.x
        ones, zeros = (x > 0.5).astype(x.dtype), (x < 0.5).astype(x.dtype)
        return (sum_of_logs(probs, ones) + sum_of_logs(1 - probs, zeros)).T

    def solve(self, params: Params, means: Any) -> Params:
        """p = x̄."""
        return {"probs": means}

    def bounded(self, params: Params) -> Params:
        """p stays inside (0, 1)."""
        return {"probs": jnp.clip(params["probs"], resolution(), 1 - resolution())}

    def size(self, params: Params) -> Any:
        """No terms cancel, but 1 - p is rounded in every column."""
        return jnp.zeros_like(params["probs"])

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """A 0 or a 1 per column."""
        return jax.random.bernoulli(key, params["probs"]).astype(params["probs"].dtype)
