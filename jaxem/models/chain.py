"""Inference in a Markov chain, which sees the data only as one potential per row and state.

A path z has weight Πₜ A[zₜ₋₁, zₜ]·φₜ(zₜ). A sequence's first row has no factor of A, so its
potential holds the initial distribution as well as the emission.

Scaled forward-backward is fast, but it rounds a state that is far behind to exactly 0, and a
sparse chain may later need that state. So it is trusted only if every predicted probability stays
clear of 0, which bounds what rounding can have lost. Otherwise the work is redone in logarithms.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core.branching import worst
from jaxem.core.module import Module
from jaxem.core.posteriors import Assignment, Categorical, PointMass, first_minimum
from jaxem.core.precision import ROWS_IN_A_SUM, keeps_precision, wide

LEAST_PREDICTED = 5e-16
"""δ. Underflow changes a prediction above δ by a share of at most tiny / δ², which is below eps."""

_MOST_STATES_FUSED = 32
_PAIRS_AT_ONCE = 2**16

Rows = Float[Array, "state row"]
Matrix = Float[Array, "state state"]


class Trellis(Module):
    """The potentials of whole sequences laid end to end, in lanes that each begin with a sequence.

    A logarithm of 0 is held as `never`, a huge negative number. No sum then gives NaN, and the
    recursions carry on past an impossible row, whose evidence alone is -∞.
    """

    def __init__(
        self,
        log_potentials: Float[Array, "row state"],
        log_transitions: Matrix,
        is_first: Bool[Array, " row"],
        lanes: int = 1,
    ) -> None:
        self.never = jnp.asarray(jnp.finfo(log_potentials.dtype).min / 8)
        self.log_potentials = jnp.maximum(log_potentials.T, self.never)
        self.log_transitions = jnp.maximum(jnp.asarray(log_transitions, wide()), self.never)
        self.is_first = jnp.asarray(is_first)[None]
        self.lanes = lanes

    @property
    def is_last(self) -> Bool[Array, "1 row"]:
        """Whether each row ends a sequence."""
        return jnp.roll(self.is_first, -1, axis=1)

    def scan(self, step: Callable[..., Any], rows: Any, start: Any, reverse: bool = False) -> Any:
        """`lax.scan` along all lanes at once. Steps see, and give, arrays of states by lanes.

        `start` makes the first carry from one step's `rows`. Returns the last carry, and the rows.
        """
        steps = jax.tree.map(self.fold, rows)
        carry = start(*(a[0] for a in steps))
        carry, found = lax.scan(lambda c, now: step(c, *now), carry, steps, reverse=reverse)
        return carry, jax.tree.map(self.unfold, found)

    def fold(self, values: Rows) -> Float[Array, "step state lane"]:
        """Lanes go last, so that a step vectorises along them."""
        return values.reshape(len(values), self.lanes, -1).transpose(2, 0, 1)

    def unfold(self, values: Float[Array, "step state lane"]) -> Rows:
        """The inverse of `fold`."""
        return values.transpose(1, 2, 0).reshape(values.shape[1], -1)

    def evidence(self, values: Float[Array, "1 row"]) -> Float[Array, " row"]:
        """Each row's log evidence, with a true -∞ where the row is impossible."""
        return jnp.where(values < self.never / 2, -jnp.inf, values)[0]


class Chain(Categorical):
    """q(z) ∝ (the weight of path z)^(1/T), over each whole sequence.

    Attributes:
        probs: p(zₜ | the whole sequence), which is smoothing.
        filtered: p(zₜ | x up to t).
        log_evidence: log p(xₜ | x before t).
        moves: Σₜ wₜ·q(zₜ₋₁ = i, zₜ = j), for the weights that the E-step was given.
    """

    def __init__(
        self, trellis: Trellis, weights: Float[Array, " row"], temperature: Any = 1.0
    ) -> None:
        dtype = trellis.log_potentials.dtype

        def tempered(logs: Array) -> Array:
            scaled = logs * jnp.asarray(1 / temperature, logs.dtype)
            never = trellis.never.astype(logs.dtype)
            return jnp.where(logs <= never, never, jnp.maximum(scaled, never))

        self.trellis = trellis = trellis.replace(
            log_potentials=tempered(trellis.log_potentials),
            log_transitions=tempered(trellis.log_transitions),
        )
        found = _forward_backward(trellis, weights[None].astype(dtype))
        self.probs, self.filtered, self.moves = found.smoothed.T, found.filtered.T, found.moves
        self.log_evidence = jnp.asarray(temperature, dtype) * trellis.evidence(found.log_evidence)
        self.log_confidence = jnp.log(_over_states(jnp.maximum, found.smoothed)[0])

    @keeps_precision
    def mode(self) -> Int[Array, " row"]:
        """The most probable path, which need not take each row's most probable state."""
        return viterbi(self.trellis).labels

    @keeps_precision
    def entropy(self) -> Float[Array, " row"]:
        """H(zₜ | zₜ₋₁) for each row, which sums to each sequence's entropy."""
        later = self.over_pairs(lambda xi: entr(xi).sum((0, 1)) - entr(xi.sum(axis=1)).sum(axis=0))
        return jnp.where(self.trellis.is_first[0], super().entropy(), later)

    def over_pairs(self, function: Callable[[Array], Array]) -> Float[Array, " row"]:
        """`function` of ξₜ = q(zₜ₋₁, zₜ), as states by states by lanes; 0 in a first row."""
        trellis = self.trellis
        before = jnp.roll(_filter_in_logs(trellis, jax.nn.logsumexp)[0], 1, axis=1)
        values = lax.map(
            lambda step: function(_pairs(trellis, *step))[None],
            (trellis.fold(before), trellis.fold(self.probs.T)),
            batch_size=max(_PAIRS_AT_ONCE // (trellis.log_transitions.size * trellis.lanes), 1),
        )
        return jnp.where(trellis.is_first, 0, trellis.unfold(values))[0].astype(self.probs.dtype)


def viterbi(trellis: Trellis) -> PointMass:
    """The most probable path. Its log evidence sums to log p(x, z) over each sequence."""
    best, log_evidence = _filter_in_logs(trellis, jnp.max)
    log_transitions = jnp.asarray(trellis.log_transitions)

    def step(later: Array, own: Array, is_last: Array) -> tuple[Array, Array]:
        state = first_minimum(-own - jnp.where(is_last, 0, log_transitions[:, later]))[1]
        return state, state[None]

    def start(own: Array, _: Array) -> Array:
        return jnp.zeros_like(own[0], jnp.int32)

    path = trellis.scan(step, (best, trellis.is_last), start, reverse=True)[1]
    return PointMass(path[0], trellis.evidence(log_evidence), len(best))


def count_moves(q: Assignment, weights: Float[Array, " row"], is_first: Array) -> Matrix:
    """Σₜ wₜ·q(zₜ₋₁ = i, zₜ = j). Any q but a `Chain` is independent from row to row."""
    if isinstance(q, Chain):
        return q.moves
    probs = q.probs.T.astype(wide())
    return probs[:, :-1] @ (probs * jnp.where(is_first, 0, weights)[None])[:, 1:].T


def expect_moves(q: Assignment, values: Matrix, is_first: Array) -> Float[Array, " row"]:
    """E_q[values[zₜ₋₁, zₜ]] for each row, and 0 in a first row. 0 × -∞ is 0."""
    if isinstance(q, Chain):
        return q.over_pairs(lambda xi: (xi * jnp.where(xi > 0, values[..., None], 0)).sum((0, 1)))
    before, is_barred = jnp.roll(q.probs, 1, axis=0), jnp.isneginf(values)
    arriving = before @ jnp.where(is_barred, 0, values).astype(before.dtype)
    arriving = jnp.where(before @ is_barred.astype(before.dtype) > 0, -jnp.inf, arriving)
    return jnp.where(is_first, 0, q.expect(arriving))


def walk(key: PRNGKeyArray, initial: Array, transitions: Matrix, n: int) -> Int[Array, " row"]:
    """A random path of `n` steps."""
    ends = jnp.cumsum(jnp.concatenate([transitions, initial[None]]), axis=1)

    def step(state: Array, u: Array) -> tuple[Array, Array]:
        state = (ends[state] < (1 - u) * ends[state, -1]).sum(dtype=jnp.int32)
        return state, state

    return lax.scan(step, jnp.int32(len(initial)), jax.random.uniform(key, (n,), ends.dtype))[1]


class _Marginals(NamedTuple):
    filtered: Rows
    smoothed: Rows
    log_evidence: Float[Array, "1 row"]
    moves: Matrix


def _forward_backward(trellis: Trellis, weights: Float[Array, "1 row"]) -> _Marginals:
    """The scaled recursions where they are provably right, and logarithms otherwise."""
    top = lax.stop_gradient(_over_states(jnp.maximum, trellis.log_potentials))
    potentials = jnp.exp(trellis.log_potentials - top)
    transitions = jnp.exp(trellis.log_transitions).astype(potentials.dtype)

    def forward(before: Array, own: Array, is_first: Array) -> tuple[Array, Any]:
        """αₜ ∝ φₜ·Aᵀαₜ₋₁."""
        predicted = jnp.where(is_first, 1, predict(before))
        evidence = (predicted * own).sum(axis=0, keepdims=True)
        filtered = predicted * own / evidence
        return filtered, (filtered, evidence)

    def predict(filtered: Array) -> Array:
        return jnp.maximum(_times(transitions, filtered), LEAST_PREDICTED)

    def backward(later: Array, own: Array, is_last: Array) -> tuple[Array, Array]:
        """γₜ = αₜ·Aρ, where ρ = γₜ₊₁ / Aᵀαₜ."""
        ratio = later / predict(own)
        return own * jnp.where(is_last, 1, _times(transitions.T, ratio)), ratio

    filtered, evidence = trellis.scan(forward, (potentials, trellis.is_first), _ones)[1]

    def scaled() -> _Marginals:
        ratio = trellis.scan(backward, (filtered, trellis.is_last), _ones, reverse=True)[1]
        smoothed = filtered * jnp.where(trellis.is_last, 1, transitions @ ratio)
        scale = 1 / _over_states(jnp.add, smoothed)  # Rounding makes it drift.
        later = ratio * jnp.where(trellis.is_last, 0, weights * scale)
        moves = transitions * _sum_of_outers(filtered, later)
        return _Marginals(filtered, smoothed * scale, top + jnp.log(evidence), moves)

    is_safe = _over_states(jnp.minimum, transitions.T @ filtered).min() > LEAST_PREDICTED
    return lax.cond(worst(~is_safe), lambda: _smooth_in_logs(trellis, weights), scaled)


def _sum_of_outers(left: Rows, right: Rows) -> Matrix:
    """Σₜ leftₜ·rightₜᵀ, in runs: one float32 product over a million rows can be off by 0.1%."""
    n_runs = left.shape[1] // ROWS_IN_A_SUM

    def add(total: Matrix, start: Any, size: int = ROWS_IN_A_SUM) -> Matrix:
        a, b = (lax.dynamic_slice_in_dim(rows, start, size, axis=1) for rows in (left, right))
        return total + a @ b.T

    total = add(jnp.zeros((), wide()), n_runs * ROWS_IN_A_SUM, left.shape[1] % ROWS_IN_A_SUM)
    if n_runs:
        total = lax.fori_loop(0, n_runs, lambda i, t: add(t, i * ROWS_IN_A_SUM), total)
    return total.astype(left.dtype)


def _over_states(combine: Any, values: Rows) -> Float[Array, "1 row"]:
    """A reduction. Written out, a short one is fused with its neighbours and is far faster."""
    if len(values) > _MOST_STATES_FUSED:
        return combine.reduce(values, axis=0, keepdims=True)
    return functools.reduce(combine, [values[k : k + 1] for k in range(len(values))])


def _ones(first: Array, *_: Array) -> Array:
    return jnp.ones_like(first)


def _times(matrix: Matrix, vectors: Float[Array, "state lane"]) -> Float[Array, "state lane"]:
    """Σᵢ matrix[i, j]·vectors[i]. A small product costs less fused into its step than as a call."""
    if len(matrix) > _MOST_STATES_FUSED:
        return matrix.T @ vectors
    return (matrix[:, :, None] * vectors[:, None]).sum(axis=0)


def _filter_in_logs(trellis: Trellis, total: Callable[..., Array]) -> tuple[Rows, Rows]:
    """log p(zₜ | x up to t) and each row's log evidence. With max as the `total`, Viterbi's."""
    dtype = trellis.log_transitions.dtype

    def step(before: Array, own: Array, is_first: Array) -> tuple[Array, tuple[Array, Array]]:
        predicted = total(before[:, None] + trellis.log_transitions[:, :, None], axis=0)
        joint = jnp.where(is_first, 0, predicted) + own.astype(dtype)
        top = lax.stop_gradient(joint.max(axis=0, keepdims=True))
        rest = total(joint - top, axis=0, keepdims=True)
        filtered = jnp.maximum(joint - top - rest, trellis.never.astype(dtype))
        return filtered, (filtered, (top + rest).astype(own.dtype))

    def start(own: Array, _: Array) -> Array:
        return jnp.zeros_like(own, dtype)

    return trellis.scan(step, (trellis.log_potentials, trellis.is_first), start)[1]


def _pairs(trellis: Trellis, before: Array, smoothed: Array) -> Float[Array, "state state lane"]:
    """ξₜ = p(zₜ₋₁ | zₜ, x before t)·q(zₜ), from the logarithm of the filter at t - 1."""
    backwards = jax.nn.softmax(before[:, None] + trellis.log_transitions[:, :, None], axis=0)
    return backwards * smoothed[None].astype(backwards.dtype)


def _smooth_in_logs(trellis: Trellis, weights: Float[Array, "1 row"]) -> _Marginals:
    """Only the filter needs logarithms: what underflows going back is truly negligible."""
    log_filtered, log_evidence = _filter_in_logs(trellis, jax.nn.logsumexp)

    def step(carry: tuple[Array, Array], own: Array, is_last: Array, weight: Array) -> Any:
        xi = _pairs(trellis, own, carry[0])
        smoothed = jnp.where(is_last, jnp.exp(own), xi.sum(axis=1))
        smoothed /= smoothed.sum(axis=0, keepdims=True)
        moves = carry[1] + xi * jnp.where(is_last, 0, weight)[None].astype(xi.dtype)
        return (smoothed, moves), smoothed.astype(weight.dtype)

    def start(own: Array, *_: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(own), jnp.zeros_like(own[None] + own[:, None])

    rows = (log_filtered, trellis.is_last, weights)
    (_, moves), smoothed = trellis.scan(step, rows, start, reverse=True)
    filtered = jnp.exp(log_filtered).astype(weights.dtype)
    return _Marginals(filtered, smoothed, log_evidence, moves.sum(axis=2).astype(weights.dtype))
