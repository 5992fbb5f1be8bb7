"""What all pictures share: axes, colours, and labels that stay text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#555555")
"""Okabe and Ito's palette, which every common form of colour blindness tells apart."""

BLUE, ORANGE = COLOURS[:2]
DARK, GREY, PALE = "0.1", "0.5", "0.85"

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text options under which a user's "$" is a dollar sign."""


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """`ax`, or the axes of a new pyplot figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def colours(n: int) -> Float[np.ndarray, "component 3"]:
    """Red, green and blue for each of `n` components. Beyond eight they repeat."""
    return to_rgba_array(COLOURS)[np.arange(n) % len(COLOURS), :3]


def blend(probs: Float[np.ndarray, "row component"]) -> Float[np.ndarray, "row 3"]:
    """The components' colours, mixed in each row's proportions."""
    return np.clip(probs @ colours(probs.shape[1]), 0, 1)


def label(ax: Axes, x: str, y: str) -> Axes:
    """Name both axes."""
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    return ax


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """A legend of artists and their names, none of which is dropped for beginning with "_"."""
    artists = [artist for artist, _ in entries]
    options = {"frameon": False, "fontsize": "small", "loc": "best", **options}
    box = ax.legend(artists, ["?"] * len(entries), **options)
    for text, (_, name) in zip(box.get_texts(), entries, strict=True):
        text.set(text=name, **PLAIN)


def legend_on_top(ax: Axes, entries: Sequence[tuple[Any, str]], n_columns: int = 3) -> None:
    """A legend in a strip of its own, above everything that is drawn."""
    height = ax.get_position().height * ax.figure.bbox.height / ax.figure.dpi
    strip = min((0.1 + 0.19 * -(-len(entries) // n_columns)) / height, 0.5)
    low, high = ax.get_ylim()
    ax.set_ylim(low, low + (high - low) / (1 - strip))
    tight = {"columnspacing": 1.2, "handlelength": 1.5, "handletextpad": 0.5, "borderaxespad": 0.1}
    legend(ax, entries, loc="upper center", ncols=n_columns, **tight)


def whole_ticks(axis: Axis) -> None:
    """Tick an axis that counts things at whole numbers only."""
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def expect(name: str, value: Any, kind: Any, source: str) -> None:
    """Raise a TypeError unless `value` is of this kind."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {source}, not {type(value).__name__}")
