"""The data and the start that a user gives, checked against the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxem.core.convert import column_name, names_for, to_matrix
from jaxem.core.data import Dataset
from jaxem.core.frames import is_frame, is_series
from jaxem.core.model import LatentVariableModel, Start
from jaxem.core.outline import inspected, opened, outlined, remember_samples
from jaxem.core.precision import wide
from jaxem.core.reading import LARGEST_VALUE, read_labels
from jaxem.engine import hosts
from jaxem.engine.loop import check_model_type
from jaxem.fitting.density import SAFE_IN_FLOAT32, Density
from jaxem.fitting.job import Job

DEFAULT_MAX_ITER = 10_000


def prepare(
    models: Sequence[LatentVariableModel],
    data: Any,
    *,
    lenient: bool = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> Dataset:
    """Read the data and check it against each model, but if `lenient` not whether it is enough."""
    for model in models:
        check_model_type(model)
    if len({model.sequential for model in models}) > 1:
        raise ValueError("models of sequences and of independent rows need separate calls")
    needs_all = [model for model in models if model.starts_from_all_rows or model.holds_rows]
    if needs_all and hosts.spans_hosts(mesh):
        raise ValueError(f"{needs_all[0]!r} needs all the rows in one process; leave out mesh")
    with hosts.together(mesh):
        rows = data
        if not isinstance(data, Dataset):
            names = options.pop("names", None)
            rows = opened(
                models[0], data, lambda first: names or names_for(models, first), **options
            )
        rows = rows.loaded() if needs_all else rows
        remember_samples(rows)
        rows = inspected(rows, models)
        for model in models:
            check_labels("labels", rows.labels, rows, model)
    if hosts.spans_hosts(mesh):
        rows = hosts.pooled(rows)
    elif not needs_all and (mesh is not None or not isinstance(rows.x, np.ndarray)):
        rows = outlined(rows)
    if rows.missing and (is_empty := np.isnan(rows.typical.x).all(axis=0)).any():
        name = column_name(rows.names, int(is_empty.argmax()))
        raise ValueError(f"{name} is NaN in every row; drop it")
    for model in () if lenient else models:
        model.validate_for_fit(rows.stand_in)
    spread = rows.summary.spread
    if spread.min() < 1 / LARGEST_VALUE:
        name = column_name(rows.names, int(spread.argmin()))
        raise ValueError(f"{name} varies by too little to square ({spread.min():g}); rescale it")
    is_extreme = max(rows.largest, 1) / min(spread.min(), 1) > SAFE_IN_FLOAT32
    return dataclasses.replace(rows, dtype=wide()) if is_extreme else rows


def read_init(job: Job, init: Any) -> Start:
    """The start that a user's `init` stands for."""
    model, data, whole = job.model, job.data, job.learning
    init = init.params if isinstance(init, Density) else init
    if isinstance(init, str):
        raise TypeError(
            f"init takes parameters, labels or centres; give the model seeding={init!r}"
        )
    if is_frame(init) and not is_series(init):
        init = to_matrix(init, data.names)[0]
    if _are_labels(init, model, whole):
        with hosts.together(job.mesh):
            labels = read_labels(init, whole.n_given, "init", lowest=0)[whole.row_numbers]
            check_labels("init", labels, whole, model)
        labels = whole.outline.pick(labels) if whole.outline else labels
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
    """Refuse a label that is not one of the model's components."""
    if labels is not None and model.n_components and labels.max() >= model.n_components:
        raise ValueError(
            f"{name} is {labels.max()} in row {data.row_numbers[labels.argmax()]}, but the "
            f"components are 0 to {model.n_components - 1}"
        )
