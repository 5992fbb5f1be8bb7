"""Conjugate priors for a Gaussian mixture, scaled to the data."""

from typing import Any, Self

import numpy as np

from jaxem.core.arguments import number
from jaxem.core.constraints import positive_definite
from jaxem.core.module import Module
from jaxem.core.summary import Summary


class Prior(Module):
    """Σₖ ~ InverseWishart(dof, scale) and μₖ | Σₖ ~ Normal(mean, Σₖ / shrinkage).

    The defaults are those of Fraley and Raftery (2007), which keep a covariance from collapsing
    and otherwise say little.

    Args:
        mean: The data's mean by default.
        shrinkage: How many rows' worth of pull that mean has.
        dof: D + 2 by default.
        scale: A matrix, one variance per column, or one for all. By default, the data's
            covariance divided by K^(2/D).
    """

    def __init__(
        self, mean: Any = None, shrinkage: float = 0.01, dof: Any = None, scale: Any = None
    ) -> None:
        self.mean = mean if mean is None or hasattr(mean, "aval") else np.array(mean, float)
        self.shrinkage = number("shrinkage", shrinkage, strict=True)
        self.dof = None if dof is None else number("dof", dof, strict=True)
        self.scale = scale if scale is None or hasattr(scale, "aval") else np.array(scale, float)

    def resolve(self, summary: Summary, n_components: int, floor: Any, diagonal: bool) -> Self:
        """This prior with every default filled in, and `scale` shaped like one covariance."""
        n_columns, scale = len(summary.centre), self.scale
        if scale is None:
            whole = summary.variance if diagonal else summary.covariance
            scale = whole / n_components ** (2 / n_columns) + (
                floor if diagonal else floor[None] * np.eye(n_columns)
            )
        elif scale.ndim < 2:
            scale = scale * np.ones(n_columns)
            scale = scale if diagonal else scale[None] * np.eye(n_columns)
        elif diagonal:
            scale = scale.diagonal()
        return self.replace(
            mean=summary.mean if self.mean is None else self.mean * np.ones(n_columns),
            dof=n_columns + 2.0 if self.dof is None else self.dof,
            scale=scale,
        )

    def validate(self, n_columns: int) -> None:
        """Raise a ValueError if this is no prior for so many columns."""
        if np.shape(self.mean) not in ((), (n_columns,)) or (
            self.mean is not None and not np.isfinite(self.mean).all()
        ):
            raise ValueError(f"the prior's mean must be {n_columns} finite numbers: {self.mean}")
        if self.dof is not None and self.dof <= n_columns - 1:
            raise ValueError(f"the prior's dof must be above {n_columns - 1}, not {self.dof:g}")
        if self.scale is not None:
            if self.scale.shape not in ((), (n_columns,), (n_columns, n_columns)):
                raise ValueError(
                    f"the prior's scale has shape {self.scale.shape}, for {n_columns} columns"
                )
            matrix = self.scale if self.scale.ndim == 2 else self.scale * np.eye(n_columns)
            if not positive_definite().holds(matrix):
                raise ValueError("the prior's scale must be symmetric and positive definite")
