"""Stepwise EM (Cappé and Moulines, 2009): s ← (1 - γ)·s + γ·s(batch), and θ ← M(s).

Statistics may be relative to the θ that `statistics` is given, as moments about a mean are, so
those taken at different θ do not average. Here only q follows the current θ. An average has one θ
of its own, its *frame*, at which all its statistics and its M-step are taken.

A frame must not grow old: moments about a distant mean lose digits, and whatever a model works out
inside `statistics` (missing cells, a Newton step) improves only when the frame moves. So a younger
average gathers the same batches in a newer frame, and takes over once the old one has all but
forgotten what came before. Statistics that ignore θ need neither a frame nor a second average.
"""

import array
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxem.core.batch import Batch
from jaxem.core.chart import Slope
from jaxem.core.data import Dataset
from jaxem.core.model import Largest, LatentVariableModel, Params, Start, Stats
from jaxem.core.precision import cast_floats, wide
from jaxem.engine.driver import Driver
from jaxem.engine.monitor import Monitor
from jaxem.engine.reduction import RowSum, compiled

DEFAULT_DECAY = 0.6

FORGOTTEN = 0.05
"""The most that any component loses of its weight when the younger average takes over."""

_VANISHED = 1e-12


class Sums(NamedTuple):
    """Weighted sums over one batch, or over all of them with the earlier ones discounted.

    Attributes:
        counts: Each component's weight, or the whole weight if q has no components.
    """

    weight: Any
    counts: Any
    log_evidence: Any
    stats: Stats


class State(NamedTuple):
    """θ, and the frames and the sums of the old average and of the young one, if there is one."""

    params: Params
    frames: tuple[Params, Params]
    averages: tuple[Sums, ...]


def expectation(
    model: LatentVariableModel, params: Params, frames: tuple[Params, Params], batch: Batch
) -> tuple[Sums, ...]:
    """The E-step at θ, with its statistics in each frame that is needed."""
    q: Any = model.infer(params, batch)
    w = batch.weights
    counts = q.total(w[:, None])[:, 0] if hasattr(q, "total") else w.sum()[None]

    def statistics(frame: Params) -> Stats:
        return _additive(model, model.statistics(frame, batch, q))

    needed = frames if _depends_on_argument(statistics, params) else frames[:1]
    return tuple(Sums(RowSum(w), counts, RowSum(w * q.log_evidence), statistics(f)) for f in needed)


def update(
    model: LatentVariableModel, state: State, new: tuple[Sums, ...], rate: Any, whole: Any
) -> tuple[State, Any]:
    """Blend in a batch with γ = `rate`, and take the M-step for data of the weight `whole`.

    Returns:
        The next state, and the batch's mean evidence, the log prior and whether all is finite.
    """
    past = state.averages[0].weight
    keep = jnp.where(past > 0, new[0].weight / past * (1 - rate) / rate, 0)
    averages = jax.tree.map(lambda a, b: keep * a + b, state.averages, new)
    (old, young), (frame, next_frame) = (averages[0], averages[-1]), state.frames
    is_ripe = (young.counts >= (1 - FORGOTTEN) * old.counts - _VANISHED * old.weight).all()
    frame, old = _choose(is_ripe, (next_frame, young), (frame, old))

    # A prior weighs against all the data, not against what the average remembers of it.
    stats = jax.tree.map(lambda a: a * (whole / old.weight), old.stats)
    params = cast_floats(model.m_step(frame, stats), wide())

    if len(averages) == 1:
        after = State(params, (params, params), averages)
    else:
        fresh = (params, jax.tree.map(jnp.zeros_like, young))
        next_frame, young = _choose(is_ripe, fresh, (next_frame, young))
        after = State(params, (frame, next_frame), (old, young))
    is_finite = jnp.stack([jnp.isfinite(a).all() for a in jax.tree.leaves(params)]).all()
    figures = (new[0].log_evidence / new[0].weight, model.log_prior(state.params), is_finite)
    return after, jnp.stack([jnp.asarray(a, wide()) for a in figures])


class Stepwise:
    """Runs stepwise EM from the host, on whichever batches it is given. It keeps no rows.

    Batch k of equal ones has γ = k^(-decay). In general γ is the batch's share of the memory,
    which is first^(1 - decay)·seen^decay for the weights of the first batch and of all so far.

    Attributes:
        model: The model, already adapted.
        origin: The point on which rows are centred.
        seen: The weight of all the batches so far.
        evidence: The mean log evidence of each batch, at the θ before its step.
        priors: The log prior there.
    """

    def __init__(
        self, model: LatentVariableModel, params: Params, origin: np.ndarray, decay: float
    ) -> None:
        params = jax.tree.map(lambda a: np.asarray(a, wide()), params)
        self.model, self.origin, self.decay = model, origin, decay
        self.state = State(params, (params, params), ())
        self.first = self.seen = 0.0
        self.evidence, self.priors = array.array("d"), array.array("d")

    def step(
        self, batch: Dataset, whole: float, monitor: Monitor, worth: float | None = None
    ) -> None:
        """Take one step, or raise and change nothing.

        `whole` is the weight of all the data, and `worth` that of a sample before it was scaled up.
        """
        state, weight = self.state, worth or batch.total_weight
        first, seen = self.first or weight, self.seen + weight
        rate = weight / (max(first, weight) ** (1 - self.decay) * seen**self.decay)
        new = self.driver(batch, monitor).total(expectation, state.params, state.frames)
        if not state.averages:
            state = state._replace(averages=jax.tree.map(np.zeros_like, new))
        state, figures = compiled(update, brief=True)(self.model, state, new, min(rate, 1.0), whole)
        evidence, prior, is_finite = np.asarray(figures).tolist()
        if not (is_finite and np.isfinite(evidence)):
            what = "the M-step is not finite"
            if not np.isfinite(evidence):
                what = f"its log-likelihood is {evidence} at the parameters so far"
            raise ValueError(
                f"online EM cannot use batch {len(self.evidence)}: {what}; check that its rows "
                "lie in the model's support, or give the model a prior"
            )
        self.state, self.first, self.seen = state, first, seen
        self.evidence.append(evidence)
        self.priors.append(prior)

    def driver(self, data: Dataset, monitor: Monitor) -> Driver:
        """What makes a pass over `data`, by the one reduction."""
        # A driver centres its rows on the centre of the data of which they are a part.
        centre = Dataset(self.origin[None], data.dtype)
        return Driver(self.model, data, Start(self.state.params), monitor, centre)

    @property
    def params(self) -> Params:
        """θ as NumPy arrays, with the entries that only scoring needs."""
        params, sums = jax.tree.map(np.array, self.state.params), self.state.averages[0]
        return self.model.conclude(params, float(sums.log_evidence) / float(sums.weight))

    @property
    def shares(self) -> np.ndarray:
        """Each component's share of the weight in memory."""
        sums = self.state.averages[0]
        return np.asarray(sums.counts) / float(sums.weight)

    def __getstate__(self) -> dict[str, Any]:
        """A JAX array would come back as float32."""
        return vars(self) | {"state": jax.device_get(self.state)}


def check_stepwise(model: LatentVariableModel) -> None:
    """Refuse a model whose parameters are the rows, or take their shape from all of them."""
    if model.holds_rows or model.starts_from_all_rows:
        raise ValueError(
            f"{type(model).__name__} needs every row before it can start, so online EM cannot "
            "fit it from batches; use algorithm='auto'"
        )


def _additive(model: LatentVariableModel, stats: Stats) -> Stats:
    for node in jax.tree.leaves(stats, is_leaf=lambda node: isinstance(node, Largest | Slope)):
        if isinstance(node, Largest):
            raise ValueError(
                f"online EM averages statistics, but {type(model).__name__} has one that merges "
                "by maximum; use algorithm='auto'"
            )
        if isinstance(node, Slope) and node.hessian is None:
            raise ValueError(
                "an optimiser's M-step reads the rows again, which online EM cannot do; leave out "
                "optimizer= to take Newton steps, or use algorithm='auto'"
            )
    return stats


def _depends_on_argument(function: Callable[[Any], Any], example: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(example).jaxpr
    reached = set(jaxpr.invars)

    def any_reached(atoms: Any) -> bool:
        return any(not isinstance(a, core.Literal) and a in reached for a in atoms)

    for eqn in jaxpr.eqns:
        if any_reached(eqn.invars):
            reached.update(eqn.outvars)
    return any_reached(jaxpr.outvars)


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
