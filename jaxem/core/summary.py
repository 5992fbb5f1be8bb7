"""What a model may know about the data before the fit: its location and scale."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Summary(NamedTuple):
    """Per-column figures, from which floors and priors take their scale.

    Attributes:
        weight: The total weight of the data.
        centre: A central value of each column, which outliers do not move.
        spread: A positive local scale, near the standard deviation for one Gaussian, and near
            the groups' own for groups far apart. A constant column borrows the smallest.
        step: The step to which a column was rounded; 0 if it has few ties.
        mean: The weighted mean.
        residuals: Rows minus the mean, with 0 at missing cells, scaled so that their sum of
            squares is the variance.
        is_float32: Whether the rows are known to be processed in float32.
        names: A data frame's column names, for a model that chooses columns by name.
    """

    weight: Any
    centre: Any
    spread: Any
    step: Any
    mean: Any
    residuals: Any
    is_float32: bool = False
    names: Any = None

    @property
    def variance(self) -> Any:
        """The variance of each column."""
        return (self.residuals**2).sum(axis=0)

    @property
    def covariance(self) -> Any:
        """The covariance matrix, computed on request because it grows as D²."""
        return self.residuals.T @ self.residuals


def summarise(x: np.ndarray, weights: np.ndarray, total_weight: float) -> Summary:
    """Summarise float64 rows. Scales use distinct values, so weights act as repeats do."""
    n_columns = x.shape[1]
    centre, spread, step = np.zeros((3, n_columns))
    for j, column in enumerate(np.sort(x.T, axis=1)):
        values = column[np.r_[True, column[1:] > column[:-1]]]
        centre[j] = values[(len(values) - 1) // 2]
        if len(values) > 1:
            places = np.linspace(0, len(values) - 1, 17)
            gaps = np.diff(np.interp(places, np.arange(len(values)), values))
            spread[j] = 6 * np.sort(gaps)[4]
            if len(values) <= 0.9 * max(len(x), weights.sum()):
                step[j] = np.sort(np.diff(values))[(len(values) - 1) // 4]
    mean, residuals = _moments(x, weights, centre, np)
    return Summary(total_weight, centre, _fill_constant(spread, np), step, mean, residuals)


def summarise_traced(x: Float[Array, "row column"], weights: Float[Array, " row"]) -> Summary:
    """A summary that can be traced. It sorts nothing, so outliers do widen its spread."""
    mean, residuals = _moments(x, weights, jnp.nan_to_num(x[jnp.argmax(weights)]), jnp)
    deviation = weights @ jnp.abs(jnp.nan_to_num(x - mean)) / weights.sum()
    spread = _fill_constant(deviation, jnp)
    return Summary(weights.sum(), mean, spread, jnp.zeros_like(spread), mean, residuals)


def _moments(x: Any, weights: Any, near: Any, xp: Any) -> tuple[Any, Any]:
    observed = ~xp.isnan(x)
    share = weights[:, None] * observed
    share = share / share.sum(axis=0)
    offset = xp.where(observed, x - near, 0)
    shift = (share * offset).sum(axis=0)
    # The smallest number keeps the root's derivative finite, and its square's right, at weight 0.
    root = xp.where(observed, xp.sqrt(share + xp.finfo(share.dtype).tiny), 0)
    return near + shift, root * (offset - shift)


def _fill_constant(spread: Any, xp: Any) -> Any:
    smallest = xp.where(spread > 0, spread, xp.inf).min()
    return xp.where(spread > 0, spread, xp.where(xp.isfinite(smallest), smallest, 1))
