"""What a model may know about the data before the fit: its location and scale."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_CELLS_IN_CACHE = 2**16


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
        einsum = np.einsum if isinstance(self.residuals, np.ndarray) else jnp.einsum
        return einsum("ij,ij->j", self.residuals, self.residuals)

    @property
    def covariance(self) -> Any:
        """The covariance matrix, computed on request because it grows as D²."""
        return self.residuals.T @ self.residuals


def summarise(x: np.ndarray, weights: np.ndarray, total_weight: float) -> Summary:
    """Summarise rows in float64. Scales use distinct values, so weights act as repeats do."""
    (centre, spread, step, mean), residuals = np.empty((4, x.shape[1])), np.empty(x.shape[::-1])
    size, share = max(_CELLS_IN_CACHE // len(x), 16), weights / weights.sum()

    def some_columns(start: int) -> None:
        at = slice(start, start + size)
        columns = residuals[at]
        columns[:] = x[:, at].T
        ordered = columns.astype(np.float32 if x.dtype == np.float32 else np.float64)
        ordered.sort()
        has_nan = np.isnan(ordered[:, -1]).any()
        centre[at], spread[at], step[at] = _scales(ordered, max(len(x), weights.sum()))
        if has_nan:
            mean[at], columns.T[:] = _moments(columns.T, weights, centre[at], np)
        else:  # The same, in place.
            columns -= centre[at, None]
            columns -= (shift := columns @ share)[:, None]
            columns *= np.sqrt(share)
            mean[at] = centre[at] + shift

    starts = range(0, x.shape[1], size)
    with ThreadPoolExecutor(min(len(starts), os.cpu_count() or 1)) as pool:
        list((pool.map if len(starts) > 1 else map)(some_columns, starts))
    return Summary(total_weight, centre, _fill_constant(spread, np), step, mean, residuals.T)


def _scales(values: np.ndarray, n_rows: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre, spread and step of each sorted row, which is overwritten."""
    is_new, each = values[:, 1:] > values[:, :-1], np.arange(len(values))
    last, step = np.full(len(values), is_new.shape[1]), np.zeros(len(values))
    if len(tied := np.flatnonzero(~is_new.all(axis=1))):  # Move the distinct values to the front.
        last[tied] = is_new[tied].sum(axis=1)
        values[tied, 1:] = np.sort(np.where(is_new[tied], values[tied, 1:], np.inf))
    places = last[:, None] * np.linspace(0, 1, 17)
    below, above = (values[each[:, None], f(places).astype(int)] for f in (np.floor, np.ceil))
    quantiles = below + np.subtract(above, below, dtype=np.float64) * (places % 1)
    spread = 6 * np.sort(np.diff(quantiles))[:, 4]
    if len(rounded := np.flatnonzero((last > 0) & (last + 1 <= 0.9 * n_rows))):
        with np.errstate(invalid="ignore"):
            gaps = np.sort(np.diff(values[rounded, : last[rounded].max() + 1].astype(np.float64)))
        step[rounded] = gaps[each[: len(rounded)], last[rounded] // 4]
    return values[each, last // 2], spread, step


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
