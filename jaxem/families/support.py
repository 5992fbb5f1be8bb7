"""The values that a family accepts, and the error for data outside them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.core.data import Dataset


class Support(NamedTuple):
    """A set of values.

    Attributes:
        description: Completes "needs ...".
        holds: Whether each cell of some rows is in the set.
        member: A value in the set, to stand in for a missing cell.
    """

    description: str
    holds: Callable[[Any], Any]
    member: float

    def check(self, family: Any, data: Dataset, columns: Any = True) -> None:
        """Raise a ValueError for the first cell of these columns that is outside the set."""
        if cell := data.locate(lambda x: ~(self.holds(x) | np.isnan(x)) & columns):
            column, row, value = cell
            name = family if isinstance(family, str) else type(family).__name__
            raise ValueError(
                f"{column} is {value:.15g} in row {row}, but {name} needs "
                f"{self.description}; correct the cell, drop the row or choose another family"
            )


def is_count(x: np.ndarray) -> np.ndarray:
    """Whether each cell is 0, 1, 2, ..."""
    return (x >= 0) & (np.floor(x) == x if x.dtype.kind == "f" else True)


def up_to(most: Any, description: str) -> Support:
    """The whole numbers from 0 to `most`, which may differ between columns."""
    return Support(description, lambda x: is_count(x) & (x <= np.asarray(most)), 0.0)


REAL = Support("finite numbers", np.isfinite, 0.0)
COUNTS = Support("whole numbers from 0 up", is_count, 0.0)
BINARY = up_to(1, "0 or 1")
POSITIVE = Support("numbers above 0", lambda x: x > 0, 1.0)
NON_NEGATIVE = Support("numbers from 0 up", lambda x: x >= 0, 1.0)
OPEN_UNIT = Support("numbers strictly between 0 and 1", lambda x: (x > 0) & (x < 1), 0.5)
