"""Tell when a component with one scale per column owes its likelihood to a collapse."""

from typing import Any

import numpy as np

_THIN = 1e-2


def collapses(
    width: np.ndarray, floor: Any, on_ties: Any, rows: np.ndarray, fewest: int, names: list[str]
) -> dict[int, str]:
    """How each degenerate component has collapsed.

    Args:
        width: A standard deviation or its like, as components by columns.
        floor: The least width that the M-step allows.
        on_ties: Where a width is well inside the step to which the data was rounded.
        rows: The number of rows in each component.
        fewest: The number of rows that determine a component exactly, plus 1.
        names: What to call each column.
    """
    if len(width) == 1:
        return {}
    is_tied = (width < 1.5 * floor) | on_ties
    # A column in which every component is at the floor is constant, which no restart can mend.
    is_tied &= ~((width < 1.5 * floor).all(axis=0) & (width.shape[1] > 1) & ~is_tied.all())
    typical = rows @ width / rows.sum()
    found = {}
    for k, n in enumerate(rows):
        ratio = (width[k] / typical).min()
        if n < fewest - 0.01 or (n < 2 * fewest and ratio < 0.5):
            found[k] = f"has collapsed onto {n:.3g} row{'' if round(n, 2) == 1 else 's'}"
        elif is_tied[k].any():
            found[k] = f"has collapsed onto {names[int(is_tied[k].argmax())]}"
        elif n < 5 * fewest and ratio < 10 * _THIN or n < 10 * fewest and ratio < _THIN:
            found[k] = f"has collapsed onto {n:.3g} rows that happen to lie close together"
    return found
