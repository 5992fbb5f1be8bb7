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
from jaxem.core.convert import aligned
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.precision import cast_floats, keeps_precision, wide
from jaxem.core.sequences import join
from jaxem.core.summary import summarise_traced
from jaxem.engine.blocks import Blocks, block_size, pack_traced
from jaxem.engine.groups import in_groups
from jaxem.engine.implicit import possible_rows, respond
from jaxem.engine.iteration import State, begin, step
from jaxem.engine.reduction import TracedPasses
from jaxem.engine.shards import Shards
from jaxem.engine.space import is_moving, split_moving
from jaxem.engine.verdict import ROUNDING_MULTIPLE, Settings, Status

DEFAULT_TOL = 1e-9

# "auto" jumps only where that should gain at least half an EM step.
_LEAST_JUMP = {"auto": 0.5, "em": np.inf, "squarem": 0.0}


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
    blocks: Blocks | Shards,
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
    lengths: Any = None,
    tol: Any = None,
    max_iter: int = 1000,
    algorithm: str = "auto",
    missing: bool = False,
) -> Result:
    """Run EM from `params` as a pure function, for use under `jit`, `vmap` and `grad`.

    It makes the same check as `fit`, but reports through `Result.status` and raises nothing.

    The result's `params` and `objective` have derivatives with respect to the data, the weights
    and the model's floats. They are those of the optimum, so the start's is 0, and all are NaN if
    the run failed or was cut off while still climbing.

    Args:
        model: Any model. It may be an argument of the transformed function.
        params: The start.
        data: Rows by columns, or one column.
        weights: How many times each row counts.
        labels: Known components, with -1 for unknown.
        lengths: As in `fit`. They are static.
        tol: As in `fit`. It may be traced.
        max_iter: The most iterations. It is static, since it sets the length of the history.
        algorithm: As in `fit`.
        missing: Whether traced data may hold NaN cells. Concrete data is inspected.
    """
    check_model_type(model)
    settings = make_settings(model, tol, max_iter, algorithm)
    data, lengths = join(model, data, lengths)
    data = aligned(model, data)[0]
    batch = as_batch(data, weights, labels, lengths)
    if missing:
        batch = batch.replace(missing=batch.centred.shape[1])
    # The batch overwrites a row of weight 0, but the derivative by that weight needs the row.
    given = None
    if isinstance(weights, jax.core.Tracer):
        given = jnp.asarray(data, batch.dtype).reshape(batch.centred.shape)
    return _compiled_run(max_iter, model, params, batch, settings, given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(
    max_iter: int,
    model: LatentVariableModel,
    params: Params,
    batch: Batch,
    settings: Settings,
    given: Float[Array, "row column"] | None,
) -> Result:
    with jax.default_matmul_precision("highest"):
        model, origin = _adapt(model, batch)
        dtype = jnp.result_type(batch.dtype, *jax.tree.leaves(params))
        params = model.project(jax.tree.map(lambda a: jnp.asarray(a, wide()), params))
        blocks = _lay_out(model, params, batch, origin)
        state = begin(model, params)
        state = state._replace(packed=jnp.asarray(state.packed) + 0)
        loop = functools.partial(iterate, max_iter + 1, n_steps=np.inf)
        size = model.width(params, len(origin)) * len(batch.centred)
        state, history = in_groups(loop, size, model, state, settings, blocks)
        end = state.scalars
        params = model.conclude(state.params, end.level.log_evidence / end.level.weight)
        n_iter, status = jnp.maximum(end.n_iter, 0).astype(jnp.int32), end.status.astype(jnp.int32)
        return Result(cast_floats(params, dtype), end.level.objective, history, n_iter, status)


_compiled_run = jax.jit(_run, static_argnums=0)


def _adapt(model: LatentVariableModel, batch: Batch) -> tuple[LatentVariableModel, Array]:
    """The model scaled to the data, and the point to centre the data on."""
    summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
    model = model.adapt(summary)
    origin = summary.centre if model.shift_invariant else jnp.zeros(len(summary.centre))
    return model, lax.stop_gradient(origin)


def _lay_out(model: LatentVariableModel, params: Params, batch: Batch, origin: Array) -> Blocks:
    n_rows, n_columns = batch.centred.shape
    return pack_traced(batch, origin, block_size(model.width(params, n_columns), n_rows))


@functools.partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(max_iter: int, primals: Any, tangents: Any) -> tuple[Result, Result]:
    """Differentiate the optimum, which costs the same however many iterations led to it."""
    result = _compiled_run(max_iter, *primals)
    model, _, batch, _, given = primals
    params = cast_floats(result.params, wide())
    zeros = jax.tree.map(_no_change, result)

    def problem(model: LatentVariableModel, batch: Batch) -> tuple[LatentVariableModel, Blocks]:
        batch = cast_floats(batch, wide())
        if is_restored is not None:
            batch = batch.replace(centred=jnp.where(is_restored[:, None], given, batch.centred))
        model, origin = _adapt(model, batch)
        return model, _lay_out(model, params, batch, origin)

    with jax.default_matmul_precision("highest"):
        is_restored = None
        if given is not None and is_moving(tangents[2].weights):
            adapted, origin = _adapt(model, batch)
            blocks = _lay_out(adapted, params, batch.replace(centred=given), origin)
            is_restored = (batch.weights == 0) & possible_rows(adapted, params, blocks)
        of_moving, inputs, changes = split_moving(problem, (model, batch), tangents[0:3:2])
        if not inputs:
            return result, zeros
        is_optimum = _is_at_optimum(result, batch)
        changes = [c * jnp.where(is_optimum, 1, jnp.nan).astype(c.dtype) for c in changes]
        model_moves = any(map(is_moving, jax.tree.leaves(tangents[0])))
        change, objective = respond(of_moving, inputs, changes, params, model_moves)
    change = jax.tree.map(lambda c, value: c.astype(value.dtype), change, result.params)
    return result, zeros._replace(params=change, objective=objective)


def _is_at_optimum(result: Result, batch: Batch) -> Array:
    """Whether the run converged, or had stopped gaining when its iterations ran out."""
    gain = result.objective - result.history[result.n_iter - 1]
    noise = ROUNDING_MULTIPLE * jnp.finfo(batch.dtype).eps * jnp.abs(result.objective)
    is_level = (result.n_iter > 0) & (gain <= DEFAULT_TOL * batch.weights.sum() + noise)
    return result.converged | ((result.status == Status.MAX_ITER.value) & is_level)


def _no_change(value: Array) -> Any:
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    return jnp.zeros_like(value) if is_float else np.zeros(value.shape, jax.dtypes.float0)
