"""`Online`: a fit that is fed one batch at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxem.core.arguments import number, whole_number
from jaxem.core.batch import Batch, whole_batch
from jaxem.core.convert import Names, check_unambiguous, names_for
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.outline import inspected, opened
from jaxem.engine.driver import origin_for
from jaxem.engine.loop import check_model_type, make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.online import DEFAULT_DECAY, Stepwise, check_stepwise
from jaxem.engine.reduction import RowSum, compiled
from jaxem.engine.space import climbs
from jaxem.engine.threads import own_the_cores
from jaxem.engine.verdict import Settings, Status
from jaxem.fitting import batches, report
from jaxem.fitting.density import SAFE_IN_FLOAT32, Density
from jaxem.fitting.inputs import DEFAULT_MAX_ITER, check_labels, prepare, read_init
from jaxem.fitting.job import Job
from jaxem.fitting.result import Fit, Record


class Online:
    """Online EM, for batches that each resemble the data as a whole. It pickles.

    Each `update` blends a batch's statistics into a running average, and takes an M-step from that.
    The objective can fall, so nothing checks it. For sorted data, use `fit(algorithm="online")`.

    Args:
        model: Any model with additive statistics. `KMeans` gives mini-batch k-means.
        init: The start: parameters, an earlier fit or K×D centres. It carries no weight. By
            default the start is a batch fit to the first rows.
        n_init: The number of starts of that fit.
        seed: Its seed.
        decay: Batch k of equal ones gets the weight k^(-decay), which is above 0.5 and at most 1.
            At 1 all rows count alike; lower values forget the early ones sooner.
        warm_up: Rows are kept until there are this many, and together make the first batch, which
            sets the scale of floors and priors. More are kept while they give only a degenerate
            fit. With 0, the first batch is taken as it is.
        n_observations: The weight of the whole data, against which a prior counts. By default
            that of the batches so far, so give it if rows come more than once.
        dtype: float32 or float64. By default the first batch's own.
    """

    def __init__(
        self,
        model: LatentVariableModel,
        *,
        init: Any = None,
        n_init: int | None = None,
        seed: Any = 0,
        decay: float = DEFAULT_DECAY,
        warm_up: int = 4096,
        n_observations: float | None = None,
        dtype: Any = None,
    ) -> None:
        check_model_type(model)
        check_stepwise(model)
        if number("decay", decay, 0.5, strict=True) > 1:
            raise ValueError(f"decay must be above 0.5 and at most 1, not {decay}")
        if n_observations is not None:
            n_observations = number("n_observations", n_observations, strict=True)
        self.model, self._init, self._decay, self._whole = model, init, float(decay), n_observations
        self._n_init = None if n_init is None else whole_number("n_init", n_init)
        self._seed = int(np.random.default_rng(seed).integers(2**63))
        self._needed = whole_number("warm_up", warm_up, 0)
        self._reading = {"dtype": dtype, "names": names_in(init)}
        self._form: Form | None = None
        self._kept: list[Dataset] = []
        self._run: Stepwise | None = None
        self._n_rows = 0

    def update(self, batch: Any, **per_row: Any) -> Self:
        """Learn from some more rows. A batch that raises an error changes nothing.

        Args:
            batch: Rows, as `fit` takes them.
            **per_row: Their `weights`, `labels` or `lengths`, as `fit` takes them.
        """
        with own_the_cores(), Monitor("", show=False) as monitor:
            rows = read_like(self._form, self.model, batch, **self._reading, **per_row)
            if self._run is not None and not self._kept:
                self._run.step(rows, self._whole or self._run.seen + rows.total_weight, monitor)
            else:
                self._warm_up(rows, monitor)
        self._n_rows += len(rows)
        return self

    @property
    def density(self) -> Density:
        """The model at the parameters so far, to score, label and draw rows."""
        run, form = self._started()
        with own_the_cores():
            return Density(run.model, run.params, form.names, form.dtype, run.origin)

    @property
    def params(self) -> Params:
        """θ so far."""
        return self.density.params

    @property
    def n_steps(self) -> int:
        """The number of steps so far. The rows of the warm-up are one."""
        return len(self._run.evidence) if self._run and not self._kept else int(bool(self._kept))

    def result(self, data: Any, **per_row: Any) -> Fit:
        """The `Fit` so far, with its likelihood over `data`: all the rows, or held-out ones."""
        run, form = self._started()
        with own_the_cores(), Monitor("", show=False) as monitor:
            rows = read_like(form, self.model, data, **per_row)
            note = f"the likelihood is over the {report.count(len(rows), 'row')} given to result()"
            found = score(run, form, rows, monitor, note)
            flaws = flaws_of(
                run,
                rows if isinstance(rows.x, np.ndarray) else rows.typical,
                max(self._whole or run.seen, self._n_rows),
            )
        return dataclasses.replace(found, flaws=flaws)

    def __repr__(self) -> str:
        return f"Online({self.model!r}) after {report.count(self._n_rows, 'row')}"

    def _warm_up(self, rows: Dataset, monitor: Monitor) -> None:
        """Keep the rows, or begin on all that were kept."""
        n_rows, run = self._n_rows + len(rows), None
        if n_rows >= self._needed:
            may_wait = self._needed > 0 and n_rows < batches.sample_rows(self.model, rows)
            try:
                first = self._checked([*self._kept, rows])
            except ValueError:
                if not may_wait:
                    raise
            else:
                run = self._begin(first, monitor)
                if not (may_wait and run.model.flaws(run.params, first.stand_in)):
                    self._run, self._kept, self._form = run, [], Form.of(first)
                    return
            self._needed = 2 * n_rows
        self._run, self._form = run, self._form or Form.of(rows)
        self._kept.append(batches.joined([rows]))

    def _started(self) -> tuple[Stepwise, "Form"]:
        """The run. During the warm-up it is a provisional one, on the rows so far."""
        if self._form is None:
            raise ValueError("there is no fit yet; call update with a batch first")
        if self._run is None:
            with own_the_cores(), Monitor("", show=False) as monitor:
                first = self._checked(self._kept)
                self._run, self._form = self._begin(first, monitor), Form.of(first)
        return self._run, self._form

    def _checked(self, parts: Sequence[Dataset]) -> Dataset:
        first = batches.joined(parts) if parts[1:] else parts[0]
        return prepare([self.model], first)

    def _begin(self, first: Dataset, monitor: Monitor) -> Stepwise:
        job = Job(self.model, first, start_settings(self.model), monitor, self._seed)
        if self._init is None:
            start = read_init(job, job.search(self._n_init))
        else:
            start = read_init(job, self._init)
            # A Newton step that nothing checks is safe only near the optimum.
            if start.labels is not None or climbs(job.model, start.params, whole_batch(job.data)):
                start = read_init(job, job.from_start(start))
        run = Stepwise(job.model, start.params, origin_for(job.model, first), self._decay)
        run.step(first, self._whole or first.total_weight, monitor)
        return run


@dataclasses.dataclass(frozen=True)
class Form:
    """What all the batches of one fit have in common."""

    names: Names
    n_columns: int
    dtype: np.dtype

    @classmethod
    def of(cls, rows: Dataset) -> Self:
        """The form of these rows."""
        return cls(rows.names, rows.n_columns, rows.dtype)


def read_like(
    form: Form | None,
    model: LatentVariableModel,
    data: Any,
    names: Names = None,
    **options: Any,
) -> Dataset:
    """Validate rows that must have the form of earlier ones, if there were any."""
    if form is not None:
        names, options["dtype"] = form.names, form.dtype

    def names_of(first: Any) -> Names:
        check_unambiguous(first, names)
        return names or names_for([model], first)

    rows = opened(model, data, names_of, **options)
    if form is not None and rows.n_columns != form.n_columns:
        hint = "; a 1-D array is one column, so pass one row as [row]" * (rows.n_columns == 1)
        raise ValueError(
            f"the fit has {form.n_columns} columns, but these rows have {rows.n_columns}{hint}"
        )
    rows = inspected(rows, [model])
    check_labels("labels", rows.labels, rows, model)
    if rows.largest > SAFE_IN_FLOAT32:
        rows = dataclasses.replace(rows, dtype=np.dtype(np.float64))
    return rows


def names_in(init: Any) -> Names:
    """An earlier fit's parameters are in the order of its own columns."""
    return init.names if isinstance(init, Density) else None


def start_settings(model: LatentVariableModel) -> Settings:
    """A start need not be nearer to its sample's optimum than that is to the data's."""
    return make_settings(model, None if model.hard else 1e-6, DEFAULT_MAX_ITER, "auto")


def score(run: Stepwise, form: Form, rows: Dataset, monitor: Monitor, note: str) -> Fit:
    """The `Fit` at the run's θ, from one pass over `rows`."""
    model, params, weight = run.model, run.params, rows.total_weight
    totals = run.driver(rows, monitor).total(
        _all_scores if model.scored_apart else _evidence, params
    )
    totals = {name: float(total) for name, total in totals.items()}
    objective = totals.pop("objective") + float(compiled(_log_prior, brief=True)(model, params))
    history = np.append(np.array(run.evidence) * weight + np.array(run.priors), objective)
    return Fit(
        model=model,
        params=params,
        names=form.names,
        dtype=form.dtype,
        origin=run.origin,
        status=Status.RUNNING,
        n_iter=len(run.evidence),
        n_passes=1,
        n_observations=weight,
        n_missing=rows.n_missing,
        flaws=(),
        notes=(f"online EM is not monotone; {note}",),
        _source=Record(history, totals),
        monotone=False,
    )


def flaws_of(run: Stepwise, rows: Dataset, n_rows: float) -> tuple[str, ...]:
    """Why a fit to `n_rows` like these is degenerate, if it is."""
    model, shares = run.model, run.shares
    counts = shares * n_rows if len(shares) == model.n_components else None
    found = model.flaws(run.params, rows, counts)
    if model.hard and not found:  # Batch EM would have moved it, which takes a search of the rows.
        found = [f"component {k} is empty" for k in np.flatnonzero(shares == 0)]
    return tuple(found)


def _evidence(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    q = model.infer(params, batch)
    terms = dict.fromkeys(("objective", "log_likelihood"), q.log_evidence)
    return _weighted(batch, terms | {"log_confidence": q.log_confidence})


def _all_scores(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return _evidence(model, params, batch) | _weighted(batch, model.scores(params, batch))


def _weighted(batch: Batch, terms: Any) -> Any:
    return jax.tree.map(lambda values: RowSum(batch.weights * values), terms)


def _log_prior(model: LatentVariableModel, params: Params) -> Any:
    return model.log_prior(params)
