"""The iteration inside `lax.while_loop`, and `run`, its public form."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.batch import Batch, as_batch
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.precision import cast_floats, keeps_precision, wide
from jaxem.core.summary import summarise_traced
from jaxem.engine.blocks import Blocks, block_size, pack_traced
from jaxem.engine.iteration import State, begin, step
from jaxem.engine.reduction import TracedPasses
from jaxem.engine.verdict import Settings, Status

DEFAULT_TOL = 1e-8

# "auto" jumps only where an EM step closes less than half of the distance that is left.
_LEAST_JUMP = {"auto": 2.0, "em": np.inf, "squarem": 1.0}


class Result(NamedTuple):
    """What `run` returns: a pytree of arrays.

    Attributes:
        params: The last θ that passed the check.
        objective: The objective there.
        history: The objective at the start and after each iteration, then NaN up to `max_iter`.
        n_iter: The number of iterations.
        status: The value of a `Status`.
    """

    params: Params
    objective: Float[Array, ""]
    history: Float[Array, " iteration"]
    n_iter: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Any:
        """Whether the status is `Status.CONVERGED`."""
        return self.status == Status.CONVERGED.value


def make_settings(model: LatentVariableModel, tol: Any, max_iter: int, algorithm: str) -> Settings:
    """Check the user's arguments, and fill in the default tolerance."""
    exhaustive: Any = False
    if tol is None:
        tol = 0.0 if model.hard else DEFAULT_TOL
    else:
        tol = number("tol", tol)
        exhaustive = tol == 0
    least_jump = _LEAST_JUMP[one_of("algorithm", algorithm, _LEAST_JUMP)]
    return Settings(tol, exhaustive, whole_number("max_iter", max_iter, 0), least_jump, True)


def check_model_type(model: Any) -> None:
    """Refuse anything that is not a model, such as a family, a class or the data."""
    if not isinstance(model, LatentVariableModel):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"the model must be a LatentVariableModel, such as GMM(2) or Mixture(family, 2); "
            f"got {what}"
        )


def iterate(
    n_slots: int,
    model: LatentVariableModel,
    state: State,
    settings: Settings,
    blocks: Blocks,
    n_steps: Any,
) -> tuple[State, Float[Array, " slot"]]:
    """Take up to `n_steps` steps, and return the objective of each accepted iteration too."""
    first = state.scalars.n_iter + 1

    def goes_on(carry: tuple[State, Array, Any]) -> Any:
        return (carry[0].scalars.status == Status.RUNNING.value) & (carry[2] < n_steps)

    def one_step(carry: tuple[State, Array, Any]) -> tuple[State, Array, Any]:
        state = step(model, carry[0], settings, TracedPasses(blocks))
        now = state.scalars
        slot = jnp.maximum(now.n_iter - first, 0).astype(jnp.int32)
        return state, carry[1].at[slot].set(now.level.objective), carry[2] + 1

    return lax.while_loop(goes_on, one_step, (state, jnp.full(n_slots, jnp.nan, wide()), 0))[:2]


@keeps_precision
def run(
    model: LatentVariableModel,
    params: Params,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    tol: Any = None,
    max_iter: int = 1000,
    algorithm: str = "auto",
    missing: bool = False,
) -> Result:
    """Run EM from `params` as a pure function, for use under `jit` and `vmap`.

    It makes the same check as `fit`, but reports through `Result.status` and raises nothing.

    Args:
        model: Any model. It may be an argument of the transformed function.
        params: The start.
        data: Rows by columns, or one column.
        weights: How many times each row counts.
        labels: Known components, with -1 for unknown.
        tol: As in `fit`. It may be traced.
        max_iter: The most iterations. It is static, since it sets the length of the history.
        algorithm: As in `fit`.
        missing: Whether traced data may hold NaN cells. Concrete data is inspected.
    """
    check_model_type(model)
    settings = make_settings(model, tol, max_iter, algorithm)
    batch = as_batch(data, weights, labels)
    if missing:
        batch = batch.replace(missing=batch.centred.shape[1])
    return _run(model, params, batch, settings, max_iter)


@functools.partial(jax.jit, static_argnums=4)
def _run(
    model: LatentVariableModel, params: Params, batch: Batch, settings: Settings, max_iter: int
) -> Result:
    with jax.default_matmul_precision("highest"):
        n_rows, n_columns = batch.centred.shape
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
        model = model.adapt(summary)
        dtype = jnp.result_type(batch.dtype, *jax.tree.leaves(params))
        params = model.project(jax.tree.map(lambda a: jnp.asarray(a, wide()), params))
        origin = summary.centre if model.shift_invariant else jnp.zeros(n_columns)
        blocks = pack_traced(batch, origin, block_size(model.width(params, n_columns), n_rows))
        state = begin(params)
        state = state._replace(packed=jnp.asarray(state.packed) + 0)
        state, history = iterate(max_iter + 1, model, state, settings, blocks, np.inf)
        end = state.scalars
        params = model.conclude(state.params, end.level.log_evidence / end.level.weight)
        n_iter, status = jnp.maximum(end.n_iter, 0).astype(jnp.int32), end.status.astype(jnp.int32)
        return Result(cast_floats(params, dtype), end.level.objective, history, n_iter, status)
