"""The derivative of a fit, from the equation that holds at its end and not from its iterations.

Write a for the inputs: the data, the weights and the model's own numbers. EM ends where
θ = F(θ, a), so (I - ∂F/∂θ) dθ = ∂F/∂a da. A numerical M-step has no useful derivative, so there
the equation is that the objective's gradient vanishes along the model's parameter space.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from jaxem.core.batch import Batch
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.precision import cast_floats
from jaxem.engine.blocks import Blocks
from jaxem.engine.reduction import Term, merge, reduce_blocks
from jaxem.engine.solvers import least_residual, pseudo_inverse
from jaxem.engine.space import (
    UPHILL,
    Vector,
    chart,
    climbs,
    flatten,
    held_entries,
    inside,
    negligible,
    reversible,
)

Inputs = list[Array]
Problem = Callable[[Inputs], tuple[LatentVariableModel, Blocks]]
"""The adapted model and the laid-out data, as a function of the inputs."""


def respond(
    problem: Problem, inputs: Inputs, changes: Inputs, params: Params, model_moves: bool
) -> tuple[Params, Array]:
    """How the concluded θ and the objective at a fixed point change with the inputs.

    `model_moves` says whether any of the model's own numbers is among them.
    """
    theta, unravel = ravel_pytree(params)
    model, blocks = problem(inputs)
    if model.constraints_of(params) is not None and climbs(model, params, blocks.batch(0)):
        theta = inside(theta)
        change, is_flat = _at_stationary_point(problem, inputs, changes, unravel(theta)), False
    else:
        theta, change, is_flat = _at_fixed_point(problem, inputs, changes, params, model_moves)

    def finish(theta: Vector, scored: Vector, inputs: Inputs) -> tuple[Params, Array]:
        (model, blocks), params = problem(inputs), unravel(theta)
        evidence = _total(log_evidence, (model, unravel(scored)), blocks)
        objective = evidence + model.log_prior(params)
        return model.conclude(params, evidence / blocks.total_weight), objective

    tangents = (change, jnp.where(is_flat, 0, change), changes)
    return jax.jvp(finish, (theta, theta, inputs), tangents)[1]


def _at_fixed_point(
    problem: Problem, inputs: Inputs, changes: Inputs, params: Params, model_moves: bool
) -> tuple[Vector, Vector, Any]:
    """Solve (I - ∂F/∂θ) dθ = ∂F/∂a da, in units that make the entries of θ comparable.

    Returns:
        θ; dθ; and whether the log evidence's slope in θ is mere rounding. Where θ is not
        identified, as loadings are not, the transposed system has no solution for such a slope.
    """
    theta, unravel = ravel_pytree(params)
    scale, is_carried, is_empty = _sensitivity(*lax.stop_gradient((*problem(inputs), params)))
    inward = lax.stop_gradient(jnp.where(is_carried, 0, inside(theta) - theta))

    def em_step(point: Vector, inputs: Inputs) -> Vector:
        model, blocks = problem(inputs)
        stats = _total(statistics, (model, unravel(point + inward)), blocks)
        # An empty component stays empty, and the 0 / 0 in its M-step reaches no input.
        stats = jax.tree.map(lambda empty, s: jnp.where(empty, 0, s), is_empty, stats)
        new = reversible(functools.partial(m_step, model), unravel(point), stats)
        # An entry that the M-step only hands on has the value that `project` gave the start.
        start = lax.stop_gradient(theta)
        if model_moves:
            start = reversible(lambda: flatten(model.project(lax.stop_gradient(params))))
        return jnp.where(is_carried, start, new).astype(theta.dtype)

    def solve(product: Any, b: Vector, unit: Vector) -> Vector:
        return unit * least_residual(lambda v: product(unit * v) / unit, b / unit)

    push = jax.jvp(lambda inputs: em_step(theta, inputs), (inputs,), (changes,))[1]
    product = jax.linearize(lambda point: point - em_step(point, inputs), theta)[1]
    solvers = (functools.partial(solve, unit=unit) for unit in (scale, 1 / scale))
    model, blocks = lax.stop_gradient(problem(inputs))
    point, way = lax.stop_gradient((theta + inward, scale * _nudge(theta)))
    slope = jax.jvp(lambda t: _total(log_evidence, (model, unravel(t)), blocks), (point,), (way,))[
        1
    ]
    is_flat = jnp.abs(slope) < jnp.finfo(theta.dtype).eps ** 0.5 * blocks.total_weight
    return theta + inward, lax.custom_linear_solve(product, push, *solvers), is_flat


def _nudge(theta: Vector) -> Vector:
    """A direction that is special to no model."""
    return 1 + jnp.sin(jnp.arange(len(theta), dtype=theta.dtype)) / 2


def _sensitivity(
    model: LatentVariableModel, blocks: Blocks, params: Params
) -> tuple[Vector, Bool[Array, " entry"], Any]:
    """Shake the data, and see what moves.

    Returns:
        A typical move of each entry, which entries the M-step only hands on, and which statistics
        stay at 0.
    """
    theta, unravel = ravel_pytree(params)

    def shaken(amount: Array, batch: Batch) -> Any:
        row = batch.index.astype(batch.dtype) + 1
        x, deviation = batch.centred, jnp.nan_to_num(jnp.nanstd(batch.centred, axis=0))
        shift = jnp.sin(row[:, None] ** 1.3 + jnp.arange(x.shape[1], dtype=x.dtype)[None])
        batch = batch.replace(
            centred=x + amount * shift * jnp.where(deviation > 0, deviation, 1)[None],
            weights=batch.weights + amount * jnp.cos(row**1.5) * batch.weights.mean(),
        )
        return statistics(model, params, batch)

    zero = jnp.zeros((), theta.dtype)
    stats, shake = jax.jvp(lambda a: _total(shaken, (a,), blocks), (zero,), (zero + 1,))
    moved = jax.jvp(lambda s: m_step(model, params, s), (stats,), (shake,))[1]
    kept = jax.jvp(lambda t: m_step(model, unravel(t), stats), (theta,), (_nudge(theta),))[1]
    least = negligible(theta.dtype)
    size = jnp.where(jnp.abs(theta) > least, jnp.abs(theta), 1)
    return (
        jnp.where(jnp.abs(moved) > least, jnp.abs(moved), size),
        (moved == 0) & (kept != 0),
        jax.tree.map(lambda value, change: (value == 0) & ~(jnp.abs(change) > 0), stats, shake),
    )


def _at_stationary_point(
    problem: Problem, inputs: Inputs, changes: Inputs, params: Params
) -> Vector:
    """With θ = G(u, a) and g the objective's gradient in u, solve ∂g/∂u du = -∂g/∂a da."""
    unravel, zero = ravel_pytree(params)[1], chart(problem(inputs)[0], params)[1]

    def move(u: Vector, inputs: Inputs) -> Vector:
        return reversible(chart(problem(inputs)[0], params)[0], u)

    def gradient(u: Vector, inputs: Inputs) -> Vector:
        model, blocks = problem(inputs)
        there = unravel(inside(move(u, inputs)))
        slope = flatten(_total(jax.grad(log_evidence, argnums=1), (model, there), blocks))
        slope += flatten(jax.grad(log_prior, argnums=1)(model, there))
        return reversible(jax.jacfwd(lambda u: slope @ chart(model, params)[0](u)), u)

    # Where `project` blocks the way uphill, the coordinate is on a floor or a cap, and stays there.
    slope, push = jax.jvp(lambda inputs: gradient(zero, inputs), (inputs,), (changes,))
    uphill, still = lax.stop_gradient((UPHILL * jnp.sign(slope), inputs))
    is_free = jax.jacfwd(chart(problem(still)[0], params)[0])(uphill).any(axis=0)

    product = jax.linearize(lambda u: is_free * gradient(is_free * u, inputs), zero)[1]
    invert = pseudo_inverse(lambda v: lax.stop_gradient(product(v)), zero)
    change = lax.custom_linear_solve(product, -push, lambda _, b: invert(b), symmetric=True)
    change = jax.jvp(move, (zero, inputs), (change, changes))[1]
    if not (is_held := held_entries(problem(inputs)[0], params)).any():
        return change

    # A held entry may report something, such as a component's share, that the M-step works out.
    def report(theta: Vector, inputs: Inputs) -> Vector:
        model, blocks = problem(inputs)
        stats = _total(statistics, (model, unravel(theta)), blocks)
        return reversible(functools.partial(m_step, model), unravel(theta), stats)

    reported = jax.jvp(report, (flatten(params), inputs), (change, changes))[1]
    return jnp.where(is_held, reported, change)


def possible_rows(model: LatentVariableModel, params: Params, blocks: Blocks) -> Array:
    """Whether each row has a finite log evidence."""
    evidence = lax.map(
        lambda i: model.infer(params, blocks.batch(i)).log_evidence, jnp.arange(len(blocks.x))
    )
    return jnp.isfinite(evidence).reshape(-1)[: blocks.n_rows]


def statistics(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    """The E-step's statistics on one batch."""
    return model.statistics(params, batch, model.infer(params, batch))


def m_step(model: LatentVariableModel, params: Params, stats: Any) -> Vector:
    """The M-step, as one vector."""
    return flatten(model.m_step(params, stats))


def log_evidence(model: LatentVariableModel, params: Params, batch: Batch) -> Array:
    """One batch's share of the objective."""
    return batch.weights @ model.infer(params, batch).log_evidence


def log_prior(model: LatentVariableModel, params: Params) -> Array:
    """The log prior, as an array even where it is a plain 0."""
    return cast_floats(model.log_prior(params) + 0.0, flatten(params).dtype)


def _total(term: Term, args: tuple[Any, ...], blocks: Blocks) -> Any:
    """The reduction, with a reverse pass that redoes each block's work and stores none of it."""
    index = jnp.arange(len(blocks.x) * blocks.size, dtype=jnp.int32).reshape(len(blocks.x), -1)
    rows = {"x": blocks.x, "weights": blocks.weights, "labels": blocks.labels}
    rows["is_first"] = blocks.is_first
    rows["index"] = jnp.minimum(index, blocks.n_rows - 1)
    rows = jax.tree.map(lambda a: a[:, None], rows)

    @jax.checkpoint
    def one(block: dict[str, Any]) -> Any:
        return reduce_blocks(term, args, blocks.replace(**block), 0, 1)

    first = jax.tree.map(lambda a: a[0], rows)
    if len(blocks.x) == 1:
        return one(first)
    zero = reduce_blocks(term, *lax.stop_gradient((args, blocks)), 0, 0)
    return lax.scan(lambda total, block: (merge(total, one(block)), None), zero, rows)[0]
