"""One family for each column in turn, so that a missing cell drops out."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments, configured
from jaxem.core.fixed import Fixed, keep_where
from jaxem.core.model import Params
from jaxem.core.summary import Summary


class Independent(Family):
    """p(x | θ) = Πⱼ p(xⱼ | θⱼ) over a row's observed cells, with the family's closed form if any.

    Args:
        family: One that has a single value of each parameter for each column.
    """

    handles_missing = True

    def __init__(self, family: Family) -> None:
        self.family = configured(family, (), None)
        self.shared, self.optimizer = self.family.shared, self.family.optimizer
        for name, kind in family.constraints.items():
            if kind.shape is not None or not kind.is_elementwise:
                raise TypeError(
                    f"Independent needs one value per column, but {name!r} of "
                    f"{type(family).__name__} has another shape; use a Product with one part for "
                    "each column"
                )
        self._centre: Any = 1.0

    @property
    def constraints(self) -> Any:
        """The family's."""
        return self.family.constraints

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """The sum over the observed cells."""
        values = jax.vmap(self.family.log_prob)(*_by_column((params, self._filled(x))))
        return jnp.where(jnp.isnan(x), 0, values).sum()

    def statistics(self, params: Params, x: Float[Array, " column"]) -> Any:
        """Each column's own `Moments`."""
        terms = jax.vmap(self.family.statistics)(*_by_column((params, self._filled(x))))
        zeros = jax.tree.map(jnp.zeros_like, terms)
        return Moments(~jnp.isnan(x), keep_where(jnp.isnan(x), zeros, terms))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """The family's, in each column that the component has seen."""
        new = jax.vmap(self.family.m_step)(_by_column(params), stats.total)
        new = {name: value.reshape(-1) for name, value in new.items()}
        return keep_where(stats.total.count == 0, params, new)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """If the family has an `m_step` for one component."""
        return type(self.family).m_step is not Family.m_step and self.family.is_closed_form(fixed)

    def log_prior(self, params: Params) -> Any:
        """The family's."""
        return self.family.log_prior(params)

    @property
    def has_prior(self) -> bool:
        """If the family has."""
        return self.family.has_prior

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One value for each column."""
        keys = jax.random.split(key, len(next(iter(params.values()))))
        return jax.vmap(self.family.sample)(keys, _by_column(params)).reshape(-1)

    def initial(self, summary: Summary) -> Params:
        """The family's."""
        return self.family.initial(summary)

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Keep a value of each column, to stand in for its missing cells."""
        return self.replace(_centre=summary.centre)

    def validate(self, data: Dataset) -> None:
        """The family's."""
        self.family.validate(data)

    def _filled(self, x: Array) -> Array:
        return jnp.where(jnp.isnan(x), jnp.asarray(self._centre, np.result_type(x)), x)


def _by_column(tree: Any) -> Any:
    return jax.tree.map(lambda a: a[:, None], tree)
