"""A hidden Markov model's states along its series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from jaxem.fitting.density import Density
from jaxem.plot import style
from jaxem.plot.scene import Column, make_scene, positions

_MOST_MARKED, _MOST_NAMED = 1000, 8


def states(
    fit: Density,
    data: Any,
    *,
    lengths: Any = None,
    column: Column = 0,
    times: Any = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column along the series, shaded by the most probable path of states.

    In a series of up to 1,000 steps, each point is coloured by its states' probabilities.

    Args:
        fit: A fit of an `HMM`, or of a mixture, which labels each step on its own.
        data: The series. Several, as a list or with `lengths`, are drawn end to end.
        lengths: The length of each series.
        column: The column to show, by name or position.
        times: Each step's time, as rising numbers or dates; by default, its position.
        names: What to call the columns; by default, a data frame's names.
        ax: Where to draw; by default, in a new figure.
    """
    style.expect("fit", fit, Density, "the result of jaxem.fit")
    if not (n_states := fit.model.n_components):
        raise TypeError(f"{fit.model!r} has no states; fit an HMM or a mixture")
    scene = make_scene(fit, data, None, lengths, names)
    (j,), n = positions([column], scene.names), len(scene.data)
    across = "step" if times is None else str(getattr(times, "name", None) or "time")
    times = np.arange(n) if times is None else np.asarray(times)
    if times.shape != (n,) or not (times[1:] > times[:-1]).all():
        raise ValueError(f"times must rise, with one for each of the {n} steps")
    x = scene.data.loaded().x
    path, values = scene.fit.predict(x, lengths=scene.data.lengths), np.asarray(x[:, j], float)

    ax = style.axes(ax, size=(9, 3.6))
    places = np.asarray(ax.plot(times, values, c="0.35", lw=0.7)[0].get_xydata())[:, 0]
    if n <= _MOST_MARKED and scene.probs is not None:
        ax.scatter(
            places,
            values,
            s=14,
            c=style.blend(scene.probs),
            linewidths=0,
            zorder=3,
        )
    half = np.diff(places) / 2 if n > 1 else np.array([0.5])
    edges = np.r_[places[0] - half[0], places[:-1] + half[: n - 1], places[-1] + half[-1]]
    starts = np.flatnonzero(np.r_[True, path[1:] != path[:-1]])
    spans, entries = np.column_stack([edges[starts], np.diff(edges[[*starts, n]])]), []
    low, high = ax.get_ylim()
    for k, colour in enumerate(style.colours(n_states)):
        look: dict[str, Any] = {"facecolor": colour, "alpha": 0.25, "linewidth": 0}
        ax.broken_barh(spans[path[starts] == k], (low, high - low), **look)
        entries.append((Patch(**look), f"state {k}"))
    ax.vlines(edges[scene.data.ends[:-1]], low, high, color=style.DARK, linestyle="--")
    ax.set(xlim=edges[[0, -1]], ylim=(low, high))
    scene.mark_categories(ax.yaxis, j)
    if n_states <= _MOST_NAMED:
        style.legend_on_top(ax, entries, n_columns=4)
    return style.label(ax, across, scene.names[j])
