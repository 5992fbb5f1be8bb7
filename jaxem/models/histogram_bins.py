"""NumPy's rules for the width of a histogram's bins, with weights as counts."""

import math
from collections.abc import Callable

import numpy as np

from jaxem.models.bandwidths import Column

Span = tuple[float, float]


def _sqrt(column: Column, span: Span) -> float:
    return np.ptp(column.values) / math.sqrt(column.n)


def _sturges(column: Column, span: Span) -> float:
    return np.ptp(column.values) / (math.log2(column.n) + 1)


def _rice(column: Column, span: Span) -> float:
    return np.ptp(column.values) / (2 * column.n ** (1 / 3))


def _scott(column: Column, span: Span) -> float:
    return (24 * math.sqrt(math.pi) / column.n) ** (1 / 3) * math.sqrt(column.moment(2))


def _freedman_diaconis(column: Column, span: Span) -> float:
    return 2 * column.iqr * column.n ** (-1 / 3)


def _doane(column: Column, span: Span) -> float:
    """Sturges's count, with more bins for skewed data."""
    n = column.n
    if n <= 2:
        return 0.0
    skewness = column.moment(3, unit=math.sqrt(column.moment(2)))
    error = math.sqrt(6 * (n - 2) / (n + 1) / (n + 3))
    return np.ptp(column.values) / (1 + math.log2(n) + math.log2(1 + abs(skewness) / error))


def _stone(column: Column, span: Span) -> float:
    """The count with the least cross-validated squared error."""
    below = np.r_[0, np.cumsum(column.counts)] / column.n

    def risk(n_bins: int) -> float:
        inner = np.searchsorted(column.values, np.linspace(*span, n_bins + 1)[1:-1])
        shares = np.diff(below[inner], prepend=0, append=1)
        return (2 - (column.n + 1) * shares @ shares) * n_bins

    most = int(np.clip(math.sqrt(column.n), 100, 10_000))
    return np.ptp(column.values) / min(range(1, most + 1), key=risk)


def _auto(column: Column, span: Span) -> float:
    """The narrower of Sturges's and Freedman and Diaconis's, with at most 2√n bins."""
    robust = max(_freedman_diaconis(column, span), _sqrt(column, span) / 2)
    return min(robust, _sturges(column, span))


WIDTHS: dict[str, Callable[[Column, Span], float]] = {
    "auto": _auto,
    "fd": _freedman_diaconis,
    "doane": _doane,
    "scott": _scott,
    "stone": _stone,
    "rice": _rice,
    "sturges": _sturges,
    "sqrt": _sqrt,
}
