"""The directions in which θ can move without leaving the model.

Tied, shared and fixed values make that space smaller than θ's entries suggest, and an equal volume
or shape makes it curved. Either of two smooth maps G covers it:

- The declared one: free coordinates, then `project`.
- The M-step from changed statistics. This needs no declaration, so it serves a model that has no
  constraints, or whose M-step ties or floors something that they do not mention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from jaxem.analysis.information import Information
from jaxem.core.batch import Batch, whole_batch
from jaxem.core.model import LatentVariableModel, Params, Stats, random_key
from jaxem.engine.driver import Driver
from jaxem.engine.implicit import m_step, statistics
from jaxem.engine.reduction import compiled
from jaxem.engine.space import UPHILL, Vector, chart, climbs, flatten, held_entries, reversible

STILL = 1e-4
"""A unit step that changes the objective by less than this is no move: θ is at a boundary."""

# The most gradient, in standard errors, at what still counts as a stationary point.
_LEVEL_IF_EXACT, _LEVEL_IF_NUMERICAL = 1e-4, 0.1


class Tangents(NamedTuple):
    """The model's parameter space near θ, for P entries and r real parameters.

    Attributes:
        basis: G's derivative, P × r.
        bend: ∇fᵀG″, r × r, which is what the space's own curvature adds to the Hessian.
        is_fixed: The entries that nothing moves.
        is_still: The entries that are not fixed, yet cannot move from where they are.
    """

    basis: np.ndarray
    bend: np.ndarray
    is_fixed: np.ndarray
    is_still: np.ndarray


def tangents(driver: Driver, params: Params, info: Information) -> Tangents:
    """The declared space if the fit is a stationary point in it, and otherwise the M-step's."""
    model, rng = driver.model, np.random.default_rng(0)
    if model.constraints_of(params) is None:
        return _from_m_step(driver, params, info, rng)
    zero = np.zeros(jax.eval_shape(lambda *args: chart(*args)[1], model, params).shape)
    move = _Map(_declared, (model, params), zero)
    jacobian, step = move.jacobian(zero), rng.uniform(4, 5, len(zero))
    # Take steps of about one standard error, but in a logarithm of at most 1: at a boundary,
    # that is no move at all.
    size, uncancelled = info.along(jacobian)
    sizes = np.sqrt(size + 1e-12 * uncancelled)
    is_straight = np.isclose(move.jacobian(step / 5), jacobian, rtol=1e-9, atol=0).all(axis=0)
    units = np.where((is_straight & (sizes > 0)) | (sizes > 1), sizes, 1)
    # Where `project` blocks the way uphill, the coordinate is on a floor or a cap.
    uphill = move.jacobian(UPHILL * np.sign(info.gradient @ jacobian))
    units[~uphill.any(axis=0)] = np.inf
    slopes = np.abs(info.gradient @ jacobian) / np.where(sizes > 0, sizes, 1) * (units < np.inf)
    # Only a very long step shows that a probability of 1 is free to leave it.
    moved = np.array([move(length * step) for length in (1, -1, 80, -80)])
    is_fixed = ((moved == move(zero)) | np.isnan(moved)).all(axis=0)

    if climbs(model, params, _example(driver)):
        units[slopes > _LEVEL_IF_NUMERICAL] = np.inf
    else:
        is_unused = (np.diag(info.complete) == 0) & (info.pull == 0) & ~is_fixed
        shaken = _nearby_m_step(driver, params, rng)
        moves = np.linalg.norm(info.pull[:, None] * jacobian / units, axis=1) > STILL
        moves &= ~jacobian[:, size < 1e-12 * uncancelled].any(axis=1)
        is_tied = _n_distinct(shaken, moves) < _n_distinct(move(step / 1e3 / units), moves)
        if is_tied or is_unused.any() or (slopes > _LEVEL_IF_EXACT).any():
            return _from_m_step(driver, params, info, rng)
    return _spanned(move, jacobian, 1 / units, is_fixed, info)


def reported_entries(driver: Driver, params: Params) -> np.ndarray:
    """The held entries that the M-step fills in, which describe the data and are no parameters."""
    if driver.model.constraints_of(params) is None:
        return np.zeros(len(flatten(params)), bool)
    if not (is_held := held_entries(driver.model, params)).any():
        return is_held
    first, second = (_nearby_m_step(driver, params, np.random.default_rng(i)) for i in range(2))
    return is_held & (first != second)


def _nearby_m_step(driver: Driver, params: Params, rng: np.random.Generator) -> np.ndarray:
    """The M-step from statistics that are each a little off."""
    stats = jax.device_get(driver.total(statistics, params))
    stats = jax.tree.map(lambda a: a * rng.uniform(1, 1.001, a.shape), stats)
    return np.asarray(compiled(m_step, brief=True)(driver.model, params, stats))


def _from_m_step(
    driver: Driver, params: Params, info: Information, rng: np.random.Generator
) -> Tangents:
    """Change the statistics only as data could: by other weights, and by another q."""
    model, theta = driver.model, np.asarray(flatten(params))
    stats, unravel = ravel_pytree(driver.total(statistics, params))
    reach = np.minimum(np.minimum(np.abs(theta), np.abs(1 - theta)), 1 / (info.pull + 1e-300))
    changes = [
        flatten(driver.total(_shaken, params, reach * rng.normal(size=len(theta)), random_key(rng)))
        for _ in range(2 * len(theta) + 8)
    ]
    zero = np.zeros(len(changes))
    move = _Map(_stepped, (model, params, unravel(stats), np.array(changes)), zero)
    # A value on a floor ignores a small change in the statistics, but not every change.
    powers = rng.uniform(-1, 1, (48, len(stats))) * np.repeat([1, 6, 30], 16)[:, None]
    trials = [stats, *((stats + 1) * 10**powers)]
    found = np.array(
        [compiled(m_step, brief=True)(model, params, unravel(trial)) for trial in trials]
    )
    units = np.full(len(zero), len(zero) ** -0.5)
    return _spanned(move, move.jacobian(zero), units, (found == found[0]).all(axis=0), info)


def _spanned(
    move: "_Map",
    jacobian: np.ndarray,
    steps: np.ndarray,
    is_fixed: np.ndarray,
    info: Information,
) -> Tangents:
    """Keep those combinations of the map's steps that the objective can feel."""
    felt = info.pull[:, None] * jacobian * steps
    _, sizes, combinations = np.linalg.svd(felt, full_matrices=False)
    directions = steps[:, None] * combinations[sizes > STILL].T
    basis, rank = jacobian @ directions, directions.shape[1]
    # In a flat space the gradient is at right angles to every chord, and there is no bend.
    ends = [move(directions @ u) for u in np.random.default_rng(0).normal(size=(4, rank))]
    is_flat = (np.abs((ends - move(move.zero)) @ info.gradient) < STILL).all()
    bend = np.zeros((rank, rank)) if is_flat else move.hessian(info.gradient, directions)
    is_derived = (info.pull == 0) & (np.diag(info.complete) == 0) & basis.any(axis=1)
    is_still = (np.linalg.norm(felt, axis=1) <= STILL) & ~is_derived & ~is_fixed
    return Tangents(basis, bend, is_fixed, is_still)


class _Map:
    """G(u) = `function(*args, u)`, and its derivatives, each compiled once for a model."""

    def __init__(self, function: Callable[..., Vector], args: Any, zero: np.ndarray) -> None:
        self.function, self.args, self.zero = function, args, zero

    def __call__(self, u: np.ndarray) -> np.ndarray:
        return self._along(u, self.zero)[0]

    def jacobian(self, u: np.ndarray) -> np.ndarray:
        """G′(u)."""
        columns = [self._along(u, unit)[1] for unit in np.eye(len(u))]
        return np.reshape(columns, (len(u), len(self(u)))).T

    def hessian(self, gradient: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The second derivative of gradientᵀG at 0, along the directions."""
        product = compiled(_second, self.function, brief=True)
        return np.array([product(self.args, gradient, d) for d in directions.T]) @ directions

    def _along(self, u: np.ndarray, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(compiled(_first, self.function, brief=True)(self.args, u, direction))


def _first(function: Callable[..., Vector], args: Any, u: Vector, direction: Vector) -> Any:
    return jax.jvp(lambda u: function(*args, u), (u,), (direction,))


def _second(function: Callable[..., Vector], args: Any, gradient: Vector, direction: Vector) -> Any:
    def slope(u: Vector) -> Array:
        return (gradient @ _first(function, args, u, direction)[1])[None]

    return jax.grad(lambda u: reversible(slope, u)[0])(jnp.zeros_like(direction))


def _declared(model: LatentVariableModel, params: Params, u: Vector) -> Vector:
    return chart(model, params)[0](u)


def _stepped(
    model: LatentVariableModel, params: Params, stats: Stats, changes: Array, u: Vector
) -> Vector:
    flat, unravel = ravel_pytree(stats)
    return m_step(model, params, unravel(flat + u @ changes))


def _shaken(
    model: LatentVariableModel, params: Params, shift: Vector, key: PRNGKeyArray, batch: Batch
) -> Stats:
    """How the statistics change with random weights, and with q taken at θ + shift."""
    theta, unravel = ravel_pytree(params)
    noise = jax.random.normal(jax.random.fold_in(key, batch.index[0]), batch.weights.shape)

    def changed(amount: Array) -> Stats:
        q = model.infer(unravel(theta + amount * shift), batch)
        weights = batch.weights + amount * noise * jnp.sqrt(batch.weights)
        return model.statistics(params, batch.replace(weights=weights), q)

    return jax.jvp(changed, (0.0,), (1.0,))[1]


def _example(driver: Driver) -> Batch:
    return whole_batch(driver.data.window(0, 8))


def _n_distinct(values: Any, where: np.ndarray) -> int:
    return len(np.unique(np.asarray(values)[where]))
