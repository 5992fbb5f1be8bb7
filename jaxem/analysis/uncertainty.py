"""Standard errors of a fit's parameters."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxem.analysis.information import Information, information, restricted
from jaxem.analysis.resampling import refits, unit_counts
from jaxem.analysis.tangents import STILL, Tangents, reported_entries, tangents
from jaxem.core.arguments import one_of, whole_number
from jaxem.core.constraints import Constraint, positive_definite
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.core.outline import inspected, opened
from jaxem.engine.driver import Driver
from jaxem.engine.loop import make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.reduction import compiled
from jaxem.engine.space import inside
from jaxem.engine.threads import own_the_cores
from jaxem.fitting.result import Fit

METHODS = ("observed", "sandwich", "bootstrap")

_MOST_POLISHING = 2000
_LEAST_SHARE = 1e-6
"""A direction is unidentified if X holds less than this share of what X and Z would say of it."""

_SINGULAR = 1e-6
_MOST_NAMED = 12
_FEWEST_SEQUENCES = 10


class StandardErrorWarning(UserWarning):
    """Some standard errors are NaN, or some of a bootstrap's refits were left out."""


def standard_errors(
    fit: Fit,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    method: str = "observed",
    n_boot: int = 200,
    seed: Any = 0,
    progress: bool = True,
) -> Params:
    """The standard error of every parameter, as float64 arrays shaped like `fit.params`.

    A fixed parameter gets 0. One that is unidentified or on a boundary gets NaN, and a
    `StandardErrorWarning` names it; the others' errors then hold a boundary value where it is.

    Args:
        fit: What `fit` returned.
        data: The data that it was given.
        weights: Its weights, which are counts.
        labels: Its known components.
        lengths: Those of its sequences.
        method: "observed" inverts the observed information H, and trusts the model. "sandwich"
            is H⁻¹(Σ ssᵀ)H⁻¹ for the rows' scores s, and "bootstrap" refits to resampled rows;
            those two trust only that rows, or whole sequences, are independent.
        n_boot: The number of resamples.
        seed: The same seed gives the same resamples.
        progress: Whether work of more than two seconds shows a progress bar.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be what jaxem.fit returned, not {type(fit).__name__}")
    model, n_boot = fit.model, whole_number("n_boot", n_boot, 2)
    _check_method(model, one_of("method", method, METHODS))
    with own_the_cores(), Monitor("standard errors", progress) as monitor:
        driver, params = _optimum(fit, data, weights, labels, lengths, monitor)
        n_units = unit_counts(driver.data).sum()
        if model.sequential and method != "observed" and n_units < _FEWEST_SEQUENCES:
            raise ValueError(
                f"method={method!r} compares whole sequences and needs at least "
                f"{_FEWEST_SEQUENCES}, but the data has {n_units:g}; use method='observed'"
            )
        blank, notes = np.zeros(len(_flat(params))), []
        errors, reasons = (blank, {}) if model.hard else _analyse(driver, params, method)
        if method == "bootstrap":
            draws = np.array([_flat(draw) for draw in refits(driver, params, n_boot, seed)])
            errors = np.std(draws - draws[0], axis=0, ddof=1) if draws[1:].size else blank * np.nan
            if len(draws) < n_boot:
                notes.append(
                    f"{n_boot - len(draws)} of {n_boot} refits collapsed or did not converge, and "
                    "were left out"
                )
    for reason, mask in reasons.items():
        if mask.any():
            errors[mask] = np.nan
            notes.append(f"NaN for what is {reason}: {_names(_shaped(mask, params))}")
    if notes:
        warnings.warn(". ".join(notes), StandardErrorWarning, stacklevel=2)
    return _shaped(errors, params)


def _check_method(model: LatentVariableModel, method: str) -> None:
    if model.holds_rows:
        raise ValueError(
            f"the parameters of {model!r} are the rows themselves, so they have no standard "
            "errors; fit it to subsets of the rows to see how the fit varies"
        )
    if model.hard and method != "bootstrap":
        raise ValueError(
            f"{model!r} assigns each row outright, so it has no information matrix; use "
            "method='bootstrap'"
        )
    if model.scored_apart and method == "observed":
        raise ValueError(
            f"the objective of {model!r} is not a likelihood, so its curvature is no information; "
            "use method='sandwich' or 'bootstrap'"
        )


def _optimum(
    fit: Fit, data: Any, weights: Any, labels: Any, lengths: Any, monitor: Monitor
) -> tuple[Driver, Params]:
    """Check that this is the fit's data, and finish the climb in float64.

    The curvature is sensitive to the last digits of θ, and only they tell a boundary from a small
    value.
    """
    model, advice = fit.model, "pass the data, weights and labels that the fit was given"
    per_row = {"weights": weights, "labels": labels, "lengths": lengths}
    rows = opened(model, data, lambda first: fit.names, dtype=np.float64, **per_row).loaded()
    if rows.n_columns != fit.n_columns or not np.isclose(rows.total_weight, fit.n_observations):
        raise ValueError(
            f"the fit had {fit.n_observations:g} rows and {fit.n_columns} columns, but this data "
            f"has {rows.total_weight:g} and {rows.n_columns}; {advice}"
        )
    rows = inspected(rows, [model])
    start = Start(jax.tree.map(lambda a: np.asarray(a, np.float64), fit.params))
    driver = Driver(model, rows, start, monitor, rows)
    settings = make_settings(model, None if model.hard else 1e-18, _MOST_POLISHING, "auto")
    path = driver.advance(driver.begin(start, settings), settings)
    first = path.history[0] if path.history else np.nan
    slack = 1e-4 if fit.dtype == np.float32 else 1e-7
    if not abs(first - fit.objective) <= slack * (abs(fit.objective) + rows.total_weight):
        raise ValueError(
            f"the fit's objective is {fit.objective:.8g}, but {first:.8g} on this data; {advice}"
        )
    if not model.hard and path.objective - first > 0.5 + 1e-6 * rows.total_weight:
        raise ValueError(
            f"the fit is {path.objective - first:.3g} short of its optimum; refit with a smaller "
            "tol or a larger max_iter"
        )
    return driver, path.params


def _analyse(
    driver: Driver, params: Params, method: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each entry's standard error, and the entries that have none, by reason."""
    theta = np.asarray(compiled(inside, brief=True)(_flat(params)))
    params = _shaped(theta, params)
    info = information(driver, params)
    space = tangents(driver, params, info)
    errors, is_unknown = _from_curvature(driver, params, info, space, method == "sandwich")
    # An entry that cannot move is at a boundary if the objective cares about it at all.
    grip = np.maximum(info.pull / STILL, np.sqrt(np.abs(np.diag(info.complete))))
    at_edge = space.is_still & (grip * np.maximum(np.abs(theta), 1) > 1)
    at_edge = (at_edge | _is_singular(driver.model, params)) & ~space.is_fixed
    is_unknown = (is_unknown | space.is_still) & ~at_edge & ~space.is_fixed
    reasons = {"on a boundary": at_edge, "not identified": is_unknown}
    if method != "bootstrap":
        is_reported = reported_entries(driver, params) & space.is_fixed
        reasons["only a summary of the rows, which method='bootstrap' covers"] = is_reported
    return np.where(space.is_fixed, 0, errors), reasons


def _from_curvature(
    driver: Driver, params: Params, info: Information, space: Tangents, sandwich: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's standard error, and whether a direction of no information moves it."""
    rounding = 1e-13 * np.sqrt(info.along(space.basis)[1].max(initial=1))
    info = restricted(driver, params, info, space.basis)
    # Measure each direction against the complete-data information, which removes all units.
    values, vectors = np.linalg.eigh(info.complete)
    is_flat = np.abs(values) < rounding
    flat, rest = vectors[:, is_flat], vectors[:, ~is_flat] / np.sqrt(np.abs(values[~is_flat]))

    shares, vectors = np.linalg.eigh(rest.T @ (info.observed - space.bend) @ rest)
    is_known, moves = shares > _LEAST_SHARE, space.basis @ rest @ vectors
    is_unknown = _leans(moves[:, ~is_known], moves) | _leans(space.basis @ flat, space.basis)

    root = rest @ vectors[:, is_known] / np.sqrt(shares[is_known])  # H⁻¹ = root·rootᵀ
    middle = root.T @ info.scatter @ root if sandwich else np.eye(root.shape[1])
    root = space.basis @ root
    return np.sqrt(np.maximum(((root @ middle) * root).sum(axis=1), 0)), is_unknown


def _leans(some: np.ndarray, every: np.ndarray) -> np.ndarray:
    """For each entry, whether `some` directions hold more of its movement than rounding would."""
    return np.linalg.norm(some, axis=1) > 1e-3 * np.linalg.norm(every, axis=1)


def _is_singular(model: LatentVariableModel, params: Params) -> np.ndarray:
    """The entries of each matrix that is at the edge of the positive definite ones."""

    def one(constraint: Constraint, value: np.ndarray) -> np.ndarray:
        if not isinstance(getattr(constraint, "each", constraint), positive_definite):
            return np.zeros(value.shape, bool)
        sd = np.sqrt(np.diagonal(value, axis1=-2, axis2=-1))
        least = np.linalg.eigvalsh(value / sd[..., None] / sd[..., None, :])[..., :1, None]
        return np.broadcast_to(least < _SINGULAR, value.shape)

    if (constraints := model.constraints_of(params)) is None:
        return np.zeros(len(_flat(params)), bool)
    is_leaf = lambda node: isinstance(node, Constraint)  # noqa: E731
    return _flat(jax.tree.map(one, constraints, params, is_leaf=is_leaf))


def _names(masks: Params) -> str:
    """The marked entries, such as "weights[2], mean[2]", with whole blocks named at once."""

    def blocks(name: str, mask: np.ndarray, index: tuple[int, ...]) -> list[str]:
        if mask.all() or not mask.any():
            return [f"{name}{list(index) or ''}"] * bool(mask.any())
        return [found for i, part in enumerate(mask) for found in blocks(name, part, (*index, i))]

    names = [
        found
        for path, mask in jax.tree_util.tree_leaves_with_path(masks)
        for found in blocks(jax.tree_util.keystr(path, simple=True, separator=".") or "θ", mask, ())
    ]
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def _flat(tree: Params) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _shaped(values: np.ndarray, like: Params) -> Params:
    leaves, layout = jax.tree.flatten(like)
    parts = np.split(values, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    return jax.tree.unflatten(layout, map(np.reshape, parts, map(np.shape, leaves)))
