"""How a result leaves the computation: as a summary, a data frame, a file or a pickle."""

import dataclasses
from typing import Any

import numpy as np

from jaxem.core import frames
from jaxem.core.archive import PathLike
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.names import Label, Names, categories_of
from jaxem.fitting import report, saving


class Portable:
    """The base of `Density`, which is a frozen dataclass with these fields."""

    model: LatentVariableModel
    params: Params
    names: Names
    origin: np.ndarray

    _SAVED_AS = "Density"

    def __post_init__(self) -> None:
        # `elbo` and `run` get the model alone, and still match a frame's columns by name.
        if self.model.fitted_names is not self.names:
            object.__setattr__(self, "model", self.model.replace(fitted_names=self.names))

    @property
    def categories(self) -> dict[str, tuple[Label, ...]]:
        """Each categorical column's labels, in the order of their codes and their parameters."""
        return dict(categories_of(self.names))

    def to_frame(self, rows: Any, backend: str = "pandas") -> Any:
        """Rows from `sample` or `impute` as a frame, with names, and with labels for codes.

        Args:
            rows: An array with the fit's columns.
            backend: "pandas", "polars" or "pyarrow".
        """
        return frames.to_frame(rows, self.names, backend)

    def save(self, path: PathLike) -> None:
        """Write one file of arrays and JSON, atomically, for `jaxem.load`."""
        saving.save(self, path)

    def __repr__(self) -> str:
        return report.as_text(self._summary())

    def _repr_html_(self) -> str:
        return report.as_html(self._summary())

    def _summary(self) -> list[report.Block]:
        shown = report.parameters(self.model, self.params, self.names, len(self.origin))
        return [repr(self.model), *shown]

    def __getstate__(self) -> dict[str, Any]:
        return saving.fields_of(self)

    def _saved(self) -> dict[str, Any]:
        return saving.fields_of(self)

    def _log_prob_of_codes(self: Any, rows: np.ndarray, lengths: Any = None) -> np.ndarray:
        """The log density of rows whose categories are known to be coded."""
        return dataclasses.replace(self, names=None).log_prob(rows, lengths=lengths)
