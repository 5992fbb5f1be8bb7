"""A generalised M-step on any optax optimiser, which needs no second derivatives.

The optimiser minimises -Qₖ / nₖ, in coordinates scaled so that a typical row's score is 1. It
begins afresh in each M-step. A step that would lower Q is shortened, and the next after one that
passed is lengthened, so a poor learning rate costs passes but cannot stall the fit.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.ascent import SHRINK, Ascent
from jaxem.core.batch import Batch
from jaxem.core.chart import Chart, Responsibilities, Slope
from jaxem.core.constraints import real
from jaxem.core.fixed import keep_where
from jaxem.core.model import Params

_MOST_TRIALS = 60
_ENOUGH = 1e-2
"""A group stops once its squared gradient is this share of what it was."""


class Optimiser(Ascent):
    """Steps of `family.optimizer`, with one state for each of a chart's groups.

    Attributes:
        position: The accepted point, in scaled coordinates.
        direction: The optimiser's update from there.
        length: The multiple of it that the next pass tries.
    """

    def __init__(self, chart: Chart, count: Float[Array, " component"], slope: Slope) -> None:
        self.chart, self.params = chart, chart.origin
        self.count = jnp.where(chart.pool(count) > 0, chart.pool(count), 1)
        # Near a boundary the scores vanish, yet a logarithm or a logit is already unitless.
        kinds = chart.family.constraints
        least = np.array([0 if isinstance(kinds[name], real) else 1e-2 for name in chart.names])
        squares = chart.pool(slope.information + count[:, None] * least[None]) / self.count[:, None]
        self.unit = jax.lax.stop_gradient(jnp.where(squares > 0, jax.lax.rsqrt(squares), 0))
        self.position = jnp.zeros_like(self.unit)
        self.loss, self.gradient = self._loss(self.position, slope.value, slope.gradient)
        self.rounding = chart.pool(slope.rounding) / self.count
        self.goal = _ENOUGH * (self.gradient**2).sum(axis=1)
        state = jax.vmap(chart.family.optimizer.init)(self.position)
        self.direction, self.state = self._update(self.position, self.loss, self.gradient, state)
        self.length, self.is_open = jnp.ones_like(self.loss), self.goal > 0
        self.n_trials = jnp.zeros((), jnp.int32)
        self.done = ~self.is_open.any()

    @property
    def unchecked(self) -> Params:
        """A plain gradient step."""
        return self.chart.at(self._change(self.position - self.gradient / 2))

    def statistics(self, batch: Batch, r: Responsibilities) -> tuple[Array, Array]:
        """One batch's share of each Qₖ and its gradient at the trial."""
        change = self._change(self._trial)
        value = self.chart.terms(self.chart.at(change), batch, r).sum(axis=1)
        return value, self.chart.gradient(change, batch, r)

    def advance(self, stats: tuple[Array, Array]) -> Self:
        """Move to the trials that did not lower Q, and ask the optimiser for the next."""
        trial, n_trials = self._trial, self.n_trials + 1
        params, (loss, gradient) = self.chart.at(self._change(trial)), self._loss(trial, *stats)
        promised = -(self.gradient * (trial - self.position)).sum(axis=1)
        # Where rounding hides the gain, the gradient still shows whether the step went too far.
        is_short = (gradient * self.direction).sum(axis=1) <= 0
        passed = loss <= self.loss + jnp.where(is_short, self.rounding / 8, -promised / 20)
        passed &= self.is_open & jnp.isfinite(loss) & self.chart.is_finite(params)
        new = (params, trial, loss, gradient, *self._update(trial, loss, gradient, self.state))
        old = (self.params, self.position, self.loss, self.gradient, self.direction, self.state)
        params, position, loss, gradient, direction, state = keep_where(passed, new, old)
        goes_on = jnp.where(passed, (gradient**2).sum(axis=1) > self.goal, promised > self.rounding)
        is_open = self.is_open & (goes_on | (~passed & is_short & jnp.isfinite(promised)))
        grown = jnp.where(is_short, 2, 1)
        return self.replace(
            params=params,
            position=position,
            loss=loss,
            gradient=gradient,
            direction=direction,
            state=state,
            length=self.length * jnp.where(passed, grown, SHRINK),
            is_open=is_open,
            n_trials=n_trials,
            done=~is_open.any() | (n_trials >= _MOST_TRIALS),
        )

    @property
    def _trial(self) -> Array:
        return self.position + self.length[:, None] * self.direction

    def _change(self, position: Array) -> Array:
        return self.chart.spread(position * self.unit)

    def _loss(self, position: Array, value: Array, gradient: Array) -> tuple[Array, Array]:
        chart, change = self.chart, self._change(position)
        value = chart.pool(value + chart.log_priors(chart.at(change)))
        gradient = chart.pool(gradient + chart.prior_gradient(change)) * self.unit
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        return -value / self.count, -gradient / self.count[:, None]

    def _update(self, *arguments: Any) -> tuple[Array, Any]:
        import optax

        optimizer = optax.with_extra_args_support(self.chart.family.optimizer)

        def one(position: Array, loss: Array, gradient: Array, state: Any) -> tuple[Array, Any]:
            def nearby(point: Array) -> Array:
                """What a line search sees, since it cannot make a pass: curvature is about 1."""
                return loss + (point - position) @ (gradient + (point - position) / 2)

            update, new = optimizer.update(
                gradient, state, position, value=loss, grad=gradient, value_fn=nearby
            )
            new = jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype), state, new)
            # Momentum can point uphill, and a warm-up can stand still.
            return jnp.where(update @ gradient < 0, update, -gradient), new

        return jax.vmap(one)(*arguments)
