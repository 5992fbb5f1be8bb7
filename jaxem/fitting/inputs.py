"""The data and the start that a user gives, checked against the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxem.core.convert import column_name, names_for, to_matrix
from jaxem.core.data import LARGEST_VALUE, Dataset, read, read_labels
from jaxem.core.frames import is_frame, is_series
from jaxem.core.model import LatentVariableModel, Start
from jaxem.core.precision import wide
from jaxem.core.sequences import join
from jaxem.engine.loop import check_model_type
from jaxem.fitting.density import SAFE_IN_FLOAT32, Density
from jaxem.fitting.job import Job

DEFAULT_MAX_ITER = 10_000


def prepare(
    models: Sequence[LatentVariableModel], data: Any, *, lenient: bool = False, **options: Any
) -> Dataset:
    """Read the data and check it against each model, but if `lenient` not whether it is enough."""
    for model in models:
        check_model_type(model)
    if len({model.sequential for model in models}) > 1:
        raise ValueError("models of sequences and of independent rows need separate calls")
    data, options["lengths"] = join(models[0], data, options.get("lengths"))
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
        check_labels("labels", rows.labels, rows, model)
        if not lenient:
            model.validate_for_fit(rows)
    spread = rows.summary.spread
    if spread.min() < 1 / LARGEST_VALUE:
        name = column_name(rows.names, int(spread.argmin()))
        raise ValueError(f"{name} varies by too little to square ({spread.min():g}); rescale it")
    is_extreme = max(rows.largest, 1) / min(spread.min(), 1) > SAFE_IN_FLOAT32
    return dataclasses.replace(rows, dtype=wide()) if is_extreme else rows


def read_init(job: Job, init: Any) -> Start:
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
        check_labels("init", labels, data, model)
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


def check_labels(name: str, labels: Any, data: Dataset, model: LatentVariableModel) -> None:
    if labels is not None and model.n_components and labels.max() >= model.n_components:
        raise ValueError(
            f"{name} is {labels.max()} in row {data.row_numbers[labels.argmax()]}, but the "
            f"components are 0 to {model.n_components - 1}"
        )
