"""The multinomial distribution."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import whole_number
from jaxem.core.batch import Batch
from jaxem.core.constraints import simplex
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families.categorical import shares
from jaxem.families.columnwise import as_stack, resolution, responsibilities, sum_of_logs
from jaxem.families.special import log_factorial
from jaxem.families.support import COUNTS


class Multinomial(Family):
    """A row of counts, such as a document's words, given its total. "probs" sums to 1.

    Args:
        n_trials: The total of each row that `sample` draws; by default the data's mean total.
            The rows of the data may have any totals.
    """

    constraints = {"probs": simplex()}

    def __init__(self, n_trials: int | None = None) -> None:
        self.n_trials = None if n_trials is None else whole_number("n_trials", n_trials)
        self._mean_total: Any = None

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log n! - Σ log x! + Σ x·log p, where n = Σ x."""
        return Multinomial.log_probs(self, *as_stack(params, x))[0, 0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and component, in the wide precision because the terms cancel."""
        x = batch.x.astype(wide())
        orderings = log_factorial(x.sum(axis=1)) - log_factorial(x).sum(axis=1)
        return (sum_of_logs(params["probs"], x) + orderings[None]).astype(batch.dtype).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r and Σ r·x."""
        r = responsibilities(batch, q)
        return Moments(r.sum(axis=1), r @ batch.x.astype(r.dtype))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """p ∝ Σ r·x."""
        return {"probs": shares(stats.total, params["probs"])}

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always, since a component's probabilities are fixed all together or not at all."""
        return True

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """Probabilities that sum to 1."""
        return super().project({"probs": shares(params["probs"], params["probs"])}, weights, fixed)

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Note the mean total."""
        return self.replace(_mean_total=summary.mean.sum())

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One row of counts."""
        if (total := self.n_trials or self._mean_total) is None:
            raise ValueError("to sample without a fit, give the total: Multinomial(n_trials)")
        probs = params["probs"]
        return jax.random.multinomial(key, jnp.round(total), probs, dtype=probs.dtype)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """In proportion to log n!."""
        total = batch.x.sum(axis=1).mean()
        return 8 * resolution() * total * (jnp.log1p(total) + batch.x.shape[1])

    def width(self, n_columns: int) -> int:
        """The counts are shared among the components."""
        return max(n_columns // 2, 1)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """None: a probability mass is bounded, so it gains nothing by collapsing."""
        return {}

    def validate(self, data: Dataset) -> None:
        """Every cell must be a count, and there must be a choice of columns."""
        if data.n_columns < 2:
            raise ValueError(
                "Multinomial needs a column of counts for each category, but the data has only "
                "one column; for a column of codes, use Categorical"
            )
        COUNTS.check(self, data)
