"""A generalised M-step for any family, from its log-density alone.

Each component takes a Newton step on its Qₖ, which a further pass shortens until Qₖ has not
fallen. One such step per iteration converges at EM's own rate (Lange, 1995).
"""

import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.chart import Chart, Responsibilities, Slope
from jaxem.core.fixed import keep_where
from jaxem.core.linalg import diagonal, eigh, outer
from jaxem.core.model import Params, Search
from jaxem.core.module import Module

SHRINK = 0.25
_MOST_TRIALS = 24
_TRIALS_WITH_KINKS = 9
_LEAST_GAIN = 0.05


class Ascent(Module):
    """An M-step that tries values of θ against the data, one pass at a time.

    Attributes:
        params: The best θ so far, which has not lowered Q.
        unchecked: One step with no further pass. It may lower Q, but has the same fixed points.
        done: Whether to stop.
    """

    params: Params
    unchecked: Params
    done: Any

    @abstractmethod
    def statistics(self, batch: Batch, r: Responsibilities) -> Any:
        """One batch's share of what the next trial needs."""

    @abstractmethod
    def advance(self, stats: Any) -> Self:
        """The ascent after one more pass."""


class Climb(Search):
    """An `Ascent` as the engine runs it, with the responsibilities held at the old θ."""

    def __init__(self, old: Params, exact: Params, ascent: Ascent) -> None:
        self.old, self.exact, self.ascent = old, exact, ascent

    @property
    def params(self) -> Params:
        """The parameters that have a closed form, and the best of the others so far."""
        return {**self.exact, **self.ascent.params}

    @property
    def done(self) -> Any:  # type: ignore[override]
        """As the ascent is."""
        return self.ascent.done

    def statistics(self, model: Any, batch: Batch) -> Any:
        """The ascent's."""
        q = model.infer(self.old, batch)
        return self.ascent.statistics(batch, q.probs.T * batch.weights[None])

    def advance(self, model: Any, stats: Any) -> Self:
        """The ascent's."""
        return self.replace(ascent=self.ascent.advance(stats))


def together(whole: Any, steps: Sequence[Params | Ascent]) -> Params | Ascent:
    """The M-steps of terms of Q that have no parameter in common, as one.

    `whole.view(i, batch, r)` is what term `i` sees, and `whole.named(i, θ)` is its part of θ.
    """
    exact: dict[str, Any] = {}
    for i, step in enumerate(steps):
        if not isinstance(step, Ascent):
            exact |= whole.named(i, step)
    ascents = {i: step for i, step in enumerate(steps) if isinstance(step, Ascent)}
    return _Together(whole, exact, ascents) if ascents else exact


class _Together(Ascent):
    def __init__(self, whole: Any, exact: Params, ascents: dict[int, Ascent]) -> None:
        self.whole, self.exact, self.ascents = whole, exact or None, ascents

    @property
    def params(self) -> Params:
        return self._merged(lambda ascent: ascent.params)

    @property
    def unchecked(self) -> Params:
        return self._merged(lambda ascent: ascent.unchecked)

    @property
    def done(self) -> Any:
        return functools.reduce(operator.and_, (ascent.done for ascent in self.ascents.values()))

    def statistics(self, batch: Batch, r: Responsibilities) -> Any:
        return {i: a.statistics(*self.whole.view(i, batch, r)) for i, a in self.ascents.items()}

    def advance(self, stats: Any) -> Self:
        return self.replace(ascents={i: a.advance(stats[i]) for i, a in self.ascents.items()})

    def _merged(self, get: Callable[[Ascent], Params]) -> Params:
        each = (self.whole.named(i, get(ascent)) for i, ascent in self.ascents.items())
        return functools.reduce(operator.or_, each, self.exact or {})


class Newton(Ascent):
    """One Newton step with backtracking, for all of a chart's groups at once.

    Attributes:
        is_open: Which groups are still trying.
        is_kinked: The coordinates along which Q has a slope but no curvature, as |x - μ| has.
    """

    def __init__(self, chart: Chart, count: Float[Array, " component"], slope: Slope) -> None:
        self.chart, self.params = chart, chart.origin
        gradient, hessian = slope.gradient, slope.hessian
        if chart.family.has_prior:
            gradient += chart.prior_gradient(chart.zero)
            hessian += chart.prior_hessian()
        self.gradient = chart.pool(gradient)
        self.value = chart.pool(slope.value + chart.log_priors(chart.origin))
        self.rounding = chart.pool(slope.rounding)
        # At a fixed point the gradient is 0, so derivatives of the step need only its own.
        sums = (count, slope.magnitude, slope.rounding, slope.information, hessian)
        count, magnitude, rounding, information, hessian = (
            chart.pool(a) for a in jax.lax.stop_gradient(sums)
        )
        curvature = -diagonal(hessian)
        self.is_kinked = (curvature == 0) & (information > 0)
        # No coordinate may change a typical row's log-density by much more than its present size.
        reach = 4 + magnitude / count
        least = jnp.abs(self.gradient) * jnp.sqrt(information / count[:, None]) / reach[:, None]
        least = jnp.where(self.is_kinked, information, jax.lax.stop_gradient(least))
        extra = jnp.where(least > jnp.abs(curvature), least - curvature, 0)
        hessian -= extra[:, :, None] * jnp.eye(extra.shape[1], dtype=extra.dtype)[None]
        self.step = _solve(self.gradient, hessian, jnp.fmax(8 * rounding / magnitude, 1e-14))
        self.smooth_step = jnp.where(self.is_kinked, 0, self.step)
        self.is_open = (self.step != 0).any(axis=1)
        self.n_trials = jnp.zeros((), jnp.int32)
        self.done = ~self.is_open.any()

    @property
    def unchecked(self) -> Params:
        """The θ that the next pass tries."""
        return self.chart.at(self.chart.spread(self.step))

    def statistics(self, batch: Batch, r: Responsibilities) -> Array:
        """One batch's share of each Qₖ at the trial."""
        return self.chart.terms(self.unchecked, batch, r).sum(axis=1)

    def advance(self, stats: Float[Array, " component"]) -> Self:
        """Accept the trials that gained a fair part of what the slope promised (Armijo's rule)."""
        trial, n_trials = self.unchecked, self.n_trials + 1
        gain = self.chart.pool(stats + self.chart.log_priors(trial)) - self.value
        promised = jnp.abs(jnp.nansum(self.gradient * self.step, axis=1))
        passed = (gain >= _LEAST_GAIN * promised - self.rounding) | (gain > 0.01 * abs(self.value))
        passed &= self.is_open & jnp.isfinite(gain) & self.chart.is_finite(trial)
        # A coordinate that rests on a kink must not hold the others back.
        has_hope = promised > self.rounding
        gives_way = self.is_kinked.any(axis=1) & (~has_hope | (n_trials == _TRIALS_WITH_KINKS))
        is_open = self.is_open & ~passed & (has_hope | gives_way)
        return self.replace(
            params=keep_where(passed, trial, self.params),
            step=jnp.where(gives_way[:, None], self.smooth_step, self.step * SHRINK),
            is_kinked=self.is_kinked & ~gives_way[:, None],
            is_open=is_open,
            n_trials=n_trials,
            done=~is_open.any() | (n_trials >= _MOST_TRIALS),
        )


def _solve(gradient: Array, hessian: Array, flattest: Array) -> Array:
    """-H⁻¹g with the curvatures made positive, so that it always points uphill.

    Scaling H to a unit diagonal first makes the step independent of the parameters' units.
    """
    curvature = jnp.abs(diagonal(hessian))
    usable = jnp.isfinite(gradient) & jnp.isfinite(curvature) & (curvature > 0)
    scale = jnp.where(usable, jax.lax.rsqrt(curvature), 0)
    scaled = jnp.where(outer(usable), -hessian * scale[:, :, None] * scale[:, None, :], 0)
    scaled += ~usable[:, :, None] & jnp.eye(gradient.shape[1], dtype=bool)[None]
    values, vectors = eigh(jnp.nan_to_num(scaled, posinf=0, neginf=0))
    along = jnp.einsum("kij,ki->kj", vectors, jnp.where(usable, gradient, 0) * scale)
    along /= jnp.maximum(jnp.abs(values), flattest[:, None])
    return scale * jnp.einsum("kij,kj->ki", vectors, along)
