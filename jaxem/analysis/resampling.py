"""Refits to resampled rows, with their components put in the order of the first fit."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.engine.driver import Driver
from jaxem.engine.loop import make_settings
from jaxem.engine.reduction import compiled
from jaxem.engine.threads import parallel_map
from jaxem.engine.verdict import Status
from jaxem.fitting.inputs import DEFAULT_MAX_ITER


def unit_counts(data: Dataset) -> np.ndarray:
    """The weight of each independent unit: a row, or a whole sequence."""
    return data.counts if data.lengths is None else data.counts[data.ends - 1]


def resample(data: Dataset, rng: np.random.Generator) -> Dataset:
    """A new count for each unit. Every resample thus has one shape, and one program."""
    own = unit_counts(data)
    counts = rng.multinomial(int(own.sum()), own / own.sum()).astype(float)
    if data.lengths is not None:
        return dataclasses.replace(data, weights=counts.repeat(data.lengths))
    # An undrawn row may become impossible, and 0 × -∞ is NaN, so a drawn one stands in for it.
    rows = np.where(counts > 0, np.arange(len(data)), counts.argmax())
    return dataclasses.replace(data.take(rows, counts), index=data.index)


def refits(driver: Driver, params: Params, n_boot: int, seed: object) -> list[Params]:
    """θ for each of `n_boot` resamples, less those whose fit failed or collapsed."""
    model, data = driver.model, driver.data
    if (is_fraction := data.counts % 1 != 0).any():
        row = int(is_fraction.argmax())
        raise ValueError(
            f"the weight of row {data.row_numbers[row]} is {data.counts[row]:g}, but a bootstrap "
            "draws whole rows; use whole weights or method='sandwich'"
        )
    settings = make_settings(model, None, DEFAULT_MAX_ITER, "auto")
    was_sound = not model.flaws(params, data)

    def refit(rng: np.random.Generator) -> Params | None:
        own = Driver(model, resample(data, rng), Start(params), driver.monitor, data)
        path = own.advance(own.begin(Start(params), settings), settings)
        if path.status != Status.CONVERGED or (was_sound and model.flaws(path.params, data)):
            return None
        level = path.scalars.level
        return model.conclude(aligned(own, path.params, params), level.log_evidence / level.weight)

    first, *others = np.random.default_rng(seed).spawn(n_boot)  # type: ignore[arg-type]
    return [found for found in (refit(first), *parallel_map(refit, others)) if found is not None]


def aligned(driver: Driver, params: Params, reference: Params) -> Params:
    """`params` with its components reordered to claim the rows that those of `reference` claim."""
    from scipy.optimize import linear_sum_assignment

    model, k = driver.model, driver.model.n_components
    if not k or k == 1:
        return params
    order = linear_sum_assignment(driver.total(_overlap, reference, params), maximize=True)[1]
    if (order == np.arange(k)).all():
        return params
    reordered = jax.tree.map(lambda a: a[order] if a.shape[:1] == (k,) else a, params)
    if model.sequential and "transitions" in params:  # Both of its axes are states.
        reordered["transitions"] = reordered["transitions"][:, order]
    # Known labels or fixed values tell components apart, and then a new order is another fit.
    settings = make_settings(model, None, 0, "em")
    projected = jax.device_get(compiled(type(model).project, brief=True)(model, reordered))
    before, after = (driver.level(theta, settings) for theta in (params, projected))
    is_same = abs(after.objective - before.objective) <= 1e-7 * before.weight + before.allowance
    return projected if is_same else params


def _overlap(model: LatentVariableModel, first: Params, second: Params, batch: Batch) -> Array:
    """Σ w·q₁(z = j)·q₂(z = k)."""

    def probs(params: Params) -> Array:
        q = model.infer(params, batch)
        if hasattr(q, "probs"):
            return q.probs
        return jax.nn.one_hot(q.mode(), model.n_components, dtype=batch.dtype)

    return (probs(first) * batch.weights[:, None]).T @ probs(second)
