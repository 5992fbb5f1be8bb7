"""One iteration, as a pure function from a state and one pass's totals to the next state.

Plain EM and SQUAREM are one state machine. Each step makes a pass at the `probe`, takes an M-step
from it, and moves on according to its phase:

| Phase | The probe is | Its objective |
| --- | --- | --- |
| FIRST | the start | is accepted |
| PLAIN | the M-step from the last accepted θ | must not fall |
| JUMP | an extrapolation, perhaps outside the model's family | is ignored |
| LAND | the M-step from a jump | is accepted only if it did not fall |
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem.core.batch import Batch
from jaxem.core.model import Largest, LatentVariableModel, Params, Search, Stats
from jaxem.core.precision import wide
from jaxem.engine.reduction import Passes, RowSum
from jaxem.engine.squarem import MEMORY, Trail, empty_trail, extrapolate, forget_newest
from jaxem.engine.verdict import ROUNDING_MULTIPLE, Level, Progress, Settings, Status, judge, track

FIRST, PLAIN, JUMP, LAND = range(4)
_FIRST_JUMP, _JUMP_GROWTH = 16.0, 4.0


class Totals(NamedTuple):
    """What one pass adds up."""

    stats: Stats
    log_evidence: Any
    log_confidence: Any
    magnitude: Any
    eps: Largest
    rounding: Largest


class Scalars(NamedTuple):
    """The part of the state that is not θ.

    Attributes:
        level: The objective at the last accepted θ.
        progress: The memory of the stopping rule.
        status: A `Status`.
        phase: What the probe is.
        n_iter: The number of accepted iterations; -1 until the start is evaluated.
        n_passes: The number of passes over the data.
        n_known: The number of steps in the trail.
        longest: The longest jump allowed, which grows while jumps succeed.
        rejected: The objective at the probe, once the status says that it failed.
        measured: An allowance for rounding that was measured, not derived.
    """

    level: Level
    progress: Progress
    status: Any
    phase: Any
    n_iter: Any
    n_passes: Any
    n_known: Any
    longest: Any
    rejected: Any
    measured: Any


_LAYOUT: Any = jax.tree.structure(Scalars(Level(*range(6)), Progress(*range(4)), *range(8)))


class State(NamedTuple):
    """Everything that the iteration remembers.

    Attributes:
        params: The last accepted θ.
        probe: The θ of the next pass.
        fallback: The M-step from `params`, to return to if a jump fails.
        trail: The last few EM steps, from which to extrapolate.
        packed: `Scalars` in one vector, which is one transfer and one kernel instead of many.
    """

    params: Params
    probe: Params
    fallback: Params
    trail: Trail
    packed: Any

    @property
    def scalars(self) -> Scalars:
        """The unpacked scalars."""
        traced = isinstance(self.packed, jax.core.Tracer)
        return _LAYOUT.unflatten(list(self.packed) if traced else np.asarray(self.packed).tolist())

    def with_scalars(self, **changes: Any) -> "State":
        """On the host, this state with some scalars changed."""
        leaves = jax.tree.leaves(self.scalars._replace(**changes))
        return self._replace(packed=np.array(leaves, wide()))


def begin(model: LatentVariableModel, params: Params) -> State:
    """The state before the first pass."""
    level, progress = Level(*[np.nan] * 6), Progress(-np.inf, 0, 1, 0)
    scalars = Scalars(level, progress, Status.RUNNING, FIRST, -1, 0, 0, _FIRST_JUMP, np.nan, 0)
    trail = empty_trail(None if model.hard else model.constraints_of(params), params)
    return State(params, params, params, trail, np.array(jax.tree.leaves(scalars), wide()))


def expectation(model: LatentVariableModel, params: Params, batch: Batch) -> Totals:
    """The E-step on one batch, reduced to what the M-step and the check need."""
    q = model.infer(params, batch)
    w = batch.weights
    if jnp.shape(q.log_evidence) != w.shape:
        raise TypeError(
            f"e_step must give one log evidence per row: {w.shape}, not {jnp.shape(q.log_evidence)}"
        )
    terms = w * q.log_evidence
    return Totals(
        stats=model.statistics(params, batch, q),
        log_evidence=RowSum(terms),
        log_confidence=0.0 if model.hard else RowSum(w * q.log_confidence),
        magnitude=0.0 if model.evidence_is_negative else RowSum(jnp.abs(terms)),
        eps=Largest(jnp.asarray(jnp.finfo(batch.dtype).eps), None),
        rounding=Largest(jnp.asarray(model.rounding(params, batch), wide()), None),
    )


def measure(model: LatentVariableModel, params: Params, totals: Totals, weight: Any) -> Level:
    """The objective, from one pass's totals."""
    log_prior = jnp.asarray(model.log_prior(params))
    magnitude = jnp.maximum(totals.magnitude, -totals.log_evidence)
    noise = totals.eps.key * magnitude
    noise += jnp.finfo(jnp.result_type(log_prior, float)).eps * jnp.abs(log_prior)
    return Level(
        objective=totals.log_evidence + log_prior,
        log_evidence=totals.log_evidence,
        log_confidence=totals.log_confidence,
        weight=weight,
        noise=noise,
        allowance=ROUNDING_MULTIPLE * noise + weight * jnp.maximum(totals.rounding.key, 0),
    )


def step(model: LatentVariableModel, state: State, settings: Settings, passes: Passes) -> State:
    """One pass at the probe, the M-step from it, and the verdict."""
    totals = passes.total(expectation, model, state.probe)
    level, proposal = passes.call(_maximise, model, state.probe, totals, passes.total_weight)
    n_passes = 1
    if isinstance(proposal, Search):

        def further(carry: tuple[Search, Any]) -> tuple[Search, Any]:
            stats = passes.total(_search_statistics, model, carry[0])
            return passes.call(_search_advance, model, carry[0], stats), carry[1] + 1

        search, n_passes = passes.loop(lambda carry: carry[0].done, further, (proposal, 1))
        proposal = search.params
    return passes.call(update, model, state, settings, level, proposal, n_passes)


def update(
    model: LatentVariableModel,
    state: State,
    settings: Settings,
    level: Level,
    proposal: Params,
    n_passes: Any,
) -> State:
    """The next state, given the objective at the probe and the M-step from it."""
    old = state.scalars
    proposal = _like(state.probe, proposal)
    is_first, is_plain, is_jump, is_land = (old.phase == phase for phase in range(4))
    is_first |= ~settings.checked

    fall = jnp.where(is_first, 0, old.level.objective - level.objective)
    allowance = jnp.maximum(jnp.maximum(level.allowance, old.level.allowance), old.measured)
    is_finite = jnp.isfinite(level.objective) & _all(jnp.isfinite, state.probe) | ~settings.checked
    is_tested = is_first | is_plain
    accept = is_finite & (is_first | (is_plain & (fall <= allowance)) | (is_land & (fall <= 0)))
    n_iter = old.n_iter + accept

    missed, failed = is_land & ~accept, is_tested & ~accept
    n_known = jnp.minimum(old.n_known + jnp.where(missed, -1, ~failed), MEMORY)
    trail, target, reach = state.trail, proposal, jnp.zeros_like(old.longest)
    if trail.size:
        constraints = model.constraints_of(proposal)
        still, taken = (trail, target, reach), (state.probe, proposal)
        trail, target, reach = lax.switch(
            jnp.where(missed, 2, jnp.isfinite(settings.least_jump) & settings.checked & ~failed),
            [
                lambda: still,
                lambda: _like(
                    still, extrapolate(constraints, taken, still[0], n_known, old.longest)
                ),
                lambda: (forget_newest(still[0]), *still[1:]),
            ],
        )
    jump = accept & (reach > settings.least_jump) & jnp.isfinite(reach)
    # Each jump lets the next be longer, unless it misses.
    longest = jnp.where(
        jump, jnp.minimum(jnp.maximum(reach, _FIRST_JUMP), old.longest) * _JUMP_GROWTH, old.longest
    )
    longest = jnp.where(missed, jnp.maximum(longest / _JUMP_GROWTH**2, 1), longest)

    tol = settings.tol * (1 if model.hard else model.temperature)
    progress, is_near = track(old.progress, level, is_plain, reach, tol, model.hard)
    progress = _choose(is_first, old.progress._replace(best=level.objective), progress)
    is_settled = _all(jnp.equal, state.probe, proposal) | (is_near & ~settings.exhaustive)
    status = judge(fall, allowance, is_finite, is_settled, n_iter >= settings.max_iter)
    status = jnp.where((is_tested | accept) & settings.checked, status, Status.RUNNING.value)

    phase = jnp.where(jump, JUMP, jnp.where(is_jump, LAND, PLAIN))
    scalars = Scalars(
        level=_choose(accept, level, old.level),
        progress=_choose(accept, progress, old.progress),
        status=status,
        phase=jnp.where(failed, old.phase, phase),
        n_iter=n_iter,
        n_passes=old.n_passes + n_passes,
        n_known=n_known,
        longest=longest,
        rejected=level.objective,
        measured=old.measured,
    )
    probe = _choose(jump, target, _choose(missed, state.fallback, proposal))
    return State(
        params=_choose(accept, state.probe, state.params),
        probe=_choose(failed, state.probe, probe),
        fallback=_choose(accept, proposal, state.fallback),
        trail=trail,
        packed=jnp.stack([jnp.asarray(a, wide()) for a in jax.tree.leaves(scalars)]),
    )


def _maximise(
    model: LatentVariableModel, params: Params, totals: Totals, weight: Any
) -> tuple[Level, Any]:
    return measure(model, params, totals, weight), model.maximise(params, totals.stats)


def _search_statistics(model: LatentVariableModel, search: Search, batch: Batch) -> Stats:
    return search.statistics(model, batch)


def _search_advance(model: LatentVariableModel, search: Search, stats: Stats) -> Search:
    return _like(search, search.advance(model, stats))


def _like(old: Any, new: Any) -> Any:
    """`new` in the dtypes of `old`, as a loop's carry must be."""
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (old, new))
    if not isinstance(old, Search) and before != after:
        raise TypeError(
            f"m_step must keep the shapes of the parameters, {before}, but gave {after}"
        )
    return jax.tree.map(lambda a, b: jnp.asarray(b, jnp.result_type(a)), old, new)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(lax.select, condition), if_true, if_false)


def _all(test: Any, *trees: Any) -> Any:
    results = jax.tree.leaves(jax.tree.map(lambda *leaves: test(*leaves).all(), *trees))
    return functools.reduce(jnp.logical_and, results, jnp.bool_(True))
