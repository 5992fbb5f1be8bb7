"""What families of independent columns share: missing cells, and sums over the observed ones."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.arguments import whole_number
from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, overlay
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.core.precision import cast_floats, wide
from jaxem.families.support import Support

Cells = Float[Array, "*#component column row"]


class Columnwise(Family):
    """Columns that are independent within a component, so that a missing cell just drops out.

    A subclass writes `log_density`, `terms` and `solve` for one cell, with arguments that
    broadcast. They work in the wide precision: x·log λ and log x! are far larger than their
    difference, of which float32 would leave nothing.
    """

    handles_missing = True
    support: Support

    @abstractmethod
    def log_density(self, params: Params, x: Cells) -> Cells:
        """log p(x | θ) for each cell."""

    def terms(self, params: Params, x: Cells) -> Any:
        """Each cell's sufficient statistics, as a pytree."""
        return x

    def solve(self, params: Params, means: Any) -> Params:
        """The best θ, given the weighted mean of each of the `terms` in each column."""
        raise NotImplementedError(f"{type(self).__name__} has no closed-form M-step")

    def bounded(self, params: Params) -> Params:
        """The nearest θ among those that `solve` may return."""
        return params

    def size(self, params: Params) -> Any:
        """The size of the terms that cancel in a typical cell's log density."""
        return 0.0

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """The sum over the observed cells."""
        cells, seen = self._filled(jnp.asarray(x)[:, None])
        return self.log_density(_per_cell(params), cells).sum(where=seen)

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and component."""
        cells, seen = self._filled(batch.x.T)
        values = self.log_density(_per_cell(params), cells[None])
        values = jnp.where(seen[None], values, 0) if batch.missing else values
        return values.sum(axis=1).astype(batch.dtype).T

    def statistics(self, params: Params, x: Float[Array, " column"]) -> Any:
        """Which cells are observed, and their `terms`."""
        cells, seen = self._filled(jnp.asarray(x)[:, None])
        terms = (jnp.ones_like(cells), self.terms(_per_cell(params), cells))
        return jax.tree.map(lambda t: jnp.where(seen, t, 0)[:, 0], terms)

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """The same, summed over rows. A term that ignores θ takes one matrix product."""
        r = responsibilities(batch, q)
        cells, seen = self._filled(batch.x.T)

        def total(term: Cells) -> Array:
            term = jnp.where(seen[None], term, 0) if batch.missing else term
            return r @ term[0].T if len(term) == 1 else (r[:, None] * term).sum(axis=2)

        terms = (jnp.ones_like(cells[None]), self.terms(_per_cell(params), cells[None]))
        return Moments(r.sum(axis=1), jax.tree.map(total, terms))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """`solve` in each column. One in which the component has seen nothing keeps its θ."""
        seen, totals = stats.total
        means = jax.tree.map(lambda total: total / jnp.where(seen > 0, seen, 1), totals)
        new = self.bounded(self.solve(params, means))
        return {name: jnp.where(seen > 0, new[name], old) for name, old in params.items()}

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Only if there is a `solve`."""
        return type(self).solve is not Columnwise.solve and super().is_closed_form(fixed)

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """θ within its bounds, except where it is fixed."""
        return overlay(jax.vmap(self.bounded)(params), fixed)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """In proportion to the terms that cancel."""
        sizes = jax.vmap(lambda one: jnp.sum(1.0 + self.size(one)))(params)
        return 8 * resolution() * (weights * sizes).sum()

    def validate(self, data: Dataset) -> None:
        """Every observed cell must be in the support."""
        self.support.check(self, data)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """None for a probability mass, which is bounded. A density overrides this."""
        return {}

    def _filled(self, x: Array) -> tuple[Array, Array]:
        seen = ~jnp.isnan(x)
        return jnp.where(seen, x, self.support.member).astype(wide()), seen


def resolution() -> float:
    """The wide precision's eps, which is also the least probability or rate that M-steps return.

    Exactly 0 would make a row impossible for good, even one that a sample merely left out.
    """
    return float(np.finfo(wide()).eps)


def sharpest() -> float:
    """The largest shape parameter that M-steps return. Beyond it, log Γ leaves too few digits."""
    return resolution() ** (-2 / 3)


def as_stack(
    params: Params, x: Float[Array, " column"], missing: bool = False
) -> tuple[Params, Batch]:
    """One component and one row, in the form that a family's plural methods take."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    one = jnp.ones(1, x.dtype)
    batch = Batch(x[None], jnp.zeros_like(x), one, one, missing=len(x) * missing)
    return jax.tree.map(lambda a: jnp.asarray(a)[None], params), batch


def responsibilities(batch: Batch, q: Assignment) -> Float[Array, "component row"]:
    """r, times each row's weight, in the wide precision."""
    return (q.probs.T * batch.weights[None]).astype(wide())


def sum_of_logs(
    probs: Float[Array, "component outcome"], counts: Float[Array, "row outcome"]
) -> Float[Array, "component row"]:
    """Σ count·log p as one matrix product, in which 0·log 0 is 0."""
    impossible = -1e25
    logs = jnp.where(probs > 0, jnp.log(jnp.where(probs > 0, probs, 1)), impossible)
    total = logs.astype(counts.dtype) @ counts.T
    return jnp.where(total > impossible / 2, total, -jnp.inf)


def per_column(name: str, value: Any, lowest: int) -> int | tuple[int, ...]:
    """One whole number for all columns, or one for each."""
    if np.ndim(value) == 0:
        return whole_number(name, value, lowest)
    return tuple(whole_number(f"each of {name}", one, lowest) for one in value)


def check_length(name: str, value: int | tuple[int, ...], data: Dataset) -> None:
    """Raise a ValueError unless a `per_column` value suits the data."""
    if isinstance(value, tuple) and len(value) != data.n_columns:
        raise ValueError(
            f"{name} has {len(value)} entries, but the data has {data.n_columns} columns; give "
            "one number, or one for each column"
        )


def _per_cell(params: Params) -> Params:
    return jax.tree.map(lambda a: a[..., None], cast_floats(params, wide()))
