"""The monotonicity check and the stopping rule: one pure judgement of each objective."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp

ROUNDING_MULTIPLE = 16
"""A fall of up to this many eps, times the mean absolute row term, is put down to rounding."""

_SLOWEST = 1e4


class Status(enum.IntEnum):
    """Why an iteration stopped."""

    RUNNING = 0
    CONVERGED = 1
    MAX_ITER = 2
    DECREASED = 3
    NOT_FINITE = 4


class Settings(NamedTuple):
    """How to iterate. Every field is traced, so changing one compiles nothing.

    Attributes:
        tol: The gain per unit of weight that may be left when the iteration stops.
        exhaustive: Whether to go on regardless, for as long as θ changes.
        max_iter: The most iterations to accept.
        least_jump: The shortest jump worth taking, in EM steps; infinite for plain EM.
        checked: False only while M-steps turn labels into a start.
    """

    tol: Any
    exhaustive: Any
    max_iter: Any
    least_jump: Any
    checked: Any


class Level(NamedTuple):
    """The objective at one θ, and what a pass learns along with it. All are totals.

    Attributes:
        objective: The weighted log evidence plus the log prior.
        log_evidence: The weighted log evidence alone.
        log_confidence: The weighted log probability of each row's mode.
        weight: The total weight.
        noise: One unit of rounding in the objective.
        allowance: The largest fall that rounding can explain.
    """

    objective: Any
    log_evidence: Any
    log_confidence: Any
    weight: Any
    noise: Any
    allowance: Any


class Progress(NamedTuple):
    """What the stopping rule remembers.

    Attributes:
        best: The highest objective so far.
        gain: The gain of the last plain EM step.
        pace: The slowness 1 / (1 - rate) that θ's own steps have shown lately.
        calm: For how many iterations in a row little was left to gain.
    """

    best: Any
    gain: Any
    pace: Any
    calm: Any


def track(
    progress: Progress, level: Level, is_plain: Any, pace: Any, tol: Any, hard: bool
) -> tuple[Progress, Any]:
    """Record an accepted objective, and say whether the optimum is within `tol` per unit weight.

    EM's gains shrink geometrically, at some rate ρ, so a gain g leaves about g / (1 - ρ) to come
    (Aitken). Slow progress is therefore not mistaken for the end.
    """
    gain = level.objective - progress.best
    pace = jnp.maximum(jnp.minimum(pace, _SLOWEST), 0.8 * progress.pace)
    rate = jnp.where(gain < progress.gain, gain / progress.gain, 1)
    slowness = jnp.maximum(1 / jnp.clip(1 - rate, 1 / _SLOWEST, 1), pace)
    if hard:
        is_calm = gain <= tol * level.weight
        # Hard EM ends when θ stops changing. Patience only ends a cycle that rounding causes.
        patience = jnp.where(tol > 0, 1, 8)
    else:
        left = gain * jnp.where(is_plain, slowness, 1)
        is_calm = (left <= tol * level.weight) | (gain <= level.noise)
        patience = jnp.where(pace < 3, 2, 3)
    calm = jnp.where(is_calm, progress.calm + 1, 0)
    best = jnp.maximum(progress.best, level.objective)
    return Progress(best, jnp.where(is_plain, gain, progress.gain), pace, calm), calm >= patience


def judge(fall: Any, allowance: Any, is_finite: Any, is_settled: Any, is_last: Any) -> Any:
    """The status, judged in this order: not finite, decreased, converged, out of iterations."""
    status = jnp.where(is_last, Status.MAX_ITER.value, Status.RUNNING.value)
    status = jnp.where(is_settled, Status.CONVERGED.value, status)
    status = jnp.where(fall > allowance, Status.DECREASED.value, status)
    return jnp.where(is_finite, status, Status.NOT_FINITE.value)
