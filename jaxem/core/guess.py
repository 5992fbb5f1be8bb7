"""A start for a family of which only the log-density is known.

Nothing says which parameter is a location, a scale, a rate or a shape. So each is tried at all the
values that the rows suggest for its constraint, and the best few combinations climb.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core import constraints
from jaxem.core.ascent import Ascent
from jaxem.core.batch import Batch
from jaxem.core.chart import Chart
from jaxem.core.data import Dataset
from jaxem.core.fixed import Fixed, overlay, spread_out
from jaxem.core.model import Params
from jaxem.core.posteriors import Categorical
from jaxem.core.precision import cast_floats, wide
from jaxem.core.summary import Summary, summarise_traced

ROWS = 256
"""How many of a component's rows the guess sees."""

_ROWS_IF_ALONE = 4096
_ROWS_FOR_GRID = 48
_COMBINATIONS = 1024
_CLIMBERS = 8
_MOST_STEPS = 100
_LEAST_GAIN = 1e-3


def guess_from_labels(
    family: Any, params: Params, data: Dataset, labels: np.ndarray, fixed: Fixed
) -> Params:
    """`params`, with each component that has rows moved near their maximum likelihood."""
    params = {name: np.array(value, wide()) for name, value in params.items()}
    fixed = {name: spread_out(value, params[name].shape) for name, value in fixed.items()}
    n_components = len(next(iter(params.values())))
    size = ROWS if n_components > 1 else _ROWS_IF_ALONE
    for k in range(n_components):
        if len(rows := np.flatnonzero(labels == k)):
            own = jax.tree.map(lambda a, k=k: a[k], (params, fixed))
            found = _guess(family, *own, _some_rows(data, rows, size))
            for name, value in jax.device_get(found).items():
                params[name][k] = value
    return params


def guess_traced(
    key: PRNGKeyArray, family: Any, params: Params, batch: Batch, r: Array, fixed: Fixed
) -> Params:
    """The same from each component's responsibilities, in a form that can be traced."""
    fixed = {name: spread_out(value, params[name].shape) for name, value in fixed.items()}

    def one(own: tuple[Params, Fixed, Array]) -> Params:
        total = own[2].sum()
        rows = jax.random.choice(key, len(own[2]), (ROWS,), p=own[2] / total)
        weights = jnp.full(ROWS, total / ROWS, batch.dtype)
        sample = Batch(batch.x[rows], 0 * batch.origin, weights, rows)
        return family.guess(own[0], sample.replace(missing=batch.missing), own[1])

    return jax.lax.map(one, (params, fixed, r))


def _some_rows(data: Dataset, rows: np.ndarray, size: int) -> Batch:
    """Exactly `size` rows that stand for these, so that one program serves every group."""
    rng, weights = np.random.default_rng(0), data.counts[rows]
    # The extremes come first, because a support may depend on θ.
    extremes = np.array([data.x[rows, -1].argmin(), data.x[rows, -1].argmax()])
    if len(rows) <= size:
        order = np.array([*dict.fromkeys([*extremes, *rng.permutation(len(rows))])])
        rows, weights = np.resize(rows[order], size), np.pad(weights[order], (0, size - len(rows)))
    else:
        ends = np.cumsum(weights)
        drawn = ends.searchsorted(rng.random(size - 2) * ends[-1])
        rows = rows[np.r_[extremes, drawn]]
        weights = np.r_[weights[extremes], np.full(size - 2, ends[-1] / size)]
    dtype, origin = min(data.dtype, wide()), np.zeros(data.n_columns, wide())
    parts: Any = (data.x[rows].astype(dtype), origin, weights.astype(dtype), rows.astype(np.int32))
    return Batch(*parts).replace(missing=data.missing)


@jax.jit
def _guess(family: Any, params: Params, fixed: Fixed, batch: Batch) -> Params:
    with jax.default_matmul_precision("highest"):
        return family.guess(params, batch, fixed)


def guess(family: Any, params: Params, batch: Batch, fixed: Fixed) -> Params:
    """One component's θ near the maximum for a weighted batch, or `params` if none is finite."""
    family = family.replace(shared=())
    summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
    kinds = family.constraints
    options = {name: _options(kinds[name], value, summary) for name, value in params.items()}
    choices = _combinations([len(values) for values in options.values()])
    grid = {name: options[name][c] for name, c in zip(options, choices.T, strict=True)}
    grid = overlay(grid, {name: value[None] for name, value in fixed.items()})

    def scores(thetas: Params, rows: Batch) -> Array:
        chart = Chart(family, thetas, {})
        # The way through free coordinates turns an invalid value into NaN.
        valid = chart.at(chart.zero)
        total = chart.terms(valid, rows, rows.weights[None]).sum(axis=1) + chart.log_priors(valid)
        return jnp.where(jnp.isfinite(total), total / rows.weights.sum(), -jnp.inf)

    x, weights, index = (a[:_ROWS_FOR_GRID] for a in (batch.centred, batch.weights, batch.index))
    is_real = np.array([_may_be_signed(kinds[name]) for name in options])
    score = scores(grid, batch.replace(centred=x, weights=weights, index=index))
    chosen = _promising(score, choices[:, is_real])
    climbers = jax.tree.map(lambda a: a[chosen], grid)
    fixed = {name: jnp.broadcast_to(a, climbers[name].shape) for name, a in fixed.items()}
    climbers, score = _climb(family, climbers, batch, fixed, scores)
    best = score.argmax()
    return {n: jnp.where(score[best] > -jnp.inf, climbers[n][best], a) for n, a in params.items()}


def _options(kind: constraints.Constraint, given: Array, summary: Summary) -> Array:
    """Values to try for one parameter, stacked. A real one's second and third are 1 and -1."""
    sd = jnp.where(summary.variance > 0, jnp.sqrt(summary.variance), summary.spread)
    mean, shape = summary.mean, given.shape
    if isinstance(kind, constraints.positive_definite) and shape == (len(sd),) * 2:
        return jnp.stack([given, jnp.diag(sd**2), jnp.diag(sd**-2)]).astype(given.dtype)
    if not kind.is_elementwise:
        return given[None]
    if shape[-1:] != mean.shape:  # The last column is a regression's response.
        mean, sd = mean[-1], sd[-1]
    size = jnp.where(mean == 0, 1e-2, jnp.abs(mean))
    locations = [1, -1, mean, mean - 0.6 * sd, mean + 0.6 * sd, jnp.log(size), jnp.log(sd)]
    scales = [sd, sd**2, 1 / sd, sd**-2, size, 1 / size, (size / sd) ** 2, size / sd**2, size / sd]
    values: list[Any] = [*locations, mean - 8 * sd, *scales]
    if isinstance(kind, constraints.real):
        values = [*locations, mean - 8 * sd]
    elif isinstance(kind, constraints.positive):
        values = scales
    elif isinstance(kind, constraints.unit_interval):
        values = [jnp.clip(mean, 0.02, 0.98)]
    return jnp.stack([jnp.broadcast_to(a, shape).astype(given.dtype) for a in (given, *values)])


def _may_be_signed(kind: constraints.Constraint) -> bool:
    unsigned = constraints.positive | constraints.unit_interval
    return kind.is_elementwise and not isinstance(kind, unsigned)


def _combinations(sizes: list[int]) -> np.ndarray:
    """Every choice of one option for each parameter, or a sample that favours the first option."""
    if np.prod(sizes, dtype=float) <= _COMBINATIONS:
        return np.indices(sizes).reshape(len(sizes), -1).T
    rng, shape = np.random.default_rng(0), (_COMBINATIONS, len(sizes))
    is_varied = rng.random(shape) < np.linspace(0, 1, shape[0])[:, None] ** 0.25
    return rng.integers(sizes, size=shape) * is_varied


def _promising(score: Float[Array, " guess"], reals: np.ndarray) -> Int[Array, " climber"]:
    """The best guesses, and the best with each real parameter at 1 and at -1.

    A shape such as a skew can have a stationary point at 0, which no climber crosses.
    """
    masks = [column == option for column in reals.T[:_CLIMBERS] for option in (1, 2)]
    signed = [jnp.where(mask, score, -jnp.inf).argmax()[None] for mask in masks]
    return jnp.concatenate([jax.lax.top_k(score, min(_CLIMBERS // 2, len(score)))[1], *signed])


def _climb(family: Any, climbers: Params, batch: Batch, fixed: Fixed, scores: Any) -> Any:
    """M-steps on all the rows, until no climber is on its way to a better place than the best."""
    start = scores(climbers, batch)
    q = Categorical.from_probs(jnp.ones((len(batch.weights), len(start)), batch.dtype))
    r = q.probs.T * batch.weights[None]

    def goes_on(carry: Any) -> Bool[Array, ""]:
        _, score, gain, n_steps = carry
        has_hope = (gain > _LEAST_GAIN) & (score + 10 * gain > score.max())
        return (has_hope.any() | (n_steps < 4)) & (n_steps < _MOST_STEPS)

    def step(carry: Any) -> Any:
        old, score, _, n_steps = carry
        new = family.maximise(old, family.gather(old, batch, q, fixed), fixed)
        if isinstance(new, Ascent):
            new = jax.lax.while_loop(
                lambda a: ~a.done, lambda a: a.advance(a.statistics(batch, r)), new
            ).params
        after = scores(new, batch)
        return new, after, after - score, n_steps + 1

    return jax.lax.while_loop(goes_on, step, (climbers, start, jnp.zeros_like(start), 0))[:2]


def inside(kind: constraints.Constraint, value: Any) -> Any:
    """Components' values moved off a boundary, towards their average.

    A rate or a probability of 0 gives the rows that contradict it no responsibility, so it stays.
    """
    if not isinstance(kind, constraints.positive | constraints.unit_interval | constraints.simplex):
        return value
    xp: Any = jnp if isinstance(value, jax.Array) else np
    usual = value.mean(axis=0, keepdims=True)
    if isinstance(kind, constraints.positive):
        is_stuck = (value == 0) | (value == np.finfo(value.dtype).eps)
        return xp.where(is_stuck, xp.maximum(xp.minimum(usual, 1) / 20, value), value)
    is_stuck = xp.minimum(value, 1 - value) < 1e-5 * xp.minimum(usual, 1 - usual)
    if isinstance(kind, constraints.simplex):
        is_stuck = is_stuck.any(axis=-1, keepdims=True)
    return xp.where(is_stuck, value + (usual - value) / 20, value)
