"""Choose among models."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxem.analysis.bootstrap import ratio_test
from jaxem.analysis.table import Table
from jaxem.core.arguments import one_of, whole_number
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import own_the_cores
from jaxem.fitting import report
from jaxem.fitting.fit import warn_about
from jaxem.fitting.inputs import DEFAULT_MAX_ITER, prepare
from jaxem.fitting.result import Fit
from jaxem.fitting.sweep import Sweep

CRITERIA = ("bic", "icl", "aic", "cv", "elbow", "lrt")
_LEVEL = 0.05
_MOST_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The outcome of `select`.

    Attributes:
        best: The chosen fit.
        fits: Every model's fit, in the order given; None where the data was too little for it.
        table: One row for each model, in the order given.
        criterion: What chose.
    """

    best: Fit
    fits: tuple[Fit | None, ...]
    table: Table
    criterion: str

    def __repr__(self) -> str:
        return report.as_text(self._summary())

    def _repr_html_(self) -> str:
        return report.as_html(self._summary())

    def _summary(self) -> list[report.Block]:
        order = np.arange(len(self.fits))
        if len(order) > _MOST_SHOWN and self.criterion not in ("elbow", "lrt"):
            order = np.lexsort((self.table[self.criterion], self.table["degenerate"]))[:_MOST_SHOWN]
        shown = Table({name: [column[i] for i in order] for name, column in self.table.items()})
        marked = next((row for row, i in enumerate(order) if self.fits[i] is self.best), None)
        n_more = len(self.fits) - len(order)
        return [
            f"Best by {self.criterion}: {self.best.model!r}",
            shown.grid(marked),
            *[f"... and {n_more} more in .table"] * bool(n_more),
            *(report.Alert(f"Degenerate: {flaw}.") for flaw in self.best.flaws),
            *[report.Alert("The best fit has NOT converged.")] * (not self.best.converged),
        ]


def select(
    models: Iterable[LatentVariableModel],
    data: Any,
    criterion: str = "bic",
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    n_init: int | None = None,
    seed: Any = 0,
    tol: float | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    algorithm: str = "auto",
    dtype: Any = None,
    folds: int = 5,
    n_boot: int = 99,
    progress: bool = True,
) -> Selection:
    """Fit each model and choose one. A degenerate fit never wins over a sound one.

    Of more than 16 models, all are screened from two starts at a loose tolerance, and only the
    leaders are searched further. Give `n_init` to treat all alike.

    Args:
        models: The candidates.
        data: As for `fit`, and so are the options that are not described here.
        criterion: "bic", "icl" or "aic"; "cv", which is -2 × the held-out log-likelihood; "elbow",
            the bend in k-means' log inertia; or "lrt", which steps along nested models for as long
            as `likelihood_ratio_test` rejects at the 5% level.
        folds: The number of folds for "cv". A sequence is held out whole.
        n_boot: The number of bootstrap samples in each test for "lrt".
    """
    models, criterion = list(models), one_of("criterion", criterion, CRITERIA)
    if not models:
        raise ValueError("select needs at least one model")
    n_init = None if n_init is None else whole_number("n_init", n_init)
    options = {"tol": tol, "max_iter": max_iter, "algorithm": algorithm}
    with own_the_cores(), Monitor("select", progress) as monitor:
        given = {"weights": weights, "labels": labels, "lengths": lengths}
        rows = prepare(models, data, dtype=dtype, lenient=True, **given)
        rng = np.random.default_rng(seed)

        def sweep(part: Dataset, by: str) -> list[Fit | None]:
            """Fit the models that `part` has enough rows for. `by` ranks them for restarts."""
            usable = _usable(models, part)
            # A curve or a sequence needs every point to be good, not only the lowest.
            starts = n_init or (16 if by in ("elbow", "lrt") and len(usable) > 16 else None)
            run = Sweep([models[i] for i in usable], part, monitor, rng, **options).run
            fits = dict(zip(usable, run(starts, lambda fit: getattr(fit, by)), strict=True))
            return [fits.get(i) for i in range(len(models))]

        ranking = "aic" if criterion == "cv" else criterion  # Both estimate the same risk.
        fits = sweep(rows, ranking)
        table = _tabulate(models, fits)
        if criterion == "cv":
            table["cv"] = _cross_validate(lambda part: sweep(part, ranking), rows, folds, rng)
        if criterion == "elbow":
            table["inertia"], table["elbow"] = _elbow(fits)
        if criterion == "lrt":
            best, table["p_value"] = _test_in_turn(models, fits, rows, n_boot, rng, monitor)
        else:
            scores = np.array(table[criterion]) * (-1 if criterion == "elbow" else 1)
            is_missing = [fit is None for fit in fits]
            best = int(np.lexsort((scores, table["degenerate"], is_missing))[0])
    chosen = fits[best]
    assert chosen is not None
    warn_about(chosen)
    return Selection(chosen, tuple(fits), table, criterion)


def _usable(models: Sequence[LatentVariableModel], data: Dataset) -> list[int]:
    """The models with no more components than the data has distinct rows."""
    n_distinct = data.count_distinct(enough=max(model.n_components or 1 for model in models))
    usable = [i for i, model in enumerate(models) if (model.n_components or 1) <= n_distinct]
    for i in usable or [0]:
        models[i].validate_for_fit(data)
    return usable


def _tabulate(models: Sequence[LatentVariableModel], fits: Sequence[Fit | None]) -> Table:
    table = Table(model=[repr(m) for m in models], n_components=[m.n_components for m in models])
    absent = {"n_params": None, "converged": False, "degenerate": True}
    for name in ("log_likelihood", "n_params", "aic", "bic", "icl", "converged", "degenerate"):
        table[name] = [getattr(fit, name) if fit else absent.get(name, np.nan) for fit in fits]
    return table


def _cross_validate(
    sweep: Callable[[Dataset], list[Fit | None]],
    data: Dataset,
    folds: int,
    rng: np.random.Generator,
) -> list[float]:
    """-2 × the log-likelihood of each fold, under the fits to the others."""
    total: Any = 0.0
    for out in _deal(data, whole_number("folds", folds, 2), rng):
        train, test = np.flatnonzero(data.counts > out), np.flatnonzero(out)
        if len(test):
            fits, held = sweep(data.take(train, (data.counts - out)[train])), data.take(test)
            scores = [
                out[test] @ fit._log_prob_of_codes(held.x, held.lengths) if fit else np.nan
                for fit in fits
            ]
            total = total - 2 * np.array(scores)
    return total.tolist()


def _deal(data: Dataset, folds: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Each row's weight in each fold. A whole weight counts copies, which are dealt one by one."""
    unit, remedy, counts = "rows", "", data.counts
    if data.lengths is not None:
        unit, remedy, counts = "sequences", "; cut long ones with lengths=", counts[data.ends - 1]
    if folds > max(len(counts), counts.sum()):
        raise ValueError(f"{folds} folds need at least {folds} {unit}, not {len(counts)}{remedy}")
    first = np.eye(folds)[rng.permutation(len(counts)) % folds]
    held = first * counts[:, None]
    if data.weights is not None and not (counts % 1).any():
        held = first + rng.multinomial(counts.astype(int) - 1, np.full(folds, 1 / folds))
    return (out if data.lengths is None else np.repeat(out, data.lengths) for out in held.T)


def _elbow(fits: Sequence[Fit | None]) -> tuple[list[float], list[float]]:
    """The inertias, and how far the logarithm of each lies below the chord between the ends."""
    if not all(fit is None or hasattr(fit, "inertia") for fit in fits):
        raise ValueError("the elbow needs k-means models, which have an inertia")
    inertia = np.array([fit.inertia if fit else np.nan for fit in fits])
    k = np.array([fit.model.n_components if fit else np.nan for fit in fits])
    if len(np.unique(k[~np.isnan(k)])) < 3:
        raise ValueError("the elbow needs at least three different numbers of clusters")
    height = np.log(inertia + 1e-12 * np.nanmax(inertia))
    ends = [np.nanargmin(k), np.nanargmax(k)]
    return inertia.tolist(), (np.interp(k, k[ends], height[ends]) - height).tolist()


def _test_in_turn(
    models: Sequence[LatentVariableModel],
    fits: Sequence[Fit | None],
    data: Dataset,
    n_boot: int,
    rng: np.random.Generator,
    monitor: Monitor,
) -> tuple[int, list[float]]:
    """The first model that the next does not beat, and each p-value against the one before."""
    if whole_number("n_boot", n_boot) + 1 < 1 / _LEVEL:
        raise ValueError(f"n_boot must be at least 19 to reject at the 5% level, not {n_boot}")
    sizes = {i: fit.n_params for i, fit in enumerate(fits) if fit and not fit.degenerate}
    order = sorted(sizes, key=sizes.__getitem__) or [next(i for i, fit in enumerate(fits) if fit)]
    p_values = [np.nan] * len(models)
    for i, j in itertools.pairwise(order):
        p_values[j] = ratio_test(models[i], models[j], data, n_boot, rng, monitor).p_value
        if p_values[j] > _LEVEL:
            return i, p_values
    return order[-1], p_values
