"""Data frames, through Narwhals, which is imported only when there is one."""

import importlib
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxem.core.names import Label, Names, categories_of, listed


def is_series(data: Any) -> bool:
    """Whether the data is one column of a frame. A frame's own column may have any name."""
    return hasattr(type(data), "to_frame")


def is_frame(data: Any) -> bool:
    """Whether the data is a data frame, or one column of one."""
    return hasattr(type(data), "columns") or is_series(data)


def is_missing(cell: Any) -> bool:
    """Whether a cell is None, NaN or pandas' NA."""
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    return cell is None or is_nan or type(cell).__name__ == "NAType"


def columns_of(data: Any) -> dict[str, Any]:
    """Each column as a Narwhals series, under its name as text."""
    import narwhals as nw

    if hasattr(type(data), "collect"):
        raise TypeError("a lazy frame has no rows yet; call .collect() on it")
    native = data.to_frame() if is_series(data) else data
    is_arrow = hasattr(type(native), "column_names")
    keys = [str(key) for key in (native.column_names if is_arrow else native.columns)]
    if len(set(keys)) < len(keys):
        twice = Counter(keys).most_common(1)[0][0]
        raise ValueError(f"the data has more than one column {twice!r}; rename or drop the others")
    frame = nw.from_native(native, eager_only=True)
    return dict(zip(keys, frame.iter_columns(), strict=True))


def is_numeric(column: Any) -> bool:
    """Whether a column's type is a number or a boolean."""
    return column.dtype.is_numeric() or column.dtype.is_boolean()


def cells_of(name: str, column: Any) -> list[Any]:
    """A column of any type as Python objects, with None for its nulls."""
    if hasattr(getattr(column.to_native(), "dtype", None), "fill_value"):
        raise TypeError(
            f"column {name!r} is sparse, which is not supported; call .sparse.to_dense() if it "
            "fits in memory"
        )
    cells = column.to_list()
    for row in np.flatnonzero(column.is_null().to_numpy()):
        cells[row] = None
    return cells


def labels_of(name: str, column: Any) -> tuple[Label, ...] | None:
    """The categories that a column declares, or else its sorted texts; None if it has neither."""
    import narwhals as nw

    declared = getattr(getattr(column.to_native(), "dtype", None), "categories", None)
    found: Iterable[Any]
    if column.dtype.is_boolean():
        return (False, True)
    if column.dtype.is_numeric() or column.dtype.is_nested() or column.dtype.is_temporal():
        return None
    # Polars pools the categories of all its Categorical columns, and that pool is no list.
    if declared is not None and hasattr(declared, "to_list"):
        found = map(_label, declared.to_list())
    else:
        cells = [cell for cell in cells_of(name, column) if not is_missing(cell)]
        if column.dtype != nw.Categorical and not any(isinstance(c, str | bool) for c in cells):
            return None
        found = sorted(set(map(_label, cells)), key=lambda label: (isinstance(label, str), label))
    return tuple(dict.fromkeys(found))


def is_categorical(column: Any) -> bool:
    """Whether a column's type is categorical."""
    import narwhals as nw

    return column.dtype in (nw.Categorical, nw.Enum)


def codes(where: str, cells: Sequence[Any], labels: tuple[Label, ...]) -> np.ndarray:
    """Each cell's position among the labels, and NaN for a missing one."""
    known: dict[Any, float] = {label: code for code, label in enumerate(labels)}
    found = np.empty(len(cells))
    for row, cell in enumerate(cells):
        code = known.get(cell if type(cell) is str else _label(cell))
        if code is None and not is_missing(cell):
            raise ValueError(
                f"{where} is {cell!r} in row {row}, which is not among the fit's categories, "
                f"{listed(labels)}; correct the cell, make it missing, or declare the category "
                "in the column's type and fit again"
            )
        found[row] = np.nan if code is None else code
    return found


def make_frame(columns: dict[str, Any], backend: str) -> Any:
    """A frame of "pandas", "polars" or "pyarrow"."""
    import narwhals as nw

    if backend not in ("pandas", "polars", "pyarrow"):
        raise ValueError(f"backend must be 'pandas', 'polars' or 'pyarrow', not {backend!r}")
    return nw.from_dict(columns, backend=importlib.import_module(backend)).to_native()


def to_frame(x: Any, names: Names, backend: str) -> Any:
    """Rows as a frame, with each code turned back into its label."""
    x = np.asarray(x)
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or (names and x.shape[1] != len(names)):
        raise ValueError(
            f"the rows have shape {x.shape}, but the columns are {listed(names or ())}"
        )
    columns: dict[str, Any] = dict(zip(names or map(str, range(x.shape[1])), x.T, strict=True))
    for name, labels in categories_of(names).items():
        values = columns[name]
        if (bad := ~(np.isin(values, np.arange(len(labels))) | np.isnan(values))).any():
            raise ValueError(
                f"column {name!r} is {values[bad][0]:g} in row {bad.argmax()}, but its categories "
                f"have the codes 0 to {len(labels) - 1}"
            )
        columns[name] = [None if np.isnan(code) else labels[int(code)] for code in values]
    return make_frame(columns, backend)


def _label(cell: Any) -> Label:
    """A label that JSON can hold. Intervals, dates and the like go by their text."""
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, numbers.Integral):
        return int(cell)
    return float(cell) if isinstance(cell, numbers.Real) else str(cell)
