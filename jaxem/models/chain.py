"""Inference in a Markov chain, which sees the data only as one potential per row and state.

A path z has weight Πₜ A[zₜ₋₁, zₜ]·φₜ(zₜ). A sequence's first row has no factor of A, so its
potential holds the initial distribution as well as the emission.

Scaled forward-backward is fast, but it rounds a state that is far behind to exactly 0, and a
sparse chain may later need that state. So it is trusted only if every predicted probability stays
clear of 0, which bounds what rounding can have lost. Otherwise the work is redone in logarithms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core.module import Module
from jaxem.core.posteriors import Assignment, Categorical, PointMass, first_minimum
from jaxem.core.precision import keeps_precision, wide

LEAST_PREDICTED = 5e-16
"""δ. Underflow changes a prediction above δ by a share of at most tiny / δ², which is below eps."""

_MOST_STATES_FUSED = 32
_PAIRS_AT_ONCE = 2**16

Steps = Float[Array, "step state lane"]
Matrix = Float[Array, "state state"]


class Trellis(Module):
    """The potentials of whole sequences laid end to end, folded into lanes that run side by side.

    A logarithm of 0 is held as a huge negative number. No sum then gives NaN, and the recursions
    carry on past an impossible row, whose evidence alone is -∞.
    """

    def __init__(
        self,
        log_potentials: Float[Array, "row state"],
        log_transitions: Matrix,
        is_first: Bool[Array, " row"],
        lanes: int = 1,
    ) -> None:
        self.lanes = lanes
        self.never = jnp.asarray(jnp.finfo(log_potentials.dtype).min / 8)
        self.log_potentials = self.fold(jnp.maximum(log_potentials, self.never))
        self.log_transitions = jnp.maximum(jnp.asarray(log_transitions, wide()), self.never)
        self.is_first = self.fold(is_first[:, None])

    @property
    def is_last(self) -> Bool[Array, "step 1 lane"]:
        """Whether each row ends a sequence."""
        return jnp.roll(self.is_first, -1, axis=0)

    def fold(self, values: Float[Array, "row state"]) -> Steps:
        """Rows as steps by states by lanes, so that a step vectorises along the lanes."""
        return values.T.reshape(values.shape[1], self.lanes, -1).transpose(2, 0, 1)

    def unfold(self, values: Steps) -> Float[Array, "row state"]:
        """The inverse of `fold`."""
        return values.transpose(1, 2, 0).reshape(values.shape[1], -1).T

    def evidence(self, values: Float[Array, "step 1 lane"]) -> Float[Array, " row"]:
        """Each row's log evidence, with a true -∞ where the row is impossible."""
        values = jnp.where(values < self.never / 2, -jnp.inf, values)
        return self.unfold(values)[:, 0].astype(self.log_potentials.dtype)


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
            return jnp.where(logs > never, jnp.maximum(scaled, never), never)

        self.trellis = trellis = trellis.replace(
            log_potentials=tempered(trellis.log_potentials),
            log_transitions=tempered(trellis.log_transitions),
        )
        found = _forward_backward(trellis, trellis.fold(weights[:, None].astype(dtype)))
        self.probs, self.filtered = trellis.unfold(found.smoothed), trellis.unfold(found.filtered)
        self.log_evidence = jnp.asarray(temperature, dtype) * trellis.evidence(found.log_evidence)
        self.log_confidence = jnp.log(self.probs.T.max(axis=0))
        self.moves = found.moves

    @keeps_precision
    def mode(self) -> Int[Array, " row"]:
        """The most probable path, which need not take each row's most probable state."""
        return viterbi(self.trellis).labels

    @keeps_precision
    def entropy(self) -> Float[Array, " row"]:
        """H(zₜ | zₜ₋₁) for each row, which sums to each sequence's entropy."""
        alone = entr(self.probs).sum(axis=1)
        return alone + self.over_pairs(
            lambda xi: entr(xi).sum(axis=(0, 1)) - sum(entr(xi.sum(i)).sum(0) for i in (0, 1))
        )

    def over_pairs(self, function: Callable[[Array], Array]) -> Float[Array, " row"]:
        """`function` of ξₜ = q(zₜ₋₁, zₜ), as states by states by lanes; 0 in a first row."""
        trellis = self.trellis
        before = jnp.roll(_filter_in_logs(trellis, jax.nn.logsumexp)[0], 1, axis=0)
        values = lax.map(
            lambda step: function(_pairs(trellis, *step)),
            (before, trellis.fold(self.probs)),
            batch_size=max(_PAIRS_AT_ONCE // (trellis.log_transitions.size * trellis.lanes), 1),
        )
        values = jnp.where(trellis.is_first, 0, values[:, None])
        return trellis.unfold(values)[:, 0].astype(self.probs.dtype)


def viterbi(trellis: Trellis) -> PointMass:
    """The most probable path. Its log evidence sums to log p(x, z) over each sequence."""
    best, log_evidence = _filter_in_logs(trellis, jnp.max)
    log_transitions = jnp.asarray(trellis.log_transitions)

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        state = first_minimum(-now[0] - jnp.where(now[1], 0, log_transitions[:, later]))[1]
        return state, state[None]

    end = jnp.zeros_like(best[0, 0], jnp.int32)
    path = lax.scan(step, end, (best, trellis.is_last), reverse=True)[1]
    return PointMass(trellis.unfold(path)[:, 0], trellis.evidence(log_evidence), best.shape[1])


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
    filtered: Steps
    smoothed: Steps
    log_evidence: Float[Array, "step 1 lane"]
    moves: Matrix


def _forward_backward(trellis: Trellis, weights: Float[Array, "step 1 lane"]) -> _Marginals:
    """The scaled recursions where they are provably right, and logarithms otherwise."""
    top = lax.stop_gradient(trellis.log_potentials.max(axis=1, keepdims=True))
    potentials = jnp.exp(trellis.log_potentials - top)
    transitions = jnp.exp(trellis.log_transitions).astype(potentials.dtype)

    def forward(predicted: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        predicted = jnp.where(now[1], 1, jnp.maximum(predicted, LEAST_PREDICTED))
        joint = predicted * now[0]
        return _times(transitions, joint / joint.sum(axis=0, keepdims=True)), predicted

    predicted = lax.scan(forward, potentials[0], (potentials, trellis.is_first))[1]

    def scaled() -> _Marginals:
        evidence = (predicted * potentials).sum(axis=1, keepdims=True)
        update = potentials * (1 / evidence)

        def backward(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            """ρₜ = smoothed / predicted = (φₜ / p(xₜ | x before t))·Aρₜ₊₁."""
            ratio = now[0] * jnp.where(now[1], 1, _times(transitions.T, later))
            return ratio, ratio

        ratio = lax.scan(backward, update[0], (update, trellis.is_last), reverse=True)[1]
        ratio *= 1 / (predicted * ratio).sum(axis=1, keepdims=True)  # Rounding makes it drift.
        filtered, arriving = predicted * update, ratio * jnp.where(trellis.is_first, 0, weights)
        moves = transitions * jnp.einsum("til,tjl->ij", filtered[:-1], arriving[1:])
        return _Marginals(filtered, predicted * ratio, top + jnp.log(evidence), moves)

    is_safe = predicted.min() > LEAST_PREDICTED
    return lax.cond(is_safe, scaled, lambda: _smooth_in_logs(trellis, weights))


def _times(matrix: Matrix, vectors: Float[Array, "state lane"]) -> Float[Array, "state lane"]:
    """Σᵢ matrix[i, j]·vectors[i]. A small product costs less fused into its step than as a call."""
    if len(matrix) > _MOST_STATES_FUSED:
        return matrix.T @ vectors
    return (matrix[:, :, None] * vectors[:, None]).sum(axis=0)


def _filter_in_logs(trellis: Trellis, total: Callable[..., Array]) -> tuple[Steps, Steps]:
    """log p(zₜ | x up to t) and each row's log evidence. With max as the `total`, Viterbi's."""

    def step(before: Array, now: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        predicted = total(before[:, None] + trellis.log_transitions[:, :, None], axis=0)
        joint = jnp.where(now[1], 0, predicted) + now[0].astype(before.dtype)
        top = lax.stop_gradient(joint.max(axis=0, keepdims=True))
        rest = total(joint - top, axis=0, keepdims=True)
        filtered = jnp.maximum(joint - top - rest, trellis.never.astype(before.dtype))
        return filtered, (filtered, top + rest)

    start = jnp.asarray(trellis.log_potentials[0], trellis.log_transitions.dtype)
    return lax.scan(step, start, (trellis.log_potentials, trellis.is_first))[1]


def _pairs(trellis: Trellis, before: Array, smoothed: Array) -> Float[Array, "state state lane"]:
    """ξₜ = p(zₜ₋₁ | zₜ, x before t)·q(zₜ), from the logarithm of the filter at t - 1."""
    backwards = jax.nn.softmax(before[:, None] + trellis.log_transitions[:, :, None], axis=0)
    return backwards * smoothed[None].astype(backwards.dtype)


def _smooth_in_logs(trellis: Trellis, weights: Float[Array, "step 1 lane"]) -> _Marginals:
    """Only the filter needs logarithms: what underflows going back is truly negligible."""
    log_filtered, log_evidence = _filter_in_logs(trellis, jax.nn.logsumexp)

    def step(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[Any, Array]:
        (later, moves), (own, is_last, weight) = carry, now
        xi = _pairs(trellis, own, later)
        smoothed = jnp.where(is_last, jnp.exp(own), xi.sum(axis=1))
        smoothed /= smoothed.sum(axis=0, keepdims=True)
        moves += xi * jnp.where(is_last, 0, weight)[None].astype(xi.dtype)
        return (smoothed, moves), smoothed

    nothing = jnp.zeros_like(log_filtered[0])
    carry, steps = (nothing, nothing[None] * nothing[:, None]), (trellis.is_last, weights)
    (_, moves), smoothed = lax.scan(step, carry, (log_filtered, *steps), reverse=True)
    found = _Marginals(jnp.exp(log_filtered), smoothed, log_evidence, moves.sum(axis=2))
    return jax.tree.map(lambda a: a.astype(weights.dtype), found)
