"""The categorical distribution."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import simplex
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, overlay, spread_out
from jaxem.core.model import Params
from jaxem.core.names import Names, categories_of, listed
from jaxem.core.posteriors import Assignment
from jaxem.core.summary import Summary
from jaxem.families.columnwise import check_length, per_column, resolution, sum_of_logs
from jaxem.families.support import up_to


class Categorical(Family):
    """Independent columns of categories, as in latent class analysis.

    A cell is a code 0, 1, ..., C - 1, or a label in a data frame's text or categorical column.

    "probs" holds columns by categories. A column with fewer categories than the most ends in zeros.

    Args:
        n_categories: C, for all columns or for each. Labels tell their own, but codes do not.
    """

    constraints = {"probs": simplex()}
    handles_missing = True

    def __init__(self, n_categories: int | Sequence[int] | None = None) -> None:
        self.n_categories = (
            None if n_categories is None else per_column("n_categories", n_categories, 2)
        )
        self._counted: tuple[int, ...] | None = None

    def categorical_columns(self, names: tuple[str, ...]) -> range:
        """All of them."""
        return range(len(names))

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Count each column's labels."""
        return self._among(summary.names)

    def _among(self, names: Names) -> Self:
        categories = categories_of(names)
        if self.n_categories is not None or not names or len(categories) < len(names):
            return self
        return self.replace(_counted=tuple(len(categories[name]) for name in names))

    @property
    def _sizes(self) -> int | tuple[int, ...]:
        if sizes := self.n_categories or self._counted:
            return sizes
        raise ValueError(
            "Categorical() counts the labels in a data frame's text, boolean or categorical "
            "columns; for columns of codes, give n_categories or make their type categorical"
        )

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """Σ log p[column, x], over the observed cells."""
        return jnp.log(jnp.where(self.statistics(params, x) > 0, params["probs"], 1)).sum()

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same as one matrix product."""
        probs = jnp.asarray(params["probs"])
        return sum_of_logs(probs.reshape(len(probs), -1), self._indicators(batch)).T

    def statistics(self, params: Params, x: Float[Array, "*row column"]) -> Any:
        """A 1 at each cell's category. A missing cell has none."""
        return (jnp.round(x)[..., None] == jnp.arange(self._most, dtype=x.dtype)).astype(x.dtype)

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Each component's table of counts."""
        r = q.probs.T * batch.weights[None]
        return Moments(r.sum(axis=1), (r @ self._indicators(batch)).reshape(len(r), -1, self._most))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """p ∝ the counts, in each column."""
        exists = self._exists(len(stats.total))
        return {"probs": shares(stats.total, params["probs"], exists)}

    def initial(self, summary: Summary) -> Params:
        """Equal chances."""
        exists = self._exists(len(summary.centre))
        return {"probs": exists / exists.sum(axis=1, keepdims=True)}

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """Probabilities that sum to 1 over the categories that exist."""
        return overlay(
            jax.vmap(lambda one: self.m_step(one, Moments(1, one["probs"])))(params), fixed
        )

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always, since a component's probabilities are fixed all together or not at all."""
        return True

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One code per column."""
        return jax.random.categorical(key, jnp.log(params["probs"])).astype(params["probs"].dtype)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """Each column's probabilities sum to 1 only to within rounding."""
        return 2 * resolution() * params["probs"][0].size

    def width(self, n_columns: int) -> int:
        """The indicators are shared among the components."""
        return max(n_columns * self._most // 4, 1)

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """C - 1 for each column of each component that is not fixed."""
        shape = np.shape(params["probs"])
        is_free = np.isnan(spread_out(np.asarray(fixed.get("probs", np.nan)), shape))[:, 0, 0]
        return int(is_free.sum() * (self._exists(shape[1]).sum() - shape[1]))

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """None: a probability mass is bounded, so it gains nothing by collapsing."""
        return {}

    def validate(self, data: Dataset) -> None:
        """Every observed cell must be one of its column's codes."""
        sizes, categories = self._among(data.names)._sizes, categories_of(data.names)
        check_length("n_categories", sizes, data)
        for name, size in zip(
            data.names or (), np.broadcast_to(sizes, data.n_columns), strict=False
        ):
            if len(labels := categories.get(name, ())) > size:
                raise ValueError(
                    f"column {name!r} has {len(labels)} categories, {listed(labels)}, but "
                    f"n_categories is {size}; leave it out to have them counted"
                )
        description = f"whole numbers from 0 to one less than n_categories = {sizes}"
        up_to(np.subtract(sizes, 1), description).check(self, data)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()" if self.n_categories is None else super().__repr__()

    @property
    def _most(self) -> int:
        return int(np.max(self._sizes))

    def _exists(self, n_columns: int) -> np.ndarray:
        return np.arange(self._most) < np.broadcast_to(self._sizes, n_columns)[:, None]

    def _indicators(self, batch: Batch) -> Float[Array, "row cell"]:
        return Categorical.statistics(self, None, batch.x).reshape(len(batch.x), -1)


def shares(counts: Array, old: Array, exists: Any = True) -> Array:
    """Counts as probabilities along the last axis, none quite 0. With no counts, the old ones."""
    counts = jnp.where(exists, counts, 0)
    total = counts.sum(axis=-1, keepdims=True)
    probs = jnp.where(exists, jnp.maximum(counts / jnp.where(total > 0, total, 1), resolution()), 0)
    return jnp.where(total > 0, probs / probs.sum(axis=-1, keepdims=True), old)
