"""Tell when a component with a scale of its own owes its likelihood to a collapse."""

from typing import Any

import numpy as np

from jaxem.core.convert import column_name
from jaxem.core.data import Dataset


def collapses(width: np.ndarray, rows: np.ndarray, fewest: int) -> dict[int, str]:
    """Components with too few rows, or with few rows and far thinner than the others.

    Args:
        width: A standard deviation or its like, as components by columns.
        rows: The number of rows in each component.
        fewest: The fewest rows that a component cannot fit exactly.
    """
    if len(width) == 1:
        return {}
    typical = rows @ width / rows.sum()
    found = {}
    for k, n in enumerate(rows):
        ratio = (width[k] / typical).min()
        if n < fewest - 0.01 or (n < 2 * fewest and ratio < 0.5):
            found[k] = f"has collapsed onto {n:.3g} row{'' if round(n, 2) == 1 else 's'}"
        elif n < 10 * fewest and ratio < (0.1 if n < 5 * fewest else 0.01):
            found[k] = f"has collapsed onto {n:.3g} rows that happen to lie close together"
    return found


def ties(on_floor: Any, deviation: np.ndarray, data: Dataset) -> dict[int, str]:
    """Components at the floor, or well inside the rounding step, in a column that varies.

    Both arrays hold components by columns, and `deviation` is in the data's units.
    """
    summary = data.summary
    is_tied = (on_floor | (deviation < summary.step / 5)) & (summary.variance > 0)
    is_tied &= on_floor | (summary.variance > (summary.step / 5) ** 2)
    return {
        int(k): f"has collapsed onto tied values of {column_name(data.names, int(j))}"
        for k, j in np.argwhere(is_tied)[::-1]
    }
