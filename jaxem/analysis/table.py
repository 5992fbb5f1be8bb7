"""A table of results."""

from typing import Any

import numpy as np

from jaxem.core.frames import make_frame
from jaxem.fitting import report


class Table(dict[str, list[Any]]):
    """Columns by name. It prints aligned, and any data frame's constructor accepts it."""

    def to_frame(self, backend: str = "pandas") -> Any:
        """A pandas data frame, or one of "polars" or "pyarrow"."""
        return make_frame(self, backend)

    def grid(self, marked: int | None = None) -> report.Grid:
        """The cells as they are printed."""
        rows = [[_cell(value) for value in row] for row in zip(*self.values(), strict=True)]
        return report.Grid(list(self), rows, marked)

    def __repr__(self) -> str:
        return report.as_text([self.grid()])

    def _repr_html_(self) -> str:
        return report.as_html([self.grid()])


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            "" if np.isnan(value) else f"{value:.2f}" if 1 <= abs(value) < 1e12 else f"{value:.3g}"
        )
    return "" if value is None else str(value)
