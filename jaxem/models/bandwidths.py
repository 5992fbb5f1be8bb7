"""Rules that choose a bandwidth from the data, one column at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxem.core.arguments import one_of
from jaxem.core.convert import column_name
from jaxem.core.data import Dataset
from jaxem.core.reading import read
from jaxem.models.kde_grid import bin_linearly
from jaxem.models.kde_rows import effective_size

# A table of pairs serves bandwidths within a factor of 4, and they feel no pair beyond 12 of them.
_BINS_PER_BANDWIDTH, _LAGS = 64, 64 * 4 * 12
_MOST_BINS = 2**23


def bandwidth(data: Any, rule: str = "silverman", *, weights: Any = None) -> Any:
    """A kernel's standard deviation for this data: a float, or for several columns one for each.

    With d columns, each column's own bandwidth is widened to the rate n^(-1/(d + 4)) of a joint
    density. No bandwidth is below half the step to which its column was rounded.

    Args:
        data: Rows by columns, as `fit` takes them.
        rule: "silverman" (R's nrd0), "scott" (R's nrd), "sj" (Sheather and Jones's equation) or
            "ucv" (unbiased cross-validation).
        weights: How many times each row counts.
    """
    rule, rows = one_of("rule", rule, RULES), read(data, weights=weights)
    if rows.missing and (cell := rows.locate(np.isnan)):
        raise ValueError(f"{cell[0]} is NaN in row {cell[1]}; drop the row or fill the cell")
    h = by_rule(rows, rule)
    return h if len(h) > 1 else float(h[0])


def by_rule(data: Dataset, rule: str) -> Float[np.ndarray, " column"]:
    """One bandwidth for each column."""
    d, summary, found = data.n_columns, data.summary, []
    for j in range(d):
        values = np.asarray(data.x[:, j], np.float64) - summary.centre[j]
        if not values.any():
            raise ValueError(
                f"{column_name(data.names, j)} is constant, so the rule {rule!r} has no scale to "
                "use; drop the column or give a bandwidth"
            )
        column = Column(values / summary.spread[j], data.weights)
        # The ratio of the best bandwidths for a Gaussian in d dimensions and in one.
        joint = (4 / (d + 2) / column.n) ** (1 / (d + 4)) / (4 / 3 / column.n) ** (1 / 5)
        found.append(RULES[rule](column) * joint * summary.spread[j])
    return np.maximum(found, summary.step / 2)


class Column:
    """Sorted values with their counts.

    Weights too small to be counts, such as those that sum to 1, are scaled up to Kish's size.
    """

    def __init__(self, values: np.ndarray, weights: np.ndarray | None) -> None:
        if weights is None:
            self.values, self.counts = np.sort(values), np.ones(len(values))
        else:
            order = np.argsort(values)
            self.values = values[order]
            self.counts = weights[order] * max(1, effective_size(weights) / weights.sum())
        self.n = float(self.counts.sum())
        self._pairs: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def moment(self, power: int, unit: float = 1.0) -> float:
        """The central moment, in some unit."""
        mean = np.average(self.values, weights=self.counts)
        return float(np.average(((self.values - mean) / unit) ** power, weights=self.counts))

    @functools.cached_property
    def sd(self) -> float:
        """The standard deviation, with divisor n - 1."""
        unit = float(np.ptp(self.values))
        return unit * math.sqrt(self.moment(2, unit) * self.n / max(self.n - 1, 1))

    @functools.cached_property
    def iqr(self) -> float:
        """The interquartile range, as NumPy and R give it for the repeated values."""
        ranks = np.array([0.25, 0.75]) * (self.n - 1)
        ends = np.cumsum(self.counts)[:-1].round(4)  # Scaled weights only nearly add to integers.
        below, above = (self.values[np.searchsorted(ends, ranks // 1 + i, "right")] for i in (0, 1))
        return float(np.ptp(below + ranks % 1 * (above - below)))

    def over_pairs(self, term: Callable[[Any], Any], h: float, near: float | None = None) -> float:
        """Σᵢⱼ term(((xᵢ - xⱼ)/h)²) with i = j included, on bins that suit `near` or else h."""
        level = math.floor(math.log(near or h, 4))
        if level not in self._pairs:
            self._pairs[level] = self._count_pairs(4.0**level / _BINS_PER_BANDWIDTH)
        lags, counts = self._pairs[level]
        return float((counts * term((lags / h) ** 2)).sum())

    def _count_pairs(self, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Distances, and the pairs at each: the autocorrelation of the binned values."""
        from scipy import fft

        # Closing up gaps that no pair spans, and setting lone values aside, keeps the bins few.
        gaps = np.minimum(np.diff(self.values, prepend=-np.inf, append=np.inf), _LAGS * step)
        is_alone = np.minimum(gaps[:-1], gaps[1:]) == _LAGS * step
        places = np.cumsum(gaps[:-1][~is_alone])[:, None]
        step = max(step, places.max(initial=0) / _MOST_BINS)
        size = fft.next_fast_len(int(places.max(initial=0) / step) + 2 + _LAGS, real=True)
        bins = bin_linearly(places, self.counts[~is_alone], [0], [step], [size])
        counts = 2 * fft.irfft(np.abs(fft.rfft(bins)) ** 2, size)[:_LAGS]
        counts[0] = counts[0] / 2 + np.square(self.counts[is_alone]).sum()
        return step * np.arange(_LAGS), counts


def _scale(column: Column, iqr_of_normal: float = 1.34) -> float:
    """A spread that outliers do not widen. Values come in units of their local spread."""
    return min(column.sd, column.iqr / iqr_of_normal or 3)


def _silverman(column: Column) -> float:
    return 0.9 * _scale(column) * column.n**-0.2


def _scott(column: Column) -> float:
    return 1.06 * _scale(column) * column.n**-0.2


def _sheather_jones(column: Column) -> float:
    """Solve h = (R(K) / (n·R(f'')))^(1/5), with R(f'') estimated at a bandwidth tied to h."""
    from scipy.optimize import brentq
    from scipy.special import eval_hermitenorm

    n, scale = column.n, _scale(column, 1.349)

    def roughness(order: int, g: float) -> float:
        """∫ (the derivative of f of this order)², from the Gaussian's of twice the order."""
        total = column.over_pairs(
            lambda z2: eval_hermitenorm(2 * order, np.sqrt(z2)) * np.exp(-z2 / 2), g
        )
        return abs(total) / (n * max(n - 1, 1) * g ** (2 * order + 1) * math.sqrt(2 * math.pi))

    ratio = roughness(2, 1.24 * scale * n ** (-1 / 7)) / roughness(3, 1.23 * scale * n ** (-1 / 9))

    def excess(h: float) -> float:
        g = 1.357 * ratio ** (1 / 7) * h ** (5 / 7)
        return h - (2 * math.sqrt(math.pi) * n * roughness(2, g)) ** -0.2

    h = 1.144 * scale * n**-0.2
    factor = 0.5 if excess(h) > 0 else 2
    while (excess(h * factor) > 0) == (factor < 1):
        h *= factor
    return float(brentq(excess, h, h * factor, xtol=1e-9 * h))


def _cross_validation(column: Column) -> float:
    """Minimise ∫f² - (2/n)·Σᵢ f₋ᵢ(xᵢ), up to Terrell's largest sensible bandwidth."""
    from scipy.optimize import minimize_scalar

    n, scale = column.n, _scale(column)

    def score(h: float, near: float | None = None) -> float:
        total = column.over_pairs(lambda z2: np.exp(-z2 / 4) - 8**0.5 * np.exp(-z2 / 2), h, near)
        return (total + 8**0.5 * n) / (n * n * h)

    low, high = 1.144 * n**-0.2 * np.array([min(scale, 1) / 50, min(column.sd, 3 * scale)])
    trials = np.geomspace(low, high, min(int(10 * np.log(high / low)), 200))
    scores = np.array([*map(score, trials), np.inf])
    # Ties send the score to -∞ at h = 0, so only a dip counts; with none, the ties have won.
    dips = 1 + np.flatnonzero((scores[1:-1] < scores[:-2]) & (scores[1:-1] <= scores[2:]))
    if not len(dips):
        return _sheather_jones(column)
    best = dips[scores[dips].argmin()]
    ends = trials[best - 1], trials[min(best + 1, len(trials) - 1)]
    options = {"xatol": 1e-6 * ends[0]}
    return float(minimize_scalar(score, bounds=ends, args=(ends[0],), options=options).x)


RULES = {"silverman": _silverman, "scott": _scott, "sj": _sheather_jones, "ucv": _cross_validation}
