"""Turn whatever holds the user's rows into a two-dimensional NumPy array of numbers."""

import numbers
from typing import Any

import numpy as np

Names = tuple[str, ...] | None


def column_name(names: Names, column: int) -> str:
    """How messages refer to a column."""
    return f"column {names[column]!r}" if names else f"column {column}"


def to_matrix(data: Any, expected: Names = None) -> tuple[np.ndarray, Names]:
    """The rows, uncopied where possible, and a data frame's column names.

    A frame's columns are picked by name if `expected` is given.
    """
    if hasattr(data, "toarray"):
        raise TypeError("sparse matrices are not supported; call .toarray() if it fits in memory")
    if hasattr(data, "to_frame"):
        return _from_frame(data.to_frame(), None)[0], None
    if hasattr(data, "columns"):
        return _from_frame(data, expected)
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)), np.nan)
    try:
        x = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"every row must have the same length: {error}") from None
    if x.ndim == 0 and x.dtype.kind in "OUS":
        raise TypeError(f"the data must be an array or a data frame, not {type(data).__name__}")
    if x.ndim not in (1, 2):
        raise ValueError(f"the data must be rows by columns, or one column; got shape {x.shape}")
    if x.dtype.names:
        return np.hstack([to_matrix(x[name])[0] for name in x.dtype.names]), None
    if x.dtype.kind in "US":
        x = np.asarray(data, object)  # Keeps a list's numbers as numbers, to find the text.
    return _as_numbers(x[:, None] if x.ndim == 1 else x), None


def _as_numbers(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "O":
        for (row, column), cell in np.ndenumerate(x):
            is_number = isinstance(cell, numbers.Number | np.bool_)
            if cell is not None and (not is_number or isinstance(cell, complex)):
                what = "text" if isinstance(cell, str | bytes) else "not a real number"
                raise TypeError(
                    f"column {column} is {what} in row {row} ({cell!r}); encode it or drop it"
                )
        return x.astype(np.float64)
    if x.dtype.kind in "cmM" or not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise TypeError(f"the data must be real numbers, not {x.dtype}; convert it first")
    is_narrow_float = x.dtype.kind in "fV" and x.dtype.itemsize < 4
    return x.astype(np.float32) if is_narrow_float else x


def _from_frame(data: Any, expected: Names) -> tuple[np.ndarray, Names]:
    import narwhals as nw

    frame = nw.from_native(data, eager_only=True)
    columns = {str(key): frame.get_column(key) for key in frame.columns}
    for name in expected or ():
        if name not in columns:
            raise ValueError(f"column {name!r} was in the fit, but the data has {list(columns)}")
    names = expected or tuple(columns)
    single = all(columns[name].dtype == nw.Float32 for name in names)
    x = np.empty((len(frame), len(names)), np.float32 if single else np.float64, order="F")
    for j, name in enumerate(names):
        column = columns[name]
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            x[:, j] = column.cast(nw.Float64).to_numpy()
            continue
        cells = np.array(column.to_list(), object)
        cells[column.is_null().to_numpy()] = None
        try:
            x[:, j] = _as_numbers(cells[:, None])[:, 0]
        except TypeError as error:
            raise TypeError(str(error).replace("column 0", f"column {name!r}", 1)) from None
    return x, names
