"""Turn whatever holds the user's rows into a two-dimensional NumPy array of numbers."""

import decimal
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxem.core import frames
from jaxem.core.names import (
    Names,
    categories_of,
    column_name,
    labelled_columns,
    listed,
    named,
)

__all__ = ["Names", "aligned", "check_unambiguous", "column_name", "names_for", "to_matrix"]

MOST_CATEGORIES = 10_000


def to_matrix(data: Any, expected: Names = None) -> tuple[np.ndarray, Names]:
    """The rows, uncopied where possible, and a data frame's column names.

    If `expected` is given, a frame's columns are picked by name, and its categories are coded by
    label. Otherwise text is refused: only `names_for` decides that a column is categorical.
    """
    if hasattr(type(data), "toarray"):
        raise TypeError("sparse matrices are not supported; call .toarray() if it fits in memory")
    if frames.is_frame(data):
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
        return _from_records(x, expected)
    if x.dtype.kind in "US":
        x = np.asarray(data, object)  # Keeps a list's numbers as numbers, to find the text.
    x = x[:, None] if x.ndim == 1 else x
    if x.dtype.kind != "O":
        return _as_numbers(x), None
    names = expected if expected and len(expected) == x.shape[1] else None
    found = np.empty(x.shape)
    for j, cells in enumerate(x.T):
        found[:, j] = _from_cells(cells, names, j)
    return found, None


def names_for(models: Sequence[Any], data: Any) -> Names:
    """The names under which to read a frame for a fit, with its categories; None for an array.

    Raises:
        TypeError: One of the models would take a column's categories for quantities.
    """
    if not frames.is_frame(data):
        return None
    columns = frames.columns_of(data)
    names, categories = tuple(columns), {}
    claims = [labelled_columns(model, names) for model in models]
    for j, (name, column) in enumerate(columns.items()):
        refusing = [model for model, claim in zip(models, claims, strict=True) if j not in claim]
        if refusing and frames.is_categorical(column):
            raise TypeError(
                f"column {name!r} is categorical, but {refusing[0]!r} takes it as a number; "
                "give it to a Categorical family, convert it or drop it"
            )
        if not refusing and (labels := frames.labels_of(name, column)):
            if len(labels) > MOST_CATEGORIES:
                raise ValueError(
                    f"column {name!r} has {len(labels):,} categories, over the limit of "
                    f"{MOST_CATEGORIES:,}; merge the rare ones or drop it"
                )
            categories[name] = labels
    return None if _is_nameless(data) and not categories else named(names, categories)


def aligned(model: Any, data: Any) -> tuple[Any, Names]:
    """A frame as an array, matched by name if the model came from a fit. Other data is kept."""
    if frames.is_frame(data):
        return to_matrix(data, model.fitted_names)
    check_unambiguous(data, model.fitted_names)
    return data, None


def check_unambiguous(data: Any, names: Names) -> None:
    """Refuse an array of numbers if a column's labels are numbers too, but not their own codes."""
    for name, labels in () if frames.is_frame(data) else categories_of(names).items():
        if any(not isinstance(label, str) and label != code for code, label in enumerate(labels)):
            raise TypeError(
                f"column {name!r} has the categories {listed(labels)}, so an array could hold "
                "those or their codes; pass a data frame, which fit.to_frame makes from codes"
            )


def _as_numbers(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "cmM" or not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise TypeError(f"the data must be real numbers, not {x.dtype}; convert it first")
    is_narrow_float = x.dtype.kind in "fV" and x.dtype.itemsize < 4
    return x.astype(np.float32) if is_narrow_float else x


def _from_cells(cells: Any, names: Names, j: int) -> np.ndarray:
    """One column of Python objects."""
    where = column_name(names, j)
    if names and (labels := categories_of(names).get(names[j])):
        return frames.codes(where, cells, labels)
    found = np.empty(len(cells))
    for row, cell in enumerate(cells):
        if isinstance(cell, float | numbers.Real | decimal.Decimal | np.bool_):
            found[row] = cell
        elif frames.is_missing(cell):
            found[row] = np.nan
        elif isinstance(cell, str | bytes):
            raise TypeError(
                f"{where} is text in row {row} ({cell!r:.60}); convert it to numbers, drop it, or "
                "give it to a Categorical family as a column of a data frame"
            )
        else:
            raise TypeError(
                f"{where} is not a real number in row {row} ({cell!r:.60}); convert it or drop it"
            )
    return found


def _from_records(x: np.ndarray, expected: Names) -> tuple[np.ndarray, Names]:
    fields = x.dtype.names or ()
    if x.ndim > 1 or any(x.dtype[name].shape for name in fields):
        return np.hstack([to_matrix(x[name])[0] for name in fields]), None
    names, categories = _matched(expected, fields), categories_of(expected)
    columns = (
        _as_numbers(x[name])
        if x.dtype[name].kind not in "OUS" and name not in categories
        else _from_cells(x[name].tolist(), names, j)
        for j, name in enumerate(names)
    )
    return np.column_stack(list(columns)), names


def _from_frame(data: Any, expected: Names) -> tuple[np.ndarray, Names]:
    import narwhals as nw

    columns = frames.columns_of(data)
    if frames.is_series(data) and expected and len(expected) == 1:
        columns = dict(zip(expected, columns.values(), strict=True))
    names, categories = _matched(expected, tuple(columns)), categories_of(expected)
    # Booleans and codes are exact in either precision, so the other columns choose it.
    kinds = [columns[name].dtype for name in names if name not in categories]
    is_single = {kind == nw.Float32 for kind in kinds if kind != nw.Boolean} == {True}
    x = np.empty((len(data), len(names)), np.float32 if is_single else np.float64, order="F")
    for j, name in enumerate(names):
        if frames.is_numeric(column := columns[name]) and name not in categories:
            x[:, j] = column.cast(nw.Float64).to_numpy()
        else:
            x[:, j] = _from_cells(frames.cells_of(name, column), names, j)
    return x, None if _is_nameless(data) and not expected else names


def _is_nameless(data: Any) -> bool:
    return frames.is_series(data) and getattr(data, "name", None) in (None, "")


def _matched(expected: Names, present: tuple[str, ...]) -> tuple[str, ...]:
    known = set(present)
    for name in expected or ():
        if name not in known:
            raise ValueError(f"column {name!r} was in the fit, but the data has {listed(present)}")
    return expected or present
