"""Components with nothing to learn but their weight, for use in a `Union`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.model import Params
from jaxem.core.summary import Summary


class Known(Family):
    """A distribution with no parameters. It stands for one component."""

    constraints: Any = {}
    _size: int

    def validate(self, data: Dataset) -> None:
        """There must be one value for all columns, or one for each."""
        if self._size not in (1, data.n_columns):
            raise ValueError(
                f"{self!r} has {self._size} columns, but the data has {data.n_columns}; give one "
                "number, or one for each column"
            )


class Constant(Known):
    """All mass on one row. `Union(Constant(0), Poisson())` is the zero-inflated Poisson.

    Args:
        value: One number for all columns, or one for each.
        exclusive: Whether such a row can come from no other component, as when those are
            continuous. By default it is True beside a continuous family and False beside counts.
    """

    def __init__(self, value: Any = 0.0, exclusive: bool | None = None) -> None:
        if not isinstance(exclusive, bool | None):
            raise TypeError(f"exclusive must be True, False or None, not {exclusive!r}")
        self.value, self.exclusive = _per_column("value", value), exclusive
        self._size = self.value.size

    def matches(self, x: Any) -> Bool[Array, "*row"]:
        """Whether each row is the value, in the rows' own precision."""
        value = self.value.astype(x.dtype) if x.dtype.kind == "f" else self.value
        return (x == value.reshape(*[1] * (x.ndim - 1), -1)).all(axis=-1)

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """0 at the value, and -∞ elsewhere."""
        return jnp.where(self.matches(x), 0.0, -jnp.inf)

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """The value."""
        return jnp.asarray(self.value)

    def adapt(self, summary: Summary, n_components: int) -> "Constant":
        """One value for each column."""
        return self.replace(value=self.value + 0 * summary.centre)

    def __repr__(self) -> str:
        exclusive = "" if self.exclusive is None else f", exclusive={self.exclusive}"
        return f"Constant({_shown(self.value)}{exclusive})"


class Uniform(Known):
    """An even density on a box, which takes in rows that no other component explains.

    Args:
        low: The box's lower edge, for all columns or for each, such as `X.min(axis=0)`.
        high: Its upper edge.
    """

    handles_missing = True

    def __init__(self, low: Any, high: Any) -> None:
        low, high = _per_column("low", low), _per_column("high", high)
        if len({low.size, high.size} - {1}) > 1 or not (low < high).all():
            raise ValueError(f"low must be below high in every column; got {low} and {high}")
        self.low, self.high = low + 0 * high, high + 0 * low
        self._size = self.low.size

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """-Σ log (high - low) over the observed cells, inside the box."""
        is_outside = (x < self.low.astype(x.dtype)) | (x > self.high.astype(x.dtype))
        each = jnp.where(is_outside, -jnp.inf, -jnp.log(self.high - self.low))
        return jnp.where(jnp.isnan(x), 0, each).sum()

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """A point in the box."""
        return self.low + (self.high - self.low) * jax.random.uniform(key, self.low.shape)

    def adapt(self, summary: Summary, n_components: int) -> "Uniform":
        """One edge for each column."""
        return self.replace(low=self.low + 0 * summary.centre, high=self.high + 0 * summary.centre)

    def __repr__(self) -> str:
        return f"Uniform({_shown(self.low)}, {_shown(self.high)})"


def _per_column(name: str, value: Any) -> np.ndarray:
    values = np.atleast_1d(np.array(value, float))
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{name} must be a finite number, or one for each column: {value!r}")
    return values


def _shown(values: Any) -> str:
    if not isinstance(values, np.ndarray):
        return "..."
    if (values == values[0]).all():
        return f"{values[0]:.5g}"
    return f"[{', '.join(f'{value:.5g}' for value in values[:4])}{', ...' * (len(values) > 4)}]"
