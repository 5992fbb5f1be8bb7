"""A fit, one half-step at a time.

With F(q, θ) = E_q[log p(X, Z | θ)] + T·H(q) + log p(θ), the objective is L(θ) = F(q, θ) + gap. An
E-step changes q and closes the gap. An M-step changes θ and lifts F.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from jaxem.analysis.elbo import Bound
from jaxem.core.batch import Batch, whole_batch
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.core.posteriors import Posterior
from jaxem.engine.driver import Path
from jaxem.engine.loop import check_model_type, make_settings
from jaxem.engine.mapping import Flat, map_rows
from jaxem.engine.monitor import Monitor
from jaxem.engine.reduction import RowSum, compiled
from jaxem.engine.threads import own_the_cores
from jaxem.engine.verdict import Status
from jaxem.fitting.density import Density
from jaxem.fitting.inputs import DEFAULT_MAX_ITER, prepare, read_init
from jaxem.fitting.job import Job
from jaxem.fitting.result import Fit


def steps(
    model: LatentVariableModel,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    init: Any = None,
    seed: Any = 0,
    tol: float | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    dtype: Any = None,
) -> Iterator["Step"]:
    """Follow plain EM from one start, and yield a `Step` after each half of each iteration.

    The halves come as E, M, E, ..., M, E. They are those of `fit` with `algorithm="em"`, from the
    same engine under the same check, and the last one's `fit` is that fit. The arguments are those
    of `fit`. Without `init`, the start is the first that `fit` would try.

    Raises:
        MonotonicityError: In place of the M-step that lowered the objective.
    """
    check_model_type(model)
    settings = make_settings(model, tol, max_iter, "em")
    names = init.names if isinstance(init, Density) else None
    with own_the_cores():
        rows = prepare(
            [model], data, weights=weights, labels=labels, lengths=lengths, dtype=dtype, names=names
        )
        walk = _Walk(model, rows, settings, Monitor("steps", show=False), seed)
        path = walk.begin(walk.first_start() if init is None else read_init(walk, init))
    return walk.halves(path)


class Step:
    """Where EM stands after one half-step. Each figure is computed when it is first asked for.

    Attributes:
        kind: "E" if q has just been set to the posterior, or "M" if θ has just been updated.
        iteration: The number of M-steps so far.
        objective: What EM maximises, at this θ: `fit.history[iteration]`.
    """

    def __init__(self, kind: str, walk: "_Walk", path: Path, q_path: Path) -> None:
        self.kind, self.iteration, self.objective = kind, int(path.scalars.n_iter), path.objective
        self._walk, self._state, self._q_params = walk, path.state, q_path.state.params

    @property
    def data(self) -> Dataset:
        """The rows that EM runs on, which for a very large KDE are a sample."""
        return self._walk.learning

    @functools.cached_property
    def fit(self) -> Fit:
        """The fit as it would be if it stopped here, ready to predict, score and sample."""
        with own_the_cores():
            return self._walk.fit_at(self._state)

    @functools.cached_property
    def params(self) -> Params:
        """θ as EM holds it. `fit.params` may be tidier, as with PPCA's loadings on their axes."""
        return Path(self._state).params

    @property
    def log_likelihood(self) -> float:
        """log p(X | θ), which is the objective unless there is a prior or a temperature."""
        return self.fit.log_likelihood

    @functools.cached_property
    def q(self) -> Posterior:
        """q(Z) from the last E-step. A discrete one has the responsibilities in `q.probs`.

        It has one entry for each row, in which a row of weight 0 repeats the first that counts.
        A sequence of weight 0 is left out.
        """
        q = self.q_of(self.data)
        is_by_row = self.data is self._walk.whole and not self._walk.model.sequential
        return jax.tree.map(self.data.expand, q) if is_by_row else q

    def q_of(self, rows: Dataset) -> Posterior:
        """The same for some rows of `data`, where all of them would take too much memory."""
        driver = self._walk.contest.driver
        with own_the_cores():
            arguments = (driver.model, self._q_params)
            if driver.model.sequential:  # Its q ties rows together, so it cannot be built by rows.
                return jax.device_get(compiled(_infer)(*arguments, whole_batch(rows.loaded())))
            return map_rows(_infer, Flat.of(arguments), rows, driver.origin, driver.width)

    @functools.cached_property
    def terms(self) -> Bound:
        """The bound, split into its expected log joint, entropy and prior."""
        return self.bound_at(self._state.params)

    @property
    def bound(self) -> float:
        """F(q, θ), which no half-step lowers."""
        return self.terms.value

    @property
    def gap(self) -> float:
        """The objective less the bound: T·KL(q ‖ posterior), which an E-step makes 0."""
        return self.terms.gap

    def bound_at(self, params: Params) -> Bound:
        """The bound that this step's q gives at any θ, and the objective there."""
        walk = self._walk
        with own_the_cores():
            totals = walk.contest.driver.total(_totals, self._q_params, params)
            joint, entropy, evidence = map(float, totals)
            prior = float(compiled(_log_prior, brief=True)(walk.model, params))
        value, objective = joint + float(walk.model.temperature) * entropy + prior, evidence + prior
        return Bound(value, joint, entropy, prior, objective - value, objective)

    def __repr__(self) -> str:
        return (
            f"{self.kind}-step, iteration {self.iteration}: objective {self.objective:.7g}, "
            f"bound {self.bound:.7g}, gap {round(self.gap, 9):z.3g}"
        )


class _Walk(Job):
    """A job that pauses after each pass, leaving no context open while the caller's code runs."""

    def begin(self, start: Start) -> Path:
        """The path after its first pass."""
        if start.labels is not None and self._has_stand_in:  # The labels are the stand-in's.
            contest = self._contest(self.data, start)
            start = Start(contest.params(contest.begin(start)))
        self.contest = self._on_all_rows(start)
        self.history: tuple[float, ...] = ()
        return self._checked(self.contest.advance(self.contest.paths[0], 1))

    def halves(self, path: Path) -> Iterator[Step]:
        """The next pass judges an M-step, so it is made before that step is shown."""
        yield Step("E", self, path, path)
        while path.status == Status.RUNNING:
            with own_the_cores():
                before, path = path, self._checked(self.contest.advance(path, 1))
            yield Step("M", self, path, before)
            yield Step("E", self, path, path)

    def fit_at(self, state: Any) -> Fit:
        """The `Fit` at an earlier state. The steps share one history, to keep memory linear."""
        history = self.history[: int(state.scalars.n_iter) + 1]
        return self._finish(self.contest, Path(state, history))

    def _checked(self, path: Path) -> Path:
        if path.status == Status.NOT_FINITE:
            raise self._explain(self.contest, path)
        self.history = path.history
        return path


def _totals(model: LatentVariableModel, q_params: Params, params: Params, batch: Batch) -> Any:
    q, posterior = model.infer(q_params, batch), model.infer(params, batch)
    terms = (model.expected_log_joint(params, batch, q), q.entropy(), posterior.log_evidence)
    return [RowSum(batch.weights * term) for term in terms]


def _infer(model: LatentVariableModel, params: Params, batch: Batch) -> Posterior:
    return model.infer(params, batch)


def _log_prior(model: LatentVariableModel, params: Params) -> Any:
    return model.log_prior(params)
