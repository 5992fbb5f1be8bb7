"""A table of results."""

from typing import Any

import numpy as np

from jaxem.fitting import report


class Table(dict[str, list[Any]]):
    """Columns by name. It prints aligned, and any data frame's constructor accepts it."""

    def to_frame(self, backend: str = "pandas") -> Any:
        """A pandas data frame, or one of "polars" or "pyarrow"."""
        import importlib

        import narwhals as nw

        return nw.from_dict(self, backend=importlib.import_module(backend)).to_native()

    def __repr__(self) -> str:
        rows = [[_cell(value) for value in row] for row in zip(*self.values(), strict=True)]
        return "\n".join(report.table(list(self), rows))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            "" if np.isnan(value) else f"{value:.2f}" if 1 <= abs(value) < 1e12 else f"{value:.3g}"
        )
    return "" if value is None else str(value)
