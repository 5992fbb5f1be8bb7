"""Coordinates for the model's real parameter space, and derivatives through its steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.constraints import Constraint, from_free, held, to_free
from jaxem.core.model import Largest, LatentVariableModel, Params, Search

Vector = Float[Array, " entry"]

UPHILL = 1e-5
"""A step in a free coordinate that is small, yet clear of rounding."""


def flatten(tree: Any) -> Vector:
    """All the entries of a pytree, in one vector."""
    return ravel_pytree(tree)[0]


def negligible(dtype: Any) -> float:
    """A number that is 0 for every purpose, but whose inverse can still be squared."""
    return float(jnp.finfo(dtype).tiny) ** 0.4


def inside(theta: Vector) -> Vector:
    """θ moved off 0 and 1 by too little to matter, so that its logarithms have derivatives."""
    least = negligible(theta.dtype)
    theta = theta + jnp.where(jnp.abs(theta) < least, least, 0)
    return theta - jnp.where(theta == 1, jnp.finfo(theta.dtype).epsneg, 0)


def chart(model: LatentVariableModel, params: Params) -> tuple[Callable[[Vector], Vector], Vector]:
    """A smooth map from a change in free coordinates to a valid θ, and the change 0.

    Free coordinates know nothing of tied, shared or fixed values, so `project` follows them. The
    map's range is then right, though several changes may give the same θ.
    """
    constraints = model.constraints_of(params)
    free, unravel = ravel_pytree(to_free(constraints, params))

    def move(change: Vector) -> Vector:
        return flatten(model.project(from_free(constraints, unravel(free + change), params)))

    return move, jnp.zeros_like(free)


def held_entries(model: LatentVariableModel, params: Params) -> np.ndarray:
    """Which entries of θ are declared to have no free coordinates."""
    masks = jax.tree.map(
        lambda kind, value: np.full(np.size(value), isinstance(kind, held)),
        model.constraints_of(params),
        params,
        is_leaf=lambda node: isinstance(node, Constraint),
    )
    return np.concatenate(jax.tree.leaves(masks))


def climbs(model: LatentVariableModel, params: Params, batch: Batch) -> bool:
    """Whether the M-step is a numerical search, and not a formula or a choice among rows."""
    found = []

    def trace(model: LatentVariableModel, params: Params, batch: Batch) -> None:
        step = model.maximise(params, model.statistics(params, batch, model.infer(params, batch)))
        found.append(
            isinstance(step, Search) and not isinstance(step.statistics(model, batch), Largest)
        )

    jax.eval_shape(trace, model, params, batch)
    return found[0]


def reversible(function: Callable[..., Vector], *args: Any) -> Vector:
    """`function(*args)`, open to reverse-mode derivatives even if it holds a `while_loop`.

    JAX differentiates such a loop only forwards, so there the whole Jacobian is built, once.
    """
    closed = jax.make_jaxpr(function)(*args)
    if not _has_while(closed.jaxpr):
        return function(*args)
    leaves = [*closed.consts, *jax.tree.leaves(args)]

    def evaluate(*leaves: Any) -> Vector:
        n = len(closed.consts)
        return jax.core.eval_jaxpr(closed.jaxpr, leaves[:n], *leaves[n:])[0]

    def rule(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
        of_moving, values, changes = split_moving(evaluate, primals, tangents)
        point, unravel = ravel_pytree(values)

        def column(unit: Vector) -> Vector:
            return jax.jvp(lambda p: of_moving(unravel(p)), (point,), (unit,))[1]

        columns = jax.lax.map(column, jnp.eye(len(point), dtype=point.dtype))
        return evaluate(*primals), flatten(changes).astype(columns.dtype) @ columns

    wrapped = jax.custom_jvp(evaluate)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(*leaves)


def is_moving(tangent: Any) -> bool:
    """Whether a derivative is being taken with respect to this leaf."""
    is_zero = isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    return not is_zero and tangent.dtype != jax.dtypes.float0


def split_moving(
    function: Callable[..., Any], primals: Any, tangents: Any
) -> tuple[Callable[[list[Array]], Any], list[Array], list[Array]]:
    """`function` of only the leaves that have a tangent, then those leaves and their tangents.

    Leaving the others out saves work, and avoids 0 × ∞ where their derivative is infinite.
    """
    leaves, layout = jax.tree.leaves(primals), jax.tree.structure(primals)
    changes = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if is_moving(t)}

    def of_moving(values: list[Array]) -> Any:
        moved = dict(zip(changes, values, strict=True))
        return function(*jax.tree.unflatten(layout, [moved.get(*a) for a in enumerate(leaves)]))

    return of_moving, [jnp.asarray(leaves[i]) for i in changes], list(changes.values())


def _has_while(jaxpr: Any) -> bool:
    if any(eqn.primitive.name == "while" for eqn in jaxpr.eqns):
        return True
    inner = (getattr(p, "jaxpr", p) for eqn in jaxpr.eqns for p in jax.tree.leaves(eqn.params))
    return any(_has_while(part) for part in inner if hasattr(part, "eqns"))
