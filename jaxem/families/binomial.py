"""The binomial distribution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import binom
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import unit_interval
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.core.precision import wide
from jaxem.families.columnwise import (
    Cells,
    Columnwise,
    check_length,
    per_column,
    resolution,
    sum_of_logs,
)
from jaxem.families.special import log_factorial
from jaxem.families.support import Support, up_to


class Binomial(Columnwise):
    """Independent counts of successes, with one probability per column in "probs".

    Args:
        n_trials: n, for all columns or for each.
    """

    constraints = {"probs": unit_interval()}

    def __init__(self, n_trials: int | Sequence[int]) -> None:
        self.n_trials = per_column("n_trials", n_trials, 1)

    @property
    def support(self) -> Support:  # type: ignore[override]
        """0 to n."""
        return up_to(self.n_trials, f"whole numbers from 0 to n_trials = {self.n_trials}")

    def log_density(self, params: Params, x: Cells) -> Cells:
        """log C(n, x) + x·log p + (n - x)·log(1 - p)."""
        n = jnp.asarray(self.n_trials, x.dtype).reshape(*[1] * (x.ndim - 2), -1, 1)
        return binom.logpmf(x, n, params["probs"])

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """Its sum over columns, as matrix products, with one C(n, x) for all components."""
        (x, seen), probs = self._filled(batch.x), jnp.asarray(params["probs"], wide())
        n = jnp.asarray(self.n_trials, x.dtype).reshape(1, -1)
        failures = jnp.where(seen, n - x, 0)
        ways = jnp.where(seen, log_factorial(n) - log_factorial(x) - log_factorial(failures), 0)
        total = sum_of_logs(probs, x) + sum_of_logs(1 - probs, failures) + ways.sum(axis=1)[None]
        return total.astype(batch.dtype).T

    def solve(self, params: Params, means: Any) -> Params:
        """p = x̄ / n."""
        return {"probs": means / np.asarray(self.n_trials, means.dtype)}

    def bounded(self, params: Params) -> Params:
        """p stays inside (0, 1)."""
        return {"probs": jnp.clip(params["probs"], resolution(), 1 - resolution())}

    def size(self, params: Params) -> Any:
        """n·log n."""
        n = np.asarray(self.n_trials)
        return n * np.log1p(n) + jnp.zeros_like(params["probs"])

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One count per column."""
        probs = params["probs"]
        return jax.random.binomial(key, np.asarray(self.n_trials, float), probs, dtype=probs.dtype)

    def validate(self, data: Dataset) -> None:
        """Every column needs its n, and no count may exceed it."""
        check_length("n_trials", self.n_trials, data)
        super().validate(data)
