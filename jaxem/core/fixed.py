"""Parameters that the user holds at given values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxem.core.constraints import Constraint, simplex
from jaxem.core.model import Params

Fixed = Mapping[str, Any]
"""Values by parameter name. NaN marks an entry that is still free."""


def spread_out(value: Any, shape: tuple[int, ...]) -> Any:
    """A fixed value at the full shape of its parameter."""
    xp = np if isinstance(value, np.ndarray) else jnp
    return (
        xp.reshape(value, shape) if value.size == np.prod(shape) else xp.broadcast_to(value, shape)
    )


def overlay(params: Params, fixed: Fixed) -> Params:
    """θ with its fixed entries set."""
    params = dict(params)
    for name in fixed.keys() & params.keys():
        value = spread_out(fixed[name], jnp.shape(params[name]))
        params[name] = jnp.where(jnp.isnan(value), params[name], value)
    return params


def keep_where(condition: Bool[Array, " component"], old: Params, new: Params) -> Params:
    """The old θ for the components where `condition` holds, and the new θ for the rest."""

    def one(before: Array, after: Array) -> Array:
        return jnp.where(condition.reshape(-1, *[1] * (after.ndim - 1)), before, after)

    return jax.tree.map(one, old, new)


def count_fixed(constraint: Constraint, value: Any, fixed: Any) -> int:
    """The number of free coordinates that fixing removes."""
    if fixed is None:
        return 0
    is_fixed = ~np.isnan(spread_out(np.asarray(fixed), np.shape(value)))
    if constraint.is_elementwise:
        return int(is_fixed.sum())
    if is_fixed.ndim == 1 and isinstance(constraint, simplex):
        return min(int(is_fixed.sum()), len(is_fixed) - 1)
    whole = is_fixed.reshape(len(is_fixed), -1).all(axis=1)
    return int(whole.sum()) * constraint.n_free(is_fixed.shape[1:])


def check_fixed(fixed: Fixed, constraints: Mapping[str, Constraint], params: Params) -> None:
    """Raise a ValueError for a fixed value of the wrong name, shape or range."""
    for name, value in fixed.items():
        if name not in params:
            raise ValueError(f"cannot fix {name!r}: the parameters are {sorted(params)}")
        shape, constraint = np.shape(params[name]), constraints[name]
        try:
            full = spread_out(np.asarray(value), shape)
        except ValueError:
            raise ValueError(
                f"fixed[{name!r}] has shape {value.shape}, but needs {shape}"
            ) from None
        is_free = np.isnan(full)
        if name == "weights":
            rest = (1 - np.nansum(full)) / max(is_free.sum(), 1)
            full = np.where(is_free, rest, full)
        elif not constraint.is_elementwise and any(f.any() and not f.all() for f in is_free):
            raise ValueError(f"fixed[{name!r}] must fix all of a component's entries, or none")
        if not constraint.holds(np.where(np.isnan(full), params[name], full)):
            raise ValueError(f"fixed[{name!r}] must be {constraint.description}")
