"""The names of a data frame's columns, and the labels of its categorical ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxem.core.arguments import whole_number

Names = tuple[str, ...] | None
Label = str | int | float | bool
Categories = Mapping[str, tuple[Label, ...]]

_MOST_LISTED = 10


class _Labelled(tuple[str, ...]):
    """Names that carry their columns' categories wherever they are passed."""

    categories: Categories


def named(names: Iterable[str], categories: Categories) -> tuple[str, ...]:
    """Column names, with the labels of those among them that are categorical."""
    found = _Labelled(names)
    found.categories = {name: categories[name] for name in found if name in categories}
    return found if found.categories else tuple(found)


def categories_of(names: Names) -> Categories:
    """Each categorical column's labels. A cell holds its label's position among them."""
    return names.categories if isinstance(names, _Labelled) else {}


def pick(names: Names, columns: Iterable[Any]) -> Names:
    """The names at some positions, with their categories."""
    return names and named((names[j] for j in columns), categories_of(names))


def column_name(names: Names, column: int) -> str:
    """How messages refer to a column."""
    return f"column {names[column]!r}" if names else f"column {column}"


def listed(values: Sequence[Any]) -> str:
    """The first few names or labels, for a message."""
    more = f" and {len(values) - _MOST_LISTED:,} more" * (len(values) > _MOST_LISTED)
    return f"{list(values[:_MOST_LISTED])}{more}"


def choice(what: str, columns: Any) -> tuple[int | str, ...]:
    """One column or several, each given by position or by name, as a tuple."""
    given = [columns] if np.ndim(columns) == 0 else list(columns)
    found = tuple(
        str(j) if isinstance(j, str) else whole_number(f"each position in {what}", j, 0)
        for j in given
    )
    if not found or len(set(found)) < len(found):
        raise ValueError(f"{what} must hold at least one position or name, and each once: {given}")
    return found


def has_names(columns: Iterable[int | str]) -> bool:
    """Whether any column of a `choice` is given by name."""
    return any(isinstance(column, str) for column in columns)


def positions(columns: Sequence[int | str], names: Names) -> tuple[int, ...]:
    """Where the columns of a `choice` are among the data's."""
    places = {name: j for j, name in enumerate(names or ()) if isinstance(name, str)}
    for column in columns:
        if isinstance(column, str) and not places:
            raise ValueError(
                f"column {column!r} is chosen by name, but the data has no names; fit a data "
                "frame, or choose columns by position"
            )
        if isinstance(column, str) and column not in places:
            raise ValueError(f"there is no column {column!r}; the data has {listed([*places])}")
    found = tuple(places[column] if isinstance(column, str) else column for column in columns)
    if len(set(found)) < len(found):
        raise ValueError(f"{list(columns)} has a column twice, by name and by position; drop one")
    return found


def labelled_columns(model: Any, names: tuple[str, ...]) -> set[int]:
    """The columns that a model or a family treats as categories and not as quantities.

    It says so with a method `categorical_columns(names)`. A model with none asks its family.
    """
    if hasattr(model, "categorical_columns"):
        return set(model.categorical_columns(names))
    return labelled_columns(model.family, names) if hasattr(model, "family") else set()


def seen_by(model: Any, parameter: str, names: Names) -> Names:
    """What to call the entries of a parameter that has one for each column that it describes.

    A model or a family that picks columns says so with a method `columns_of(parameter, names)`.
    """
    if hasattr(model, "columns_of"):
        return model.columns_of(parameter, names)
    return seen_by(model.family, parameter, names) if hasattr(model, "family") else names


def find_columns(columns: Any, names: Sequence[str] | None, n_columns: int) -> list[int]:
    """The positions of one column or several, each given by name or by position."""
    found = []
    for column in [columns] if isinstance(columns, str | int | np.integer) else columns:
        if names and column in names:
            found.append(names.index(column))
        elif isinstance(column, int | np.integer) and -n_columns <= column < n_columns:
            found.append(int(column) % n_columns)
        else:
            known = list(names or range(n_columns))
            raise ValueError(f"there is no column {column!r}; the columns are {known}")
    if not found or len(set(found)) < len(found):
        raise ValueError(f"name at least one column, and each only once; got {columns!r}")
    return found
