"""Where a parameter may lie, as a map to and from free coordinates.

Each map acts on the trailing axes, so one constraint serves one component or a stack of them.
"""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Float

from jaxem.core.linalg import diagonal, factorise
from jaxem.core.module import Module

Shape = tuple[int, ...]
Values = Float[Array, "..."]


class Constraint(Module):
    """A set of valid values, with a smooth map from all of ℝⁿ onto it.

    Attributes:
        shape: The shape of one component's value; None for one value per column.
    """

    description = "finite"
    is_elementwise = True

    def __init__(self, shape: int | Shape | None = None) -> None:
        self.shape = (shape,) if isinstance(shape, int) else shape

    @abstractmethod
    def to_free(self, value: Values) -> Values:
        """The free coordinates of a valid value."""

    @abstractmethod
    def from_free(self, free: Values) -> Values:
        """The valid value at any free coordinates."""

    def holds(self, value: np.ndarray) -> bool:
        """Whether `value` is valid."""
        return bool(np.isfinite(value).all())

    def neutral(self, n_columns: int) -> np.ndarray:
        """One component's value where the free coordinates are zero."""
        return np.zeros(self.shape_for(n_columns))

    def shape_for(self, n_columns: int) -> Shape:
        """The shape of one component's value."""
        return (n_columns,) if self.shape is None else tuple(self.shape)

    def n_free(self, shape: Shape) -> int:
        """The number of free coordinates in a value of this shape."""
        return int(np.prod(shape))


class real(Constraint):
    """Any real number. `scale` is a typical size, which makes the free coordinate unitless."""

    def __init__(self, shape: int | Shape | None = None, scale: Any = 1.0) -> None:
        super().__init__(shape)
        self.scale = scale

    def to_free(self, value: Values) -> Values:
        return value / jnp.broadcast_to(self.scale, value.shape).astype(value.dtype)

    def from_free(self, free: Values) -> Values:
        return free * jnp.broadcast_to(self.scale, free.shape).astype(free.dtype)


class positive(Constraint):
    """A number above 0."""

    description = "positive"

    def to_free(self, value: Values) -> Values:
        return jnp.log(value)

    def from_free(self, free: Values) -> Values:
        return jnp.exp(free)

    def holds(self, value: np.ndarray) -> bool:
        return super().holds(value) and bool((value >= 0).all())

    def neutral(self, n_columns: int) -> np.ndarray:
        return np.ones(self.shape_for(n_columns))


class unit_interval(Constraint):
    """A probability."""

    description = "between 0 and 1"

    def to_free(self, value: Values) -> Values:
        return logit(value)

    def from_free(self, free: Values) -> Values:
        return jax.nn.sigmoid(free)

    def holds(self, value: np.ndarray) -> bool:
        return bool(((value >= 0) & (value <= 1)).all())

    def neutral(self, n_columns: int) -> np.ndarray:
        return np.full(self.shape_for(n_columns), 0.5)


class simplex(Constraint):
    """Probabilities that sum to 1 along the last axis."""

    description = "non-negative and sum to 1"
    is_elementwise = False

    def to_free(self, value: Values) -> Values:
        return jnp.log(value[..., 1:]) - jnp.log(value[..., :1])

    def from_free(self, free: Values) -> Values:
        first = jnp.zeros((*free.shape[:-1], 1), free.dtype)
        return jax.nn.softmax(jnp.concatenate([first, free], axis=-1))

    def holds(self, value: np.ndarray) -> bool:
        return bool((value >= 0).all() and np.allclose(value.sum(axis=-1), 1, atol=1e-3))

    def neutral(self, n_columns: int) -> np.ndarray:
        shape = self.shape_for(n_columns)
        return np.full(shape, 1 / shape[-1])

    def n_free(self, shape: Shape) -> int:
        return super().n_free((*shape[:-1], shape[-1] - 1))


class positive_definite(Constraint):
    """A covariance matrix, columns by columns unless a shape is given.

    The free coordinates are the lower triangle of its Cholesky factor, with each row divided by
    its diagonal entry and that entry replaced by its logarithm. A change of units only shifts them.
    """

    description = "symmetric and positive definite"
    is_elementwise = False

    def to_free(self, value: Values) -> Values:
        factor = factorise(value)[0]
        pivots = diagonal(factor)[..., None]
        free = jnp.where(self._on_diagonal(factor), jnp.log(pivots), factor / pivots)
        return free[(..., *np.tril_indices(value.shape[-1]))]

    def from_free(self, free: Values) -> Values:
        size = int(np.sqrt(2 * free.shape[-1]))
        places = np.zeros((size, size), np.int32)
        places[np.tril_indices(size)] = np.arange(free.shape[-1])
        lower = jnp.tril(free[..., places])
        factor = jnp.exp(diagonal(lower))[..., None] * jnp.where(self._on_diagonal(lower), 1, lower)
        return factor @ factor.mT

    def holds(self, value: np.ndarray) -> bool:
        variance = np.diagonal(value, axis1=-2, axis2=-1)
        if not super().holds(value) or (variance <= 0).any():
            return False
        correlation = value / np.sqrt(variance[..., None] * variance[..., None, :])
        is_symmetric = np.allclose(correlation, np.swapaxes(correlation, -1, -2), atol=1e-5)
        return bool(is_symmetric and (np.linalg.eigvalsh(correlation) > -1e-6).all())

    def neutral(self, n_columns: int) -> np.ndarray:
        shape = self.shape_for(n_columns)
        return np.broadcast_to(np.eye(shape[-1]), shape)

    def shape_for(self, n_columns: int) -> Shape:
        shape = super().shape_for(n_columns)
        return shape * 2 if len(shape) == 1 else shape

    def n_free(self, shape: Shape) -> int:
        return super().n_free(shape[:-1]) * (shape[-1] + 1) // 2

    @staticmethod
    def _on_diagonal(matrices: Values) -> np.ndarray:
        return np.broadcast_to(np.eye(matrices.shape[-1], dtype=bool), matrices.shape)


class held(Constraint):
    """A value that is carried in θ but has no free coordinates."""

    def to_free(self, value: Values) -> Values:
        return jnp.zeros(0, value.dtype)

    def from_free(self, free: Values) -> Values:
        raise TypeError("a held value has no free coordinates to come from")

    def n_free(self, shape: Shape) -> int:
        return 0


class shared(Constraint):
    """One value for all components, stored once for each along the first axis."""

    is_elementwise = False

    def __init__(self, each: Constraint, n_components: int) -> None:
        super().__init__(each.shape)
        self.each, self.n_components = each, n_components
        self.description = f"{each.description}, and the same in every component"

    def to_free(self, value: Values) -> Values:
        return self.each.to_free(value[0])

    def from_free(self, free: Values) -> Values:
        return jnp.repeat(self.each.from_free(free)[None], self.n_components, axis=0)

    def holds(self, value: np.ndarray) -> bool:
        return self.each.holds(value) and np.allclose(value, value[:1], rtol=1e-5, atol=0)

    def n_free(self, shape: Shape) -> int:
        return self.each.n_free(shape[1:])


def to_free(constraints: Any, params: Any) -> Any:
    """θ in free coordinates, given a pytree of constraints shaped like it."""
    return _map(lambda c, value: c.to_free(value), constraints, params)


def from_free(constraints: Any, free: Any, params: Any) -> Any:
    """θ at these free coordinates. Held values come from `params`."""
    return _map(
        lambda c, f, value: value if isinstance(c, held) else c.from_free(f),
        constraints,
        free,
        params,
    )


def count_free(constraints: Any, params: Any) -> int:
    """The number of free coordinates in θ."""
    return sum(jax.tree.leaves(_map(lambda c, a: c.n_free(np.shape(a)), constraints, params)))


def check(constraints: Any, params: Any, name: str) -> None:
    """Raise a ValueError that names the first invalid parameter."""

    def one(path: Any, constraint: Constraint, value: np.ndarray) -> None:
        if not constraint.holds(np.asarray(value)):
            raise ValueError(f"{name}{jax.tree_util.keystr(path)} must be {constraint.description}")

    jax.tree_util.tree_map_with_path(one, constraints, params, is_leaf=_is_constraint)


def _map(function: Any, constraints: Any, *trees: Any) -> Any:
    return jax.tree.map(function, constraints, *trees, is_leaf=_is_constraint)


def _is_constraint(node: Any) -> bool:
    return isinstance(node, Constraint)
