"""A KDE on a regular grid, by binning the rows and convolving with an FFT."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxem.core.arguments import whole_number
from jaxem.core.model import Params
from jaxem.models.kde_bounds import image, per_column, read_ranges, tiles
from jaxem.models.kde_sum import reach
from jaxem.models.kernels import Kernel

MOST_POINTS = 2**24

_DEFAULT_SIZE = {1: 1024, 2: 256, 3: 64}
# Linear binning is off by at most Σ (step / h)² / 8 of a Gaussian's peak.
_CELLS_PER_BANDWIDTH = {1: 24, 2: 10, 3: 3}
_POOLS_PER_CELL = 8
_WIDTHS_PER_DOUBLING = 8
_TAIL, _VISIBLE = 1e-6, 1e-4
# Summing this many terms exactly takes a moment, and a cell of an FFT costs about three of them.
_FEW_TERMS, _TERMS_PER_CELL, _MOST_CELLS = 2**21, 3, 2**22
_CHUNK = 2**16


class Grid(NamedTuple):
    """A density on a regular grid: `density[i, j]` is its value at `(axes[0][i], axes[1][j])`."""

    axes: tuple[Float[np.ndarray, " point"], ...]
    density: Float[np.ndarray, "..."]


class _Stops(NamedTuple):
    """Ascending places along one axis, and the grid point to which the value at each is added."""

    places: Float[np.ndarray, " stop"]
    points: Int[np.ndarray, " stop"]

    def cut(self, start: int, stop: int) -> "_Stops":
        return _Stops(self.places[start:stop], self.points[start:stop])


def on_grid(kernel: Kernel, params: Params, size: Any, limits: Any) -> Grid:
    """The density at `size` points per axis between the limits."""
    x, weights, h = params["centres"], params["weights"], params["bandwidth"]
    d = x.shape[1]
    if d not in _DEFAULT_SIZE:
        raise ValueError(f"a grid needs 1 to 3 columns, not {d}; take a marginal, or use log_prob")
    bounds = params.get("bounds", np.tile([-np.inf, np.inf], (d, 1)))
    extent, margin = _extent(x), reach(kernel, params, _VISIBLE)
    ends = _ends(limits, np.c_[extent[0] - margin, extent[1] + margin].clip(*bounds.T[..., None]))
    axes = tuple(np.linspace(a, b, n) for (a, b), n in zip(ends, _sizes(size, d), strict=True))
    stops = list(map(_unfolded, axes, bounds, *tiles(bounds, reach(kernel, params, _TAIL), np)))
    density = np.zeros([len(axis) for axis in axes])
    covariance = h if h.ndim == 2 else np.diag(h**2 * np.ones(d))
    if "widths" not in params:
        _Sum(kernel, covariance, density).add(x, weights, stops, extent)
    elif len(x) * math.prod(len(s.places) for s in stops) <= _FEW_TERMS:
        _Sum(kernel, covariance, density).add_exactly(x, weights, stops, params["widths"])
    else:
        for width, rows, shares in _ladder(params["widths"]):
            _Sum(kernel, covariance * width**2, density).add(x[rows], weights[rows] * shares, stops)
    return Grid(axes, np.maximum(density, 0, out=density))


def bin_linearly(x: np.ndarray, weights: np.ndarray, low: Any, step: Any, shape: Any) -> np.ndarray:
    """Share each row's weight among the corners of its cell, so that its mean stays in place."""
    table = np.zeros(math.prod(shape))
    for start in range(0, len(x), _CHUNK):
        corners: list[tuple[Any, Any]] = [(0, weights[start : start + _CHUNK])]
        for j, size in enumerate(shape):
            place = (x[start : start + _CHUNK, j] - low[j]) * (1 / step[j])
            below = place.astype(np.intp)
            place -= below
            halves = [(cell * size + below, mass, mass * place) for cell, mass in corners]
            corners = [c for i, mass, up in halves for c in ((i, mass - up), (i + 1, up))]
        for cell, mass in corners:
            np.add.at(table, cell, mass)
    return table.reshape(shape)


class _Sum:
    """Adds kernels of one shape into a grid's density."""

    def __init__(self, kernel: Kernel, covariance: np.ndarray, density: np.ndarray) -> None:
        d = len(covariance)
        self.kernel, self.density = kernel, density
        sd = np.sqrt(np.diag(covariance))
        factor = np.linalg.cholesky(covariance / np.outer(sd, sd))
        whitener = np.tril(np.linalg.inv(factor))
        self.whitener = whitener / (sd * kernel.radius(d))
        self.peak = np.diag(self.whitener).prod() / math.exp(kernel.log_volume(d))
        self.reach = sd * kernel.radius(d) * kernel.cutoff(_TAIL)
        self.step = sd / np.linalg.norm(whitener, axis=0) / _CELLS_PER_BANDWIDTH[d]

    def add(
        self, x: np.ndarray, weights: np.ndarray, stops: Sequence[_Stops], extent: Any = None
    ) -> None:
        """Add these rows' kernels, by whichever way is cheaper."""
        if not all(len(s.places) for s in stops):
            return
        low, high = extent or _extent(x)
        first, last = np.array([s.places[[0, -1]] for s in stops]).T
        if (low < first - self.reach).any() or (high > last + self.reach).any():
            is_near = ((x >= first - self.reach) & (x <= last + self.reach)).all(axis=1)
            if is_near.any():
                self.add(x[is_near], weights[is_near], stops)
            return
        pairs = zip(stops, low - self.reach, np.nextafter(high + self.reach, np.inf), strict=True)
        stops = [s.cut(*np.searchsorted(s.places, ends)) for s, *ends in pairs]
        if not all(len(s.places) for s in stops):
            return
        first, last = np.array([s.places[[0, -1]] for s in stops]).T
        ends = np.minimum(low, first), np.maximum(high, last)
        cells = (ends[1] - ends[0] + self.reach) / self.step
        n_cells = math.prod(cells.tolist())
        n_terms = len(x) * math.prod(map(_span, stops, self.reach))
        j = int(np.argmax(cells * [len(s.places) > 1 for s in stops]))
        if n_terms <= max(_FEW_TERMS, _TERMS_PER_CELL * n_cells):
            self.add_exactly(x, weights, stops)
        elif n_cells <= _MOST_CELLS:
            self._add_binned(x, weights, stops, *ends)
        elif (n := len(stops[j].places)) == 1:
            self.add_exactly(x, weights, stops)
        else:
            for half in (stops[j].cut(0, n // 2), stops[j].cut(n // 2, n)):
                self.add(x, weights, [*stops[:j], half, *stops[j + 1 :]], (low, high))

    def add_exactly(
        self, x: np.ndarray, weights: np.ndarray, stops: Sequence[_Stops], widths: Any = 1.0
    ) -> None:
        """Evaluate each kernel at the stops within its reach."""
        d, reaches = len(stops), self.reach * np.max(widths)
        spans, widths = list(map(_span, stops, reaches)), np.broadcast_to(widths, len(x))
        n_rows = max(1, _CHUNK // max(math.prod(spans), 1))
        for start in range(0, len(x), n_rows):
            rows, gaps, flat = slice(start, start + n_rows), [], np.zeros((), np.intp)
            width, weight = (a[rows].reshape(-1, *[1] * d) for a in (widths, weights))
            for j, ((places, points), offsets) in enumerate(zip(stops, _box(spans), strict=True)):
                column = x[rows, j].reshape(width.shape)
                first = np.searchsorted(places, column - reaches[j])
                near = np.minimum(first, len(places) - spans[j]) + offsets
                gaps.append((places[near] - column) / width)
                flat = flat * self.density.shape[j] + points[near]
            values = self._profile(gaps) * (self.peak * weight / width**d)
            np.add.at(self.density.reshape(-1), flat.reshape(-1), values.reshape(-1))

    def _add_binned(
        self, x: np.ndarray, weights: np.ndarray, stops: Sequence[_Stops], low: Any, high: Any
    ) -> None:
        from scipy import fft

        step = self.step
        shape = ((high - low) / step).astype(int) + 6
        low = low - 2 * step
        if len(shape) == 1 and len(x) > 4 * _POOLS_PER_CELL * shape[0]:
            bins = _bin_by_pools(x[:, 0], weights, low[0], step[0], shape[0])
        else:
            bins = bin_linearly(x, weights, low, step, shape)
        half = np.ceil(self.reach / step).astype(int)
        box = self._profile([(i - half[j]) * step[j] for j, i in enumerate(_box(2 * half + 1))])
        # The FFT's convolution is circular, and what wraps around lands in the first `half` cells.
        padded = [fft.next_fast_len(n, real=True) for n in np.maximum(shape, half + 1) + half]
        spectrum = fft.rfftn(bins, padded)
        spectrum *= fft.rfftn(box / (box.sum() * step.prod()), padded)
        values = fft.irfftn(spectrum, padded)
        for j, s in enumerate(stops):
            values = _interpolate(values, (s.places - low[j]) / step[j] + half[j], j)
        np.add.at(self.density, np.ix_(*(s.points for s in stops)), values)

    def _profile(self, gaps: Sequence[np.ndarray]) -> np.ndarray:
        """k(‖W·gap‖), from each column's gaps, which broadcast against each other."""
        z = (sum(w * gap for w, gap in zip(row, gaps, strict=True) if w) for row in self.whitener)
        with np.errstate(over="ignore"):
            return self.kernel.profile(sum(np.square(part) for part in z), np)


def _sizes(size: Any, d: int) -> list[int]:
    size = _DEFAULT_SIZE[d] if size is None else size
    sizes = [whole_number("size", n, 2) for n in (size if np.ndim(size) else [size] * d)]
    if len(sizes) != d:
        raise ValueError(f"size has {len(sizes)} entries, for {d} columns")
    if math.prod(sizes) > MOST_POINTS:
        raise ValueError(f"a grid of size {sizes} has over {MOST_POINTS:,} points; lower the size")
    return sizes


def _ends(limits: Any, usual: np.ndarray) -> np.ndarray:
    """The limits, with the usual one at each open end."""
    if limits is None:
        return usual
    ends = per_column("limits", read_ranges("limits", limits), len(usual))
    ends = np.where(np.isinf(ends), usual, ends)
    if not (ends[:, 0] < ends[:, 1]).all():
        raise ValueError(f"the limits {ends.tolist()} leave no room; give both ends of each")
    return ends


def _unfolded(axis: np.ndarray, bounds: np.ndarray, first: int, count: int) -> _Stops:
    """The images of the grid points that are inside the bounds."""
    low, high = bounds
    points = np.flatnonzero((axis >= low) & (axis <= high))
    places = image(axis[points], np.arange(first, first + count)[:, None], low, high, np).ravel()
    order = np.argsort(places, kind="stable")
    return _Stops(places[order], np.tile(points, count)[order])


def _ladder(widths: np.ndarray) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """A few widths, each with some rows' shares: a row goes to the two nearest its own."""
    place = np.log2(widths) * _WIDTHS_PER_DOUBLING
    for rung in range(math.floor(place.min()), math.ceil(place.max()) + 1):
        shares = 1 - np.abs(place - rung)
        if len(rows := np.flatnonzero(shares > 0)):
            yield 2 ** (rung / _WIDTHS_PER_DOUBLING), rows, shares[rows]


def _bin_by_pools(
    x: np.ndarray, weights: np.ndarray, low: float, step: float, size: int
) -> np.ndarray:
    """`bin_linearly` for one column, in half the work: rows first gather in very narrow pools."""
    pools = np.zeros((size, _POOLS_PER_CELL))
    for start in range(0, len(x), _CHUNK):
        place = x[start : start + _CHUNK] - low
        place *= _POOLS_PER_CELL / step
        np.add.at(pools.reshape(-1), place.astype(np.intp), weights[start : start + _CHUNK])
    middles = np.arange(0.5, _POOLS_PER_CELL) / _POOLS_PER_CELL
    stay, move_up = (np.einsum("cp,p->c", pools, share) for share in (1 - middles, middles))
    return stay + np.roll(move_up, 1)


def _interpolate(values: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    """Lagrange's cubic through the four entries around each fractional place along an axis."""
    below, taps = places.astype(np.intp), range(-1, 3)
    t = (places - below).reshape(-1, *[1] * (values.ndim - axis - 1))
    terms = (
        values.take(below + i, axis) * math.prod((t - j) / (i - j) for j in taps if j != i)
        for i in taps
    )
    return next(terms) + sum(terms)


def _span(stops: _Stops, reach: float) -> int:
    """The most stops that one kernel can cover."""
    ends = np.searchsorted(stops.places, stops.places + 2 * reach, "right")
    return int((ends - np.arange(len(ends))).max(initial=0))


def _box(sizes: Any) -> tuple[np.ndarray, ...]:
    return np.ix_(*map(np.arange, sizes))


def _extent(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest value. NumPy is far slower along the first axis."""
    return np.array([c.min() for c in x.T]), np.array([c.max() for c in x.T])
