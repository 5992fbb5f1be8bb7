"""How EM climbs: the objective, the staircase of half-steps, and the bound under the likelihood."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from jaxem.analysis.stepping import Step
from jaxem.core import constraints
from jaxem.core.arguments import whole_number
from jaxem.core.model import Params
from jaxem.fitting.result import Fit
from jaxem.plot import style

_DASHES = ("-", "--", "-.", ":")
_MOST_MARKED, _GRID, _MOST_DOUBLINGS = 40, 121, 40
_LEAST_DEPTH = 5.0


def objective(
    fits: Fit | Mapping[str, Fit] | Sequence[Fit],
    *,
    remaining: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the objective by iteration.

    Args:
        fits: One fit, a list of them, or a dictionary from a name for the legend to each.
        remaining: Whether to draw what is left to the best objective, on a logarithmic scale, where
            plain EM's geometric convergence is a straight line.
        ax: Where to draw; by default, in a new figure.
    """
    if isinstance(fits, Mapping):
        named = [(str(name), fit) for name, fit in fits.items()]
    else:
        named = [
            (f"fit {i}", f) for i, f in enumerate(fits if isinstance(fits, Sequence) else [fits])
        ]
    if not named:
        raise ValueError("there is no fit to draw")
    for _, fit in named:
        style.expect("each fit", fit, Fit, "the result of jaxem.fit")
    ax, best, entries = style.axes(ax), max(fit.history.max() for _, fit in named), []
    for i, ((name, fit), colour) in enumerate(zip(named, style.colours(len(named)), strict=True)):
        height = fit.history
        if remaining:
            height = np.where(height < best, best - height, np.nan)
        marker = "o" if len(height) <= _MOST_MARKED else ""
        line = ax.plot(height, color=colour, linestyle=_DASHES[i % 4], marker=marker, markersize=4)
        entries.append((line[0], name))
    what = _name_of_objective(*(fit for _, fit in named))
    if remaining and any(fit.history.min() < best for _, fit in named):
        ax.set_yscale("log")
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    if len(named) > 1 or isinstance(fits, Mapping):
        style.legend(ax, entries)
    style.whole_ticks(ax.xaxis)
    return style.label(ax, "iteration", f"{what} still to gain" if remaining else what)


def staircase(steps: Iterable[Step], *, n_iter: int = 8, ax: Axes | None = None) -> Axes:
    """Draw the bound as each M-step lifts it and each E-step closes its gap to the objective.

    Args:
        steps: What `jaxem.steps` yields, or a list of them.
        n_iter: The most iterations to draw.
        ax: Where to draw; by default, in a new figure.
    """
    halves = first_steps(steps, n_iter)
    ax, what = style.axes(ax), _name_of_objective(halves[0].fit)
    # θ moves across during an M-step. An E-step leaves it where it is, and so is vertical.
    corners = np.array([(half.iteration, half.bound) for half in halves])
    moves, kinds = np.stack([corners[:-1], corners[1:]], axis=1), [h.kind for h in halves[1:]]
    tops = [(half.iteration, half.objective) for half in halves]
    marks: dict[str, Any] = {"marker": "o", "markersize": 5, "linewidth": 1, "zorder": 3}
    entries: list[Any] = [(ax.plot(*np.transpose(tops), ":", color=style.DARK, **marks)[0], what)]
    for kind, colour, width, name in (
        ("M", style.BLUE, 2, "M-step lifts the bound"),
        ("E", style.ORANGE, 4, "E-step closes the gap"),
    ):
        chosen = [move for move, its in zip(moves, kinds, strict=True) if its == kind]
        lines = LineCollection(chosen, colors=colour, linewidths=width)
        entries.append((ax.add_collection(lines), name))
    ax.autoscale_view()
    if len(halves) > 6:  # The leap from a poor start would flatten the later steps.
        first, rest = halves[1].bound, halves[-1].objective - halves[1].bound
        if first - halves[0].bound > 2 * rest > 1e-9 * abs(first):
            ax.set_ylim(first - 0.3 * rest, first + 1.06 * rest)
    ax.ticklabel_format(axis="y", useOffset=False)
    style.whole_ticks(ax.xaxis)
    style.legend(ax, entries)
    return style.label(ax, "iteration", f"{what} and its bound")


def bound(
    steps: Iterable[Step],
    parameter: str,
    index: int | tuple[int, ...] = (),
    *,
    values: Any = None,
    n_iter: int = 3,
    ax: Axes | None = None,
) -> Axes:
    """Draw each iteration's bound along one parameter, touching the objective at that θ.

    The other parameters stay at that iteration's values. If the model fixes them, all the bounds
    lie under one curve; if they move too, each has its own.

    Args:
        steps: What `jaxem.steps` yields, or a list of them.
        parameter: A name in `params`, with dots between the levels of a nested one.
        index: Which entry of it. Axes that are left out take 0, so 1 is component 1's first.
        values: The values to try; by default, a range around those that EM visits.
        n_iter: The most bounds to draw.
        ax: Where to draw; by default, in a new figure.
    """
    halves = [half for half in first_steps(steps, n_iter) if half.kind == "E"]
    if not halves:
        raise ValueError("a bound needs an E-step, and these steps have none")
    entry = _Entry(halves[0], parameter, index)
    visited = np.array([entry.of(half.params) for half in halves])
    if values is None:
        margin = 0.6 * np.ptp(visited) or 1e-6 * abs(visited[0]) or 1.0
        # From a good start EM hardly moves, so widen the range until the bound is seen to bend.
        for _ in range(_MOST_DOUBLINGS):
            ends = [entry.heights(halves[-1], visited[-1] + side * margin)[0] for side in (-1, 1)]
            if not halves[-1].objective - np.min(ends) < _LEAST_DEPTH:
                break
            margin *= 2
        values = np.linspace(visited.min() - margin, visited.max() + margin, _GRID)
    grid = np.union1d(np.asarray(values, float), visited)
    ax, what, drawn = style.axes(ax), _name_of_objective(halves[0].fit), halves[:n_iter]
    entries: list[Any] = [(Line2D([], [], color=style.DARK, linewidth=2), what)]
    shades = colormaps["viridis"](np.linspace(0.15, 0.8, len(drawn)))
    for t, (half, shade) in enumerate(zip(drawn, shades, strict=True)):
        below, above = np.transpose([entry.heights(half, value) for value in grid])
        ax.plot(grid, above, color=style.DARK, linewidth=2, alpha=(t + 2) / (len(drawn) + 1))
        line = ax.plot(grid, below, "--", color=shade, linewidth=1.6)[0]
        entries.append((line, f"bound at iteration {half.iteration}"))
        ax.plot(visited[t], half.objective, "o", color=shade, markeredgecolor=style.DARK, zorder=4)
        if t + 1 < len(halves):
            lifted, reached = entry.heights(half, visited[t + 1])
            ax.plot([visited[t + 1]] * 2, [lifted, reached], color=style.GREY, linewidth=1)
            ax.plot(visited[t + 1], lifted, "^", color=shade, markeredgecolor=style.DARK, zorder=4)
    for marker, name in (("o", "E-step: bound touches"), ("^", "M-step: next value")):
        entries.append((Line2D([], [], color="white", marker=marker, mec=style.DARK), name))
    # Far from its θ a bound plunges, and would flatten the part that matters.
    top = ax.dataLim.y1
    depth = min(max(1.5 * (top - halves[0].objective), 2 * _LEAST_DEPTH), ax.dataLim.height) or 1
    ax.set_ylim(top - 1.03 * depth, top + 0.03 * depth)
    ax.ticklabel_format(axis="y", useOffset=False)
    style.legend_on_top(ax, entries, n_columns=2)
    return style.label(ax, entry.name, f"{what} and its bounds")


def first_steps(steps: Iterable[Step], n_iter: int) -> list[Step]:
    """The half-steps of the first `n_iter` iterations. No later one is computed."""
    style.expect("steps", steps, Iterable, "what jaxem.steps yields")
    halves = list(itertools.islice(steps, 2 * whole_number("n_iter", n_iter) + 1))
    if not halves:
        raise ValueError("there are no steps; to use them twice, keep list(jaxem.steps(...))")
    for half in halves:
        style.expect("each step", half, Step, "what jaxem.steps yields")
    return halves


def _name_of_objective(*fits: Fit) -> str:
    is_plain = all(fit.objective == fit.log_likelihood and not fit.model.holds_rows for fit in fits)
    return "log-likelihood" if is_plain else "objective"


class _Entry:
    """One number in θ, to be moved without breaking the constraint on its parameter."""

    def __init__(self, step: Step, parameter: str, index: int | tuple[int, ...]) -> None:
        self.layout: Any
        leaves, self.layout = jax.tree_util.tree_flatten_with_path(step.params)
        names = [jax.tree_util.keystr(p, simple=True, separator=".") or "θ" for p, _ in leaves]
        if parameter not in names:
            raise ValueError(f"there is no parameter {parameter!r}; the parameters are {names}")
        self.leaf = names.index(parameter)
        shape, given = np.shape(leaves[self.leaf][1]), np.atleast_1d(index).tolist()
        self.index = (*given, *[0] * (len(shape) - len(given)))
        if len(given) > len(shape) or not all(
            isinstance(i, int) and -n <= i < n for i, n in zip(self.index, shape, strict=False)
        ):
            raise ValueError(f"{parameter} has shape {shape}, so no entry {index!r}")
        self.name = parameter + (str(list(self.index)) if shape else "")
        rules = step.fit.model.constraints_of(step.params)
        self.rule = None if rules is None else self.layout.flatten_up_to(rules)[self.leaf]

    def of(self, params: Params) -> float:
        """The entry's value."""
        return float(np.asarray(jax.tree.leaves(params)[self.leaf])[self.index])

    def heights(self, step: Step, value: float) -> tuple[float, float]:
        """The step's bound and the objective at this value, or NaN if it is out of range."""
        leaves, rule = jax.tree.leaves(step.params), self.rule
        array, index = np.array(leaves[self.leaf]), self.index
        if isinstance(rule, constraints.shared):
            rule, index = rule.each, (slice(None), *index[1:])
        if isinstance(rule, constraints.simplex):
            array[index[:-1]] *= (1 - value) / (1 - array[self.index] or 1)
        if isinstance(rule, constraints.positive_definite):
            array.swapaxes(-1, -2)[index] = value
        array[index] = value
        if rule is not None and not rule.holds(array):
            return np.nan, np.nan
        leaves[self.leaf] = array
        terms = step.bound_at(self.layout.unflatten(leaves))
        return terms.value, terms.objective
