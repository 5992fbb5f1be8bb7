"""The result of a fit."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxem.engine.verdict import Status
from jaxem.fitting import report
from jaxem.fitting.density import Density


class Record(NamedTuple):
    """The objective along the way, and totals over the rows at the end."""

    history: np.ndarray
    totals: dict[str, float]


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
    """

    status: Status
    n_iter: int
    n_passes: int
    n_observations: float
    n_missing: int
    flaws: tuple[str, ...]
    notes: tuple[str, ...]
    _source: Record | Callable[[], Record]
    monotone: bool = True

    @functools.cached_property
    def _record(self) -> Record:
        """A model with nothing to learn makes its one pass only if the objective is asked for."""
        return self._source if isinstance(self._source, Record) else self._source()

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

    def __repr__(self) -> str:
        why = _STOPS[self.status].format(report.count(self.n_iter, "iteration"))
        size = (
            f"{report.count(self.n_observations, 'row')}, {report.count(self.n_columns, 'column')}"
        )
        size += f", {report.count(self.n_missing, 'missing cell')}" * bool(self.n_missing)
        lines = [f"{self.model!r}: {why} ({size})"]
        if isinstance(self._source, Record) or "_record" in vars(self):
            figures = {"log-likelihood": self.log_likelihood, "AIC": self.aic, "BIC": self.bic}
            if "inertia" in self._record.totals:
                figures = {"inertia": self.inertia, **figures}
            shown = ", ".join(f"{name} {value:.7g}" for name, value in figures.items())
            lines.append(f"{shown}, {report.count(self.n_params, 'parameter')}")
        lines += report.parameters(self.model, self.params, self.names)
        lines += [f"Degenerate: {flaw}." for flaw in self.flaws]
        return "\n".join(lines + [f"Note: {note}." for note in self.notes])


_STOPS = {
    Status.CONVERGED: "converged after {}",
    Status.MAX_ITER: "NOT converged, out of iterations after {}",
    Status.RUNNING: "NOT converged, set aside after {}",
    Status.DECREASED: "FAILED, the objective fell after {}",
    Status.NOT_FINITE: "FAILED, the objective was not finite after {}",
}
