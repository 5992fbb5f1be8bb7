"""The correlations between columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxem.core.data import Dataset
from jaxem.core.reading import read
from jaxem.plot import style
from jaxem.plot.scene import Column, column_names, positions

_MOST_PRINTED, _MOST_NAMED, _MOST_COLUMNS = 16, 60, 3000


def correlations(
    data: Any,
    *,
    weights: Any = None,
    columns: Sequence[Column] | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw Pearson's correlation of each pair of columns, as a lower triangle.

    A pair uses the rows that have both. A constant column has no correlation, and stays blank.

    Args:
        data: Rows by columns.
        weights: How many times each row counts.
        columns: The columns to show, by name or position; by default, all.
        names: What to call the columns; by default, a data frame's names.
        ax: Where to draw; by default, in a new figure.
    """
    wanted = () if columns is None or isinstance(columns, str | int) else tuple(columns)
    is_by_name = names is None and wanted and all(isinstance(column, str) for column in wanted)
    # A frame's other columns may hold text, so they are not read.
    rows = read(data, weights=weights, names=tuple(map(str, wanted)) if is_by_name else None)
    names = column_names(rows, names)
    chosen = positions(columns, names)
    if (n := len(chosen) - 1) < 1:
        raise ValueError("a correlation needs two columns, but there is only one")
    if n >= _MOST_COLUMNS:
        raise ValueError(
            f"{n + 1:,} columns are too many; choose up to {_MOST_COLUMNS:,} by columns="
        )
    triangle = np.where(np.tri(n, dtype=bool), _pearson(rows, chosen)[1:, :-1], np.nan)
    side = float(np.clip(2.6 + 0.42 * n, 4.5, 11))
    ax = style.axes(ax, size=(side + 0.3, side))
    image = ax.imshow(triangle, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    ax.figure.colorbar(image, ax.inset_axes((1.02, 0.4, 0.035, 0.6)), label="correlation")
    named = range(0, n, -(-n // _MOST_NAMED))
    text = {"size": "small" if n > _MOST_PRINTED else "medium", **style.PLAIN}
    slant = {"rotation": 90} if n > _MOST_PRINTED else {"rotation": 45, "ha": "right"}
    across, down = ([names[chosen[j + first]] for j in named] for first in (0, 1))
    ax.set_xticks(named, across, rotation_mode="anchor" if "ha" in slant else None, **slant, **text)
    ax.set_yticks(named, down, **text)
    ax.spines[:].set_visible(False)
    for i, j in np.argwhere(~np.isnan(triangle)) if n <= _MOST_PRINTED else ():
        colour = "white" if abs(triangle[i, j]) > 0.6 else style.DARK
        ax.text(j, i, f"{triangle[i, j]:z.2f}", ha="center", va="center", size="small", c=colour)
    return ax


def _pearson(data: Dataset, columns: list[int]) -> Float[np.ndarray, "column column"]:
    """Entry i, j of each sum is over the rows that have both columns."""
    sums = np.zeros((4, len(columns), len(columns)))
    for piece in data.pieces():
        z = (piece.x[:, columns] - data.summary.centre[columns]) / data.summary.spread[columns]
        seen, z = 1.0 - np.isnan(z), np.nan_to_num(z)
        for total, (a, b) in zip(
            sums, ((seen, seen), (z, seen), (z * z, seen), (z, z)), strict=True
        ):
            total += (a.T * piece.counts) @ b
    with np.errstate(invalid="ignore", divide="ignore"):
        mean, square, product = sums[1:] / sums[0]
        variance = np.where(square - mean**2 > 1e-13 * square, square - mean**2, np.nan)
        return np.clip((product - mean * mean.T) / np.sqrt(variance * variance.T), -1, 1)
