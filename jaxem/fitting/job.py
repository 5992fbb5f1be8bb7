"""One model on one data set: from choosing a start to the finished `Fit`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxem.core.batch import Batch
from jaxem.core.constraints import from_free, to_free
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.core.source import is_on_device
from jaxem.engine import hosts
from jaxem.engine.driver import Path, origin_for, pass_cost
from jaxem.engine.loop import make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.reduction import RowSum, compiled
from jaxem.engine.threads import own_the_cores, parallel_map
from jaxem.engine.verdict import Settings, Status
from jaxem.fitting import subsample
from jaxem.fitting.checkpoint import Checkpoint
from jaxem.fitting.contest import ROUND, STEPS_PER_START, Contest
from jaxem.fitting.density import modes
from jaxem.fitting.failure import bad_start, explain
from jaxem.fitting.result import Deferred, Fit, Record

# What a default search may cost: on small data so many estimated nanoseconds of one core, and on
# large data so many full passes, which is about what a final fit takes.
_SMALL_BUDGET = 1.5e9
_LARGE_BUDGET = 10
_FEWEST_STARTS, _MOST_STARTS = 4, 16 * ROUND
_MOST_PLAIN_STARTS = ROUND // 2
_STEPS_ON_SAMPLE = 100
_STEPS_IN_SCREENING = 48
_STEPS_PER_TEMPERATURE = 50


class Job:
    """The state that the stages of one fit share. Use it with float64 allowed.

    Args:
        peers: Other models that are fitted to the same data, to share compiled programs with.
        mesh: The devices among which the last stage shares the rows.
        checkpoint: Where the last stage keeps its progress.

    Attributes:
        whole: All the data.
        learning: The rows on which EM ends: all, unless the model asks for fewer.
        data: The rows on which starts are made and compared: those, or their stand-in in memory.
    """

    def __init__(
        self,
        model: LatentVariableModel,
        data: Dataset,
        settings: Settings,
        monitor: Monitor,
        seed: Any,
        peers: Sequence[LatentVariableModel] = (),
        mesh: Mesh | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.model = model.adapt(data.summary)
        self.settings, self.monitor, self.rng = settings, monitor, np.random.default_rng(seed)
        self.whole, self.learning = data, self.model.learning_rows(data, self.rng)
        self.data, self.mesh, self.checkpoint = self.learning.stand_in, mesh, checkpoint
        self.wide = self.model.widened(peers) if len(peers) > 1 else None
        self.sample_size = None
        if model.searches_on_sample:
            self.sample_size = subsample.sample_size(self.wide or model, self.data)

    def from_start(self, start: Start, anneal: Sequence[float] = ()) -> Fit:
        """Follow one start to the end."""
        for temperature in anneal:
            contest = self._contest(self.data, start, self.model.replace(temperature=temperature))
            params = contest.params(contest.run(start, _STEPS_PER_TEMPERATURE))
            start = self.projected(self._shaken(params))
        if start.labels is not None and self._has_stand_in:
            contest = self._contest(self.data, start)
            start = Start(contest.params(contest.begin(start)))
        return self._last_stage(self._on_all_rows(start))

    def resume(self) -> Fit:
        """Go on from where the checkpoint was left."""
        assert self.checkpoint is not None
        like = self.model.first_start(self._sample(), self.rng).params
        paths = self.checkpoint.resume(like, self.settings)
        contest = self._on_all_rows(Start(paths[0].params))
        contest.paths = paths
        return self._last_stage(contest)

    @property
    def is_large(self) -> bool:
        """Whether each pass of the last stage keeps every core busy."""
        return self.sample_size is not None or self._has_stand_in

    def search(self, n_init: int | None, effort: float = 1.0, rival: Fit | None = None) -> Fit:
        """Restart, and finish the best. An earlier fit of the same model takes part too."""
        is_at_hand = not (hosts.spans_hosts(self.mesh) or is_on_device(self.learning.x))
        if is_at_hand and (solved := self.model.solve(self.learning, parallel_map)) is not None:
            params, total = solved
            record = Record(np.array([total]), {"log_likelihood": total, "log_confidence": 0.0})
            return self._fit(self.model, params, None, record, [])
        known = [] if rival is None else [Start(rival.params)]
        if self.sample_size is not None:
            return self._search_on_samples(self.sample_size, n_init, effort, known)
        start = self.first_start()
        if self.model.n_params(start.params) == 0:
            # Parameters that wait for an M-step from labels do not hold the fixed values yet.
            start = start if start.labels is None else self.projected(start.params)
            return self.from_start(start) if self.learning.outline else self._unfitted(start)
        return self._conclude(self._explore(self.data, start, n_init, effort, known))

    def screen(self, starts: Sequence[Start], tol: float) -> Fit:
        """A quick fit from these few starts, good enough to tell whether the model contends."""
        job = copy.copy(self)
        if not self.model.hard:
            job.settings = self.settings._replace(tol=max(tol, self.settings.tol))
        if not starts or self.model.n_params(starts[0].params) == 0:
            return job.search(n_init=1)
        contest = job._contest(self.data, starts[0])
        contest.play(starts, n_stages=1)
        return job._finish(contest, contest.finalists(1, _STEPS_IN_SCREENING)[0])

    def _search_on_samples(
        self, size: int, n_init: int | None, effort: float, known: Sequence[Start]
    ) -> Fit:
        """Fit roughly, sample the rows that this fit explains worst, and search on those."""
        sample = subsample.uniform(self.data, size, self.rng)
        first = self.model.first_start(sample, self.rng)
        rough = self._explore(sample, first, 1, effort, known)
        path = rough.best(rough.paths, 1)[0]
        if path.status == Status.NOT_FINITE:
            return self._finish(rough, path)
        start = Start(rough.params(path))
        final = self._contest(self.data, start)
        if self.model.n_components > 1:
            chances = subsample.importance(self.data, *final.driver.rows(modes, path.state.params))
            sample, fresh = subsample.by_priority(self.data, chances, size, 2, self.rng)
            first = self.model.first_start(sample, self.rng)
            contest = self._explore(sample, first, n_init, effort, [start])
            paths = contest.finalists(n_steps=_STEPS_ON_SAMPLE)
            paths = [path for path in paths if not contest.flaws(path)] or paths[:1]
            if len(paths) > 1:
                # Judged on fresh rows, a fit gains nothing from its own sample's noise.
                judge = self._contest(fresh, first).driver
                scores = [judge.level(path.state.params, self.settings).objective for path in paths]
                paths = [paths[int(np.nan_to_num(scores, nan=-np.inf).argmax())]]
            start = Start(contest.params(paths[0]))
        final.paths = [final.begin(start)]
        return self._conclude(final)

    def first_start(self) -> Start:
        """The model's own first choice, which on large data comes from a sample."""
        if self.sample_size is None:
            return self.model.first_start(self.data, self.rng)
        sample = self._sample()
        start = self.model.first_start(sample, self.rng)
        contest = self._contest(sample, start)
        return Start(contest.params(contest.run(start, 1)))

    def _sample(self) -> Dataset:
        if self.sample_size is None:
            return self.data
        return subsample.uniform(self.data, self.sample_size, self.rng)

    def projected(self, params: Params) -> Start:
        """A start at the nearest θ from which EM cannot fall."""
        return Start(jax.device_get(compiled(_project, brief=True)(self.model, params)))

    @property
    def _has_stand_in(self) -> bool:
        return self.data is not self.learning or self.mesh is not None

    def _on_all_rows(self, start: Start) -> Contest:
        """A contest with this one start."""
        if hosts.spans_hosts(self.mesh):
            start = Start(hosts.from_first(start.params))
        arguments = (self.learning, self.learning, start, self.settings, self.monitor, self.wide)
        contest = Contest(self.model, *arguments, self._explain, self.mesh)
        contest.paths = [contest.begin(start)]
        return contest

    def _conclude(self, contest: Contest) -> Fit:
        """Finish a search on `data`, and then on the rows that those stand in for."""
        if self._has_stand_in:
            with hosts.together(self.mesh):
                if (path := contest.finalists()[0]).status == Status.NOT_FINITE:
                    raise self._explain(contest, path)
            contest = self._on_all_rows(Start(contest.params(path)))
        return self._last_stage(contest)

    def _last_stage(self, contest: Contest) -> Fit:
        if self.checkpoint is not None and not self.checkpoint.can_resume:
            self.checkpoint.begin(contest.paths, self.settings)
        return self._finish(contest, contest.finalists(checkpoint=self.checkpoint)[0])

    def _contest(
        self, data: Dataset, start: Start, model: LatentVariableModel | None = None
    ) -> Contest:
        """A contest on `data`, which is the job's own or a sample of it."""
        arguments = (data, self.data, start, self.settings, self.monitor, self.wide)
        return Contest(model or self.model, *arguments, explain=self._explain)

    def _finish(self, contest: Contest, path: Path) -> Fit:
        """The `Fit` at the end of a path, or the error that explains why there is none."""
        if path.status == Status.NOT_FINITE:
            raise self._explain(contest, path)
        return self._fit_at(contest, path)

    def _unfitted(self, start: Start) -> Fit:
        """The `Fit` of a model with nothing to learn."""
        weights = None if self.data.weights is None else self.data.weights.copy()
        x = self.model.rows_of(start.params)
        x = self.data.x.copy() if x is None else x
        data = dataclasses.replace(self.data, x=x, weights=weights)
        return self._fit(self.model, start.params, None, Deferred(evaluate, data), [])

    def _explain(self, contest: Contest, path: Path) -> Exception:
        """The error for a path that failed the check."""
        return explain(contest, path, self._fit_at)

    def _explore(
        self,
        data: Dataset,
        first: Start,
        n_init: int | None,
        effort: float,
        known: Sequence[Start],
    ) -> Contest:
        contest = self._contest(data, first)
        n_starts = n_init or self._affordable(contest, effort)
        others = self.model.starts(data, self.rng, min(n_starts, ROUND) - 1) if n_starts > 1 else []
        contest.explore(
            [*_distinct([first, *others]), *known], n_starts, self.rng, adaptive=n_init is None
        )
        return contest

    def _affordable(self, contest: Contest, effort: float) -> int:
        if self.model.n_components == 1:
            return 1
        if self.sample_size is not None and self.model.starts_on_sample:
            return int(self.model.starts_on_sample)
        budget = _SMALL_BUDGET * effort
        if self.sample_size is not None:
            full = _LARGE_BUDGET * pass_cost(contest.driver.width, self.learning)
            budget = max(full, budget * (2 * self.sample_size / len(self.data)) ** 2)
        most = _MOST_STARTS * effort**2 if self.model.searches_on_sample else _MOST_PLAIN_STARTS
        return int(max(min(budget / contest.driver.cost / STEPS_PER_START, most), _FEWEST_STARTS))

    def _shaken(self, params: Params) -> Params:
        """Components that merged at a high temperature can only part if they differ a little."""
        if (constraints := self.model.constraints_of(params)) is None:
            return params
        free = jax.device_get(compiled(to_free)(constraints, params))
        free = jax.tree.map(lambda a: a + 0.02 * self.rng.normal(size=a.shape), free)
        return compiled(from_free)(constraints, free, params)

    def _fit_at(self, contest: Contest, path: Path) -> Fit:
        level = path.scalars.level
        params = contest.model.conclude(contest.params(path), level.log_evidence / level.weight)
        return self._fit(
            contest.model, params, path, _record(contest, path, params), contest.flaws(path)
        )

    def _fit(
        self,
        model: LatentVariableModel,
        params: Params,
        path: Path | None,
        source: Any,
        flaws: list[str],
    ) -> Fit:
        data = self.whole
        if self.learning is not data:
            params = model.extended(params, self.learning, data)
        return Fit(
            model=model,
            params=params,
            names=data.names,
            dtype=data.dtype,
            origin=origin_for(model, data),
            status=Status.CONVERGED if path is None else path.status,
            n_iter=0 if path is None else int(path.scalars.n_iter),
            n_passes=0 if path is None else int(path.scalars.n_passes),
            n_observations=data.total_weight,
            n_missing=data.n_missing,
            flaws=tuple(flaws),
            notes=tuple(model.notes(data.stand_in)),
            _source=source,
        )


def _record(contest: Contest, path: Path, params: Params) -> Record:
    level = path.scalars.level
    totals = {"log_likelihood": level.log_evidence, "log_confidence": level.log_confidence}
    if contest.model.scored_apart:
        scores = contest.driver.total(_scores, params)
        totals |= {name: float(total) for name, total in scores.items()}
    return Record(np.array(path.history), totals)


def evaluate(model: LatentVariableModel, params: Params, data: Dataset) -> Record:
    """The objective and the totals at θ, with no iteration."""
    start, settings = Start(params), make_settings(model, None, 0, "auto")
    with own_the_cores(), Monitor(repr(model), show=True) as monitor:
        contest = Job(model, data, settings, monitor, 0)._contest(data, start)
        path = contest.run(start)
        if path.status == Status.NOT_FINITE:
            raise bad_start(contest, path)
        return _record(contest, path, params)


def _distinct(starts: Sequence[Start]) -> list[Start]:
    """An `init` that ignores its key gives one start, however often it is asked."""
    if starts[0].labels is not None:
        return list(starts)
    first = jax.tree.leaves(starts[0].params)
    is_constant = all(
        all(map(np.array_equal, first, jax.tree.leaves(s.params))) for s in starts[1:]
    )
    return list(starts[: 1 if is_constant else None])


def _project(model: LatentVariableModel, params: Params) -> Params:
    return model.project(params)


def _scores(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return jax.tree.map(lambda terms: RowSum(batch.weights * terms), model.scores(params, batch))
