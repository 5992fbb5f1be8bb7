"""`fit(algorithm="online")`: a start from a sample, stepwise EM, and then the likelihood."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxem.core.arguments import number, whole_number
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel
from jaxem.core.reading import read
from jaxem.engine.driver import origin_for
from jaxem.engine.monitor import Monitor
from jaxem.engine.online import DEFAULT_DECAY, Stepwise, check_stepwise
from jaxem.engine.verdict import Status
from jaxem.fitting import batches, report, subsample
from jaxem.fitting.density import modes
from jaxem.fitting.inputs import prepare, read_init
from jaxem.fitting.job import Job
from jaxem.fitting.online import (
    Form,
    flaws_of,
    names_in,
    read_like,
    score,
    start_settings,
)
from jaxem.fitting.result import Fit

DEFAULT_TOL = 5e-3


class OnlineJob:
    """The state that the stages of one online fit share. The arguments are `fit`'s."""

    def __init__(
        self,
        model: LatentVariableModel,
        monitor: Monitor,
        init: Any,
        n_init: int | None,
        seed: Any,
        tol: float | None,
        max_iter: int,
        batch_size: int | None,
        held_out: Any,
    ) -> None:
        check_stepwise(model)
        self.model, self.monitor, self.init, self.n_init = model, monitor, init, n_init
        self.rng, self.held_out = np.random.default_rng(seed), held_out
        self.tol = DEFAULT_TOL if tol is None else number("tol", tol)
        self.most_passes = whole_number("max_iter", max_iter)
        self.size = None if batch_size is None else whole_number("batch_size", batch_size)

    def fit(self, data: Any, dtype: Any, **per_row: Any) -> Fit:
        """Fit data that can be read again, or an iterator of batches that cannot."""
        if not isinstance(data, Iterator):
            return self._in_passes(
                prepare([self.model], data, dtype=dtype, names=names_in(self.init), **per_row)
            )
        given = [name for name, value in per_row.items() if value is not None]
        if given or self.model.sequential:
            raise ValueError(
                f"an iterator's batches cannot carry {given[0] if given else 'sequences'}; pass "
                "each batch to jaxem.Online(model).update"
            )
        return self._in_one_shot(data, dtype)

    # Data that can be read again

    def _in_passes(self, data: Dataset) -> Fit:
        """Make passes until one gains less than `tol`. The first is usually enough."""
        form, whole = Form.of(data), data.total_weight
        held_out = self._held_out(form)
        n_rows = batches.sample_rows(self.model, data)
        pool = data.stand_in
        sample = pool if len(pool) <= n_rows else subsample.uniform(pool, n_rows, self.rng)
        run = self._begin(sample, data, whole * len(sample) / len(data), whole)
        one_pass, notes = self._order(run, pool if len(pool) == len(data) else data, sample)
        before = None if held_out is None else self._score(run, form, data, held_out).objective
        for n_passes in range(1, self.most_passes + 1):  # noqa: B007
            along = self._pass(run, one_pass(), whole)
            found = self._score(run, form, data, held_out)
            # To score the start would take a pass, so the θ along the first pass stand in for it.
            gain = found.objective - (along if before is None else before)
            before = found.objective
            if is_settled := self.tol > 0 and gain <= self.tol * self._unit(found):
                break
        return dataclasses.replace(
            found,
            status=Status.CONVERGED if is_settled else Status.MAX_ITER,
            n_passes=n_passes * (2 if held_out is None else 1),
            flaws=flaws_of(run, pool, max(whole, len(data))),
            notes=(*found.notes, *notes, *run.model.notes(pool)),
        )

    def _begin(self, sample: Dataset, data: Dataset, worth: float, whole: float) -> Stepwise:
        """Fit the sample, and let it be the first batch, so that no component starts empty."""
        job = Job(self.model, sample, start_settings(self.model), self.monitor, self.rng)
        job.model = self.model.adapt(data.summary)
        if self.init is not None:
            found = job.from_start(read_init(job, self.init))
        else:
            # A search spends less the more rows it has, but these stand for many more.
            is_part = job.sample_size is not None and worth < whole / 16
            effort = (len(sample) / (2 * (job.sample_size or 1))) ** 2 / 4 if is_part else 1
            found = job.search(self.n_init, max(effort, 1))
        start = read_init(job, found)
        run = Stepwise(job.model, start.params, origin_for(job.model, data), DEFAULT_DECAY)
        run.step(sample, whole, self.monitor, worth)
        return run

    def _order(
        self, run: Stepwise, data: Dataset, sample: Dataset
    ) -> tuple[Callable[[], Iterable[Dataset]], tuple[str, ...]]:
        """What gives the batches of each pass, and any note about them."""
        size = self.size or batches.default_size(len(data), data.n_columns)
        if not data.is_streamed:
            return lambda: batches.dealt(data, size, self.rng), ()
        labels = None
        if self.model.n_components:
            labels = run.driver(sample, self.monitor).rows(modes, run.state.params)[0]
        if batches.are_alike(sample, labels, len(data), size):
            return lambda: data.pieces(size), ()
        return lambda: [data], (
            "the stream's batches are not alike, so each step took all of them",
        )

    def _pass(self, run: Stepwise, rows: Iterable[Dataset], whole: float) -> float:
        """Step through the batches. Returns the objective, each row at the θ that it met."""
        objective = 0.0
        for batch in rows:
            run.step(batch, whole, self.monitor)
            estimate = run.evidence[-1] * whole + run.priors[-1]
            objective += estimate * batch.total_weight / whole
            self.monitor.count(0, estimate)
        self.monitor.count(1, objective)
        return objective

    def _held_out(self, form: Form) -> Dataset | None:
        if self.held_out is None:
            return None
        return _named("held_out", read_like, form, self.model, self.held_out)

    def _score(self, run: Stepwise, form: Form, data: Dataset, held_out: Dataset | None) -> Fit:
        note = "the likelihood is over a full pass"
        if held_out is not None:
            note = f"the likelihood is over {report.count(len(held_out), 'held-out row')}"
        return score(run, form, held_out or data, self.monitor, note)

    def _unit(self, found: Fit) -> float:
        """What `tol` is a share of. A hard objective has the data's units."""
        if self.model.hard:
            return abs(found.objective)
        return found.n_observations * self.model.temperature

    # An iterator

    def _in_one_shot(self, source: Iterator[Any], dtype: Any) -> Fit:
        """One pass in the given order, with a uniform sample held back to tell if that misled."""
        parts = self._read(source, dtype)
        head = self._head(parts)
        most = batches.sample_rows(self.model, head)
        if len(head) <= 2 * most:
            return self._in_passes(prepare([self.model], head))
        form, n_held = Form.of(head), most // 2
        held_out = self._held_out(form)
        x = head.x[self.rng.permutation(len(head))]
        reservoir = batches.Reservoir(x[:n_held], len(x), self.rng)
        rest = itertools.chain([x[n_held:]], (reservoir.exchange(part.x) for part in parts))
        run = self._follow(rest, form, most)

        # Half of the sample gives a rival fit, which no order of the rows can mislead.
        whole, halves = float(reservoir.n_seen), np.array_split(reservoir.rows, 2)
        sample, judges = (_rows(half, form) for half in halves)
        scaled = dataclasses.replace(sample, weights=np.full(len(sample), whole / len(sample)))
        scaled = prepare([self.model], scaled)
        form = dataclasses.replace(form, dtype=scaled.dtype)
        rival = self._begin(scaled, scaled, len(sample), whole)
        ours, theirs = (self._score(r, form, sample, judges) for r in (run or rival, rival))
        notes: tuple[str, ...] = ()
        if run is None or theirs.objective - ours.objective > self.tol * self._unit(theirs):
            size = report.count(len(sample), "row")
            run, notes = rival, (f"the batches' order misled, so the fit is to a sample of {size}",)
        else:
            run.step(sample, whole, self.monitor)
        if held_out is not None:
            run.step(judges, whole, self.monitor)
        found = self._score(run, form, sample, held_out or judges)
        return dataclasses.replace(
            found,
            status=Status.CONVERGED,
            flaws=flaws_of(run, scaled, whole),
            notes=(*found.notes, *notes, *run.model.notes(scaled)),
        )

    def _head(self, parts: Iterator[Dataset]) -> Dataset:
        """The first rows: all, or more than twice as many as a start needs."""
        head, n_rows = [], 0
        for part in parts:
            head.append(batches.joined([part]))  # The source may fill the same buffer again.
            if (n_rows := n_rows + len(part)) > 2 * batches.sample_rows(self.model, part):
                break
        if not head:
            raise ValueError("the iterator gave no batch; it may have been used up already")
        return batches.joined(head)

    def _follow(self, parts: Iterator[np.ndarray], form: Form, n_first: int) -> Stepwise | None:
        """Step through all the parts. None if the first rows are too alike to start on."""
        x = next(parts)
        try:
            first = prepare([self.model], _rows(x[:n_first], form))
        except ValueError:
            collections.deque(parts, maxlen=0)
            return None
        run = self._begin(first, first, n_first, n_first)
        size = self.size or batches.default_size(2**22, form.n_columns)
        for rows in batches.regrouped(itertools.chain([x[n_first:]], parts), size):
            run.step(_rows(rows, Form.of(first)), run.seen + len(rows), self.monitor)
            self.monitor.count(0, run.evidence[-1])
        return run

    def _read(self, source: Iterator[Any], dtype: Any) -> Iterator[Dataset]:
        form = None
        for i, batch in enumerate(source):
            rows = _named(
                f"batch {i}",
                read_like,
                form,
                self.model,
                batch,
                dtype=dtype,
                names=names_in(self.init),
            )
            form = form or Form.of(rows)
            yield rows


def _rows(x: np.ndarray, form: Form) -> Dataset:
    return dataclasses.replace(read(x, dtype=form.dtype), names=form.names)


def _named(name: str, function: Callable[..., Dataset], *args: Any, **options: Any) -> Dataset:
    try:
        return function(*args, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in {name}, {error}") from None
