"""`fit`: validate, seed, restart, run, and raise."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxem.core.arguments import number, whole_number
from jaxem.core.convert import column_name, names_for, to_matrix
from jaxem.core.data import LARGEST_VALUE, Dataset, read, read_labels
from jaxem.core.frames import is_frame, is_series
from jaxem.core.model import LatentVariableModel, Start
from jaxem.core.precision import wide
from jaxem.engine.loop import check_model_type, make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import own_the_cores
from jaxem.engine.verdict import Status
from jaxem.fitting.density import SAFE_IN_FLOAT32, Density
from jaxem.fitting.errors import ConvergenceWarning, DegenerateFitWarning
from jaxem.fitting.job import Job
from jaxem.fitting.result import Fit

DEFAULT_MAX_ITER = 10_000


def fit(
    model: LatentVariableModel,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    init: Any = None,
    n_init: int | None = None,
    seed: Any = 0,
    tol: float | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    algorithm: str = "auto",
    anneal: Sequence[float] = (),
    dtype: Any = None,
    progress: bool = True,
) -> Fit:
    """Fit a model by EM, checking at every iteration that the objective did not fall.

    Args:
        model: Any `LatentVariableModel`.
        data: Rows by columns, as an array or a data frame. A 1-D array is one column, and NaN is
            a missing cell.
        weights: How many times each row counts.
        labels: Each row's known component, or -1 where it is unknown.
        init: The only start: parameters, an earlier fit, one label per row, or K×D centres.
        n_init: The number of starts. By default it adapts to the data and to what they find.
        seed: Anything that `numpy.random.default_rng` takes. The same seed gives the same fit.
        tol: The gain in the objective, per unit of weight, that may be left. By default 1e-9, and
            hard EM runs until no label changes. With 0, only θ standing still stops the fit early.
        max_iter: The most iterations for any one start.
        algorithm: "em", "squarem", or "auto", which is SQUAREM wherever EM is slow.
        anneal: Temperatures to pass through, from one start, before the model's own.
        dtype: float32 or float64. By default the data's own, with integers as float64.
        progress: Whether work of more than two seconds shows a progress bar.

    Raises:
        MonotonicityError: The objective fell, or stopped being finite.
        ValueError: The data or an argument is unusable.
    """
    check_model_type(model)
    settings = make_settings(model, tol, max_iter, algorithm)
    n_init = None if n_init is None else whole_number("n_init", n_init)
    anneal = [number("each temperature in anneal", t, strict=True) for t in anneal]
    if anneal and "temperature" not in vars(model):
        raise ValueError(f"anneal needs a model with a temperature, and {model!r} has none")
    names = init.names if isinstance(init, Density) else None
    with own_the_cores(), Monitor(type(model).__name__, progress) as monitor:
        rows = prepare([model], data, weights=weights, labels=labels, dtype=dtype, names=names)
        job = Job(model, rows, settings, monitor, seed)
        if init is not None:
            result = job.from_start(_read_init(job, init), anneal)
        else:
            result = job.from_start(job.first_start(), anneal) if anneal else job.search(n_init)
    warn_about(result)
    return result


def prepare(
    models: Sequence[LatentVariableModel], data: Any, *, lenient: bool = False, **options: Any
) -> Dataset:
    """Read the data and check it against each model, but if `lenient` not whether it is enough."""
    for model in models:
        check_model_type(model)
    names = options.pop("names", None) or names_for(models, data)
    rows = read(data, names=names, **options)
    if names and len(names) == rows.n_columns:
        rows = dataclasses.replace(rows, names=names)  # Rows that were read already keep theirs.
    for model in models:
        model.validate(rows)
    for j in range(rows.n_columns if rows.missing else 0):
        if np.isnan(rows.x[:, j]).all():
            raise ValueError(f"{column_name(rows.names, j)} is NaN in every row; drop it")
    for model in models:
        _check_labels("labels", rows.labels, rows, model)
        if not lenient:
            model.validate_for_fit(rows)
    spread = rows.summary.spread
    if spread.min() < 1 / LARGEST_VALUE:
        name = column_name(rows.names, int(spread.argmin()))
        raise ValueError(f"{name} varies by too little to square ({spread.min():g}); rescale it")
    is_extreme = max(rows.largest, 1) / min(spread.min(), 1) > SAFE_IN_FLOAT32
    return dataclasses.replace(rows, dtype=wide()) if is_extreme else rows


def warn_about(result: Fit) -> None:
    """Warn, at the caller's caller, of a fit that is unfinished or degenerate."""
    if result.status == Status.MAX_ITER:
        message = f"{result.model!r} did not converge in {result.n_iter} iterations; raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if result.degenerate:
        message = (
            f"{result.model!r} found only a degenerate fit: {'; '.join(result.flaws)}. Try fewer "
            "components, a simpler covariance or a prior, and look for outliers"
        )
        warnings.warn(message, DegenerateFitWarning, stacklevel=3)


def _read_init(job: Job, init: Any) -> Start:
    model, data = job.model, job.data
    init = init.params if isinstance(init, Density) else init
    if isinstance(init, str):
        raise TypeError(
            f"init takes parameters, labels or centres; give the model seeding={init!r}"
        )
    if is_frame(init) and not is_series(init):
        init = to_matrix(init, data.names)[0]
    if _are_labels(init, model, data):
        labels = read_labels(init, data.n_given, "init", lowest=0)[data.row_numbers]
        _check_labels("init", labels, data, model)
        if (
            model.n_components
            and not (sizes := np.bincount(labels, minlength=model.n_components)).all()
        ):
            raise ValueError(f"init gives no row to component {sizes.argmin()}")
        start = model.start_from_labels(labels, data)
    else:
        start = model.start_from(init, data)
    return start if start.labels is not None else job.projected(start.params)


def _are_labels(init: Any, model: LatentVariableModel, data: Dataset) -> bool:
    if isinstance(init, dict | tuple) or np.ndim(init) != 1:
        return False
    is_integer = np.asarray(init).dtype.kind in "iub"
    if model.n_components is None:
        return is_integer and len(init) == data.n_given
    # Otherwise a 1-D array can only be the centres of one column, or the one centre.
    return len(init) != model.n_components * data.n_columns or (
        is_integer and len(init) == data.n_given
    )


def _check_labels(name: str, labels: Any, data: Dataset, model: LatentVariableModel) -> None:
    if labels is not None and model.n_components and labels.max() >= model.n_components:
        raise ValueError(
            f"{name} is {labels.max()} in row {data.row_numbers[labels.argmax()]}, but the "
            f"components are 0 to {model.n_components - 1}"
        )
