"""The beta distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln, polygamma
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.families.columnwise import Cells, Columnwise, resolution, sharpest
from jaxem.families.degeneracy import collapses, ties
from jaxem.families.support import OPEN_UNIT

_NEWTON_STEPS = 20


class Beta(Columnwise):
    """Independent proportions, with the shapes "a" and "b" in each column."""

    constraints = {"a": positive(), "b": positive()}
    support = OPEN_UNIT

    def log_density(self, params: Params, x: Cells) -> Cells:
        """(a - 1)·log x + (b - 1)·log(1 - x) - log B(a, b)."""
        return _log_density(params["a"], params["b"], self.terms(params, x))

    def terms(self, params: Params, x: Cells) -> Any:
        """log x and log(1 - x)."""
        return jnp.log(x), jnp.log1p(-x)

    def solve(self, params: Params, means: Any) -> Params:
        """ψ(a) - ψ(a + b) = mean(log x), and likewise for b, by Newton's method."""
        logs = jnp.stack(means)
        # The geometric means sum to about 1 - 1 / 2(a + b). Lowering both is what a Lagrange
        # multiplier on a + b does, so this is how the ceiling enters.
        logs -= jnp.maximum(jnp.logaddexp(*means) + 0.5 / sharpest(), 0)
        geometric = jnp.exp(logs)

        def newton(_: Any, shapes: Array) -> Array:
            both = jnp.concatenate([shapes, shapes.sum(axis=0, keepdims=True)])
            first, second = digamma(both), polygamma(1, both)
            # The Hessian is a diagonal matrix plus a constant (Sherman and Morrison).
            alone = (logs - first[:2] + first[2:]) / second[:2]
            common = alone.sum(axis=0) / (1 / second[2] - (1 / second[:2]).sum(axis=0))
            return jnp.maximum(shapes + alone + common[None] / second[:2], shapes / 4)

        start = (1 + geometric / (1 - geometric.sum(axis=0, keepdims=True))) / 2
        a, b = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, start)
        least = _log_density(params["a"], params["b"], means) - 8 * resolution() * self.size(params)
        is_better = _log_density(a, b, means) >= least - 64 * resolution()
        return {
            "a": jnp.where(is_better, a, params["a"]),
            "b": jnp.where(is_better, b, params["b"]),
        }

    def size(self, params: Params) -> Any:
        """log Γ(a + b)."""
        total = params["a"] + params["b"]
        return total * jnp.log1p(total) + jnp.abs(jnp.log(params["a"] * params["b"]))

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One proportion per column."""
        draws = jax.random.beta(key, params["a"], params["b"], dtype=params["a"].dtype)
        return jnp.clip(draws, jnp.finfo(draws.dtype).tiny, 1 - jnp.finfo(draws.dtype).epsneg)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components on a few rows or on tied values."""
        a, b = params["a"], params["b"]
        tied = ties(a + b > sharpest() / 2, np.sqrt(a * b / (a + b + 1)) / (a + b), data)
        # The standard deviation of logit x is about this.
        return tied | collapses(np.sqrt(1 / a + 1 / b), rows, fewest=2)


def _log_density(a: Array, b: Array, logs: Any) -> Array:
    # JAX's betaln, and so its beta.logpdf, jumps by 1e-6 where it changes method.
    return (a - 1) * logs[0] + (b - 1) * logs[1] + (gammaln(a + b) - gammaln(a) - gammaln(b))
