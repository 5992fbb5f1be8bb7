"""The result of a fit."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.core.data import Dataset
from jaxem.engine.verdict import Status
from jaxem.fitting import report
from jaxem.fitting.density import Density


class Record(NamedTuple):
    """The objective along the way, and totals over the rows at the end."""

    history: np.ndarray
    totals: dict[str, float]


class Deferred(NamedTuple):
    """The rows of a fit with nothing to learn, and how to score them at a model and a θ."""

    evaluate: Callable[[Any, Any, Dataset], Record]
    data: Dataset


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Density):
    """A fitted model, and how it got there. Print it for a summary.

    Attributes:
        status: Why the iteration stopped.
        n_iter: The number of accepted iterations of the start that won.
        n_passes: The passes over the data that those took; SQUAREM makes more than one for some.
        n_observations: The total weight of the rows.
        n_missing: The number of NaN cells.
        flaws: Why the fit is degenerate, if it is.
        notes: What is worth knowing about the data, such as constant or collinear columns.
        monotone: False after online EM, whose objective can fall and is not checked. `n_iter` then
            counts batches, each entry of `history` but the last is an estimate from one batch,
            and `n_observations` counts the rows that the likelihood is over.
    """

    status: Status
    n_iter: int
    n_passes: int
    n_observations: float
    n_missing: int
    flaws: tuple[str, ...]
    notes: tuple[str, ...]
    _source: Record | Deferred
    monotone: bool = True

    _SAVED_AS = "Fit"

    @functools.cached_property
    def _record(self) -> Record:
        """A model with nothing to learn makes its one pass only if the objective is asked for."""
        if isinstance(source := self._source, Record):
            return source
        return source.evaluate(self.model, self.params, source.data)

    @property
    def _is_scored(self) -> bool:
        return isinstance(self._source, Record) or "_record" in vars(self)

    @property
    def converged(self) -> bool:
        """Whether the fit stopped near an optimum."""
        return self.status == Status.CONVERGED

    @property
    def degenerate(self) -> bool:
        """Whether a component has collapsed or is empty."""
        return bool(self.flaws)

    @property
    def history(self) -> np.ndarray:
        """The objective at the start, then after each of the `n_iter` iterations."""
        return self._record.history

    @property
    def objective(self) -> float:
        """What was maximised: weighted, tempered or leave-one-out, plus the log prior."""
        return float(self.history[-1])

    @property
    def log_likelihood(self) -> float:
        """The total over all rows, in the data's units and without any prior."""
        return self._record.totals["log_likelihood"]

    @property
    def inertia(self) -> float:
        """For k-means, the weighted sum of squared distances to the nearest centre."""
        if "inertia" not in self._record.totals:
            raise AttributeError(f"{self.model!r} has no inertia; k-means does")
        return self._record.totals["inertia"]

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return int(self.model.n_params(self.params))

    @property
    def aic(self) -> float:
        """2p - 2·log L. Lower is better."""
        return 2 * self.n_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """p·log N - 2·log L. Lower is better, which is the opposite of mclust's sign."""
        return self.n_params * math.log(self.n_observations) - 2 * self.log_likelihood

    @property
    def icl(self) -> float:
        """BIC - 2·Σ log (each row's largest responsibility), which penalises overlap."""
        return self.bic - 2 * self._record.totals["log_confidence"]

    def _summary(self) -> list[report.Block]:
        stops, unit = (_STOPS, "iteration") if self.monotone else (_ONLINE_STOPS, "online step")
        why = stops[self.status].format(report.count(self.n_iter, unit))
        size = [report.count(self.n_observations, "row"), report.count(self.n_columns, "column")]
        size += [report.count(self.n_missing, "missing cell")] * bool(self.n_missing)
        heading = f"{self.model!r}: {why} ({', '.join(size)})"
        return [
            heading if self.converged else report.Alert(heading),
            *([self._criteria()] if self._is_scored else []),
            *report.parameters(self.model, self.params, self.names, self.n_columns),
            *(report.Alert(f"Degenerate: {flaw}.") for flaw in self.flaws),
            *(f"Note: {note}." for note in self.notes),
        ]

    def _criteria(self) -> str:
        figures = {"log-likelihood": self.log_likelihood, "AIC": self.aic, "BIC": self.bic}
        if "inertia" in self._record.totals:
            figures = {"inertia": self.inertia, **figures}
        elif self.model.n_components and self._record.totals.get("log_confidence"):
            figures["ICL"] = self.icl
        shown = ", ".join(f"{name} {value:.7g}" for name, value in figures.items())
        return f"{shown}, {report.count(self.n_params, 'parameter')}"

    def _lasting_source(self) -> Record | Deferred:
        """Rows leave the process only if θ holds them anyway, when scoring them may be costly."""
        return self._source if self.model.holds_rows and not self._is_scored else self._record

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_source": self._lasting_source()}

    def _saved(self) -> dict[str, Any]:
        fields = super()._saved() | {"status": Status(self.status).name}
        if isinstance(source := self._lasting_source(), Record):
            totals = {name: float(total) for name, total in source.totals.items()}
            return fields | {"history": source.history, "totals": totals}
        kept = ("x", "weights", "labels", "index", "n_given", "lengths")
        return fields | {"rows": {name: getattr(source.data, name) for name in kept}}


_STOPS = {
    Status.CONVERGED: "converged after {}",
    Status.MAX_ITER: "NOT converged, out of iterations after {}",
    Status.RUNNING: "NOT converged, set aside after {}",
    Status.DECREASED: "FAILED, the objective fell after {}",
    Status.NOT_FINITE: "FAILED, the objective was not finite after {}",
}
_ONLINE_STOPS = _STOPS | {
    Status.CONVERGED: "settled after {}, not monotone",
    Status.MAX_ITER: "NOT settled, out of passes after {}, not monotone",
    Status.RUNNING: "{} so far, not monotone",
}
