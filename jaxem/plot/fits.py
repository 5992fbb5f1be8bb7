"""A fit over its data."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from jaxem.analysis.stepping import Step
from jaxem.fitting.density import Density
from jaxem.plot import style
from jaxem.plot.line import draw_column
from jaxem.plot.plane import draw_columns, draw_projection
from jaxem.plot.scene import Column, make_scene, positions

_MOST_PAIRED = 16


def fit(
    fit: Density | Step,
    data: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
    columns: Sequence[Column] | Column | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a fit over its data.

    One column is a histogram under the density and its components. Two are points coloured by
    their responsibilities, with ellipses at one and two standard deviations, k-means' regions,
    regression lines or contours. More are projected on their first two principal components.

    Args:
        fit: A fit, or one of `jaxem.steps`, which brings its own data and q.
        data: The rows. Of more than 5,000, a sample is drawn as points.
        weights: How many times each row counts.
        lengths: For a model of sequences, the length of each.
        columns: One or two columns to show, by name or position.
        names: What to call the columns; by default, a data frame's names.
        ax: Where to draw; by default, in a new figure.
    """
    scene = make_scene(fit, data, weights, lengths, names)
    chosen = positions(columns, scene.names)
    if columns is not None and len(chosen) > 2:
        raise ValueError(f"fit shows one or two columns, not {len(chosen)}; use plot.pairs")
    ax = style.axes(ax)
    if len(chosen) == 1:
        draw_column(ax, scene, chosen[0])
    elif len(chosen) == 2:
        draw_columns(ax, scene, chosen)
    else:
        draw_projection(ax, scene)
    return ax


def pairs(
    fit: Density | Step,
    data: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
    columns: Sequence[Column] | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each pair of up to 16 columns in a lower triangle, with each alone on the diagonal.

    The arguments are those of `fit`. The panels are the `child_axes` of the axes returned.
    """
    scene = make_scene(fit, data, weights, lengths, names)
    chosen = positions(columns, scene.names)
    if (n := len(chosen)) > _MOST_PAIRED:
        raise ValueError(
            f"{n} columns are too many to pair; choose up to {_MOST_PAIRED} by columns="
        )
    ax = style.axes(ax, size=(1 + 1.6 * n, 1 + 1.5 * n))
    ax.set_axis_off()
    titles = [textwrap.fill(scene.names[j], 18) for j in chosen]
    diagonal: list[Axes] = []
    for i in range(n):
        for j in range(i + 1):
            box = (j / n, (n - 1 - i) / n, 0.92 / n, 0.92 / n)
            panel = style.axes(ax.inset_axes(box, sharex=diagonal[j] if j < i else None))
            if j < i:
                draw_columns(panel, scene, [chosen[j], chosen[i]], small=True)
            else:
                draw_column(panel, scene, chosen[i], with_legend=False)
                panel.set_yticks([])
                diagonal.append(panel)
            up = titles[i] if j < i else panel.get_ylabel()
            style.label(panel, titles[j] if i == n - 1 else "", up if j == 0 else "")
            panel.tick_params(labelsize="small", labelbottom=i == n - 1, labelleft=j == 0)
    return ax
