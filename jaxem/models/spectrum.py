"""The leading eigenvectors of the data's covariance S, in float64, by the cheapest exact route.

Each route reads the rows piece by piece. They are all in memory at once only where they are few
or the answer is about as large as they are, and S is formed only where it is small.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxem.core.data import Dataset

Each = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""`map`, perhaps on several cores."""

Vectors = Float[np.ndarray, "axis column"]

SPARE_AXES = 10
"""Vectors that an iteration carries beyond those wanted, to converge faster."""

FAINTEST = 1e-9
"""Products square the condition number: an eigenvalue this far below the first keeps six digits."""

NEGLIGIBLE = (64 * 2.0**-52) ** 2
"""The share of the total variance that rounding in the decomposition can account for."""

_LARGEST_SIDE = 4096
_MOST_CELLS_HELD = 2**27
_MOST_BLOCKS = 8
_TOLERANCE = 1e-8
_TIE = 1e-10
# Not a seed that simulated data would use, or the random vectors could lie in its span.
_SEED = 7_304_918_265
_FEWEST_PASSES, _MOST_PASSES = 5, 5000


class Spectrum(NamedTuple):
    """Principal axes, with variances whose divisor is the total weight.

    Attributes:
        mean: The weighted mean.
        variances: The variance along each axis, largest first.
        axes: Orthonormal rows.
        rest: The total variance in all other directions.
        columns: The variance of each column.
    """

    mean: Float[np.ndarray, " column"]
    variances: Float[np.ndarray, " axis"]
    axes: Vectors
    rest: float
    columns: Float[np.ndarray, " column"]

    def leading(self, n: int | float) -> "Spectrum":
        """The first `n` axes, or if `n` is a float the fewest that hold that share."""
        if isinstance(n, float):
            n = count_for(n, self.variances / self.columns.sum())
        rest = self.rest + self.variances[n:].sum()
        return self._replace(variances=self.variances[:n], axes=self.axes[:n], rest=rest)

    def definite(self, is_null: np.ndarray) -> "Spectrum":
        """With arbitrary axes chosen by their span alone, and not by rounding or row order.

        Those are the axes of equal variance, and the null ones, which lie beyond the data's rank.
        """
        axes, variances = self.axes.copy(), self.variances
        real, rng = np.flatnonzero(~is_null), np.random.default_rng(_SEED)
        ends = 1 + np.flatnonzero(variances[real[1:]] < (1 - _TIE) * variances[real[:-1]])
        for tied in (group for group in np.split(real, ends) if len(group) > 1):
            guides = rng.normal(size=axes[tied].shape)
            axes[tied] = _orthonormal(guides @ axes[tied].T) @ axes[tied]
        if is_null.any():
            axes[is_null] = _orthonormal(rng.normal(size=axes[is_null].shape), axes[real])
        return self._replace(axes=axes)


def count_for(share: float, ratios: np.ndarray) -> int:
    """How many of the ratios it takes to reach `share`, rounding aside; all, if they do not."""
    return min(int(np.cumsum(ratios).searchsorted(share - 1e-12)) + 1, len(ratios))


def in_turn(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`map` on one core."""
    return [function(item) for item in items]


class Rows:
    """The matrix A of centred rows times the roots of their weights, so that S = AᵀA / n.

    Until `centre` is called, the rows are centred on the summary's mean, which may be a sample's.
    Columns are divided by any `scale`, and any `removed` axes are projected out. For the sake of
    starts, a missing cell is put at the mean, and its column is stretched to keep the variance.
    """

    def __init__(self, data: Dataset, each: Each = in_turn, scale: Any = None) -> None:
        self.data, self.each, self.mean = data, each, data.summary.mean
        if data.missing:
            seen = sum(piece.counts @ ~np.isnan(piece.x) for piece in data.pieces())
            seen = np.where(seen > 0, seen / data.total_weight, 1)
            scale = np.sqrt(seen) * (1 if scale is None else scale)
        self.scale, self.columns = scale, np.full(data.n_columns, np.nan)
        self.removed: list[Vectors] = []
        self._held: np.ndarray | None = None

    def of(self, piece: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """One piece of A, and the factor that each of its rows was given."""
        rows = np.subtract(piece.x, self.mean, dtype=np.float64)
        if self.data.missing:
            rows[np.isnan(rows)] = 0
        if self.scale is not None:
            rows /= self.scale
        for axes in self.removed:
            rows -= (rows @ axes.T) @ axes
        roots = np.sqrt(piece.counts)
        if piece.weights is not None:
            rows *= roots[:, None]
        return rows, roots

    def total(self, term: Callable[..., np.ndarray], n_rows: int = 32) -> np.ndarray:
        """`term(rows, roots)` summed in a fixed order over pieces of at least `n_rows`, over n."""
        n_rows = max(2**17 // self.data.n_columns, n_rows)
        at_once = int(np.clip(2**23 // (n_rows * self.data.n_columns), 2, 32))
        pieces, total = self.data.pieces(n_rows), 0
        while some := list(itertools.islice(pieces, at_once)):
            total = sum(self.each(lambda piece: term(*self.of(piece)), some), total)
        return np.asarray(total) / self.data.total_weight

    def centre(self) -> None:
        """Find the exact mean, and each column's variance."""
        for _ in range(2):
            sums = self.total(lambda a, r: np.stack([r @ a, np.einsum("ij,ij->j", a, a)]))
            if self._move(*sums):
                break

    def _move(self, shift: np.ndarray, squares: np.ndarray) -> bool:
        """Centre on the true mean. False if that was so far off that the sums have lost digits."""
        before, self.columns = self.mean, np.maximum(squares - shift**2, 0)
        self.mean = before + shift * (1 if self.scale is None else self.scale)
        return bool(((shift**2 <= 16 * self.columns) | (self.mean == before)).all())

    def covariance(self) -> Float[np.ndarray, "column column"]:
        """S, in a pass that also centres the rows."""
        for _ in range(2):
            sums = self.total(
                lambda a, r: np.vstack([a.T @ a, r @ a]), min(4 * len(self.mean), 2048)
            )
            if self._move(sums[-1], sums.diagonal()):
                break
        return sums[:-1] - np.outer(sums[-1], sums[-1])

    def hold(self) -> None:
        """Keep wide rows in memory, if they are few, for the products that follow `centre`."""
        if len(self.data) <= min(self.data.n_columns, _MOST_CELLS_HELD // self.data.n_columns):
            self._held = self.root()

    def times_covariance(self, vectors: Vectors) -> Vectors:
        """VS."""
        if self._held is not None:
            return (vectors @ self._held.T / self.data.total_weight) @ self._held
        return self.total(lambda a, _: (vectors @ a.T) @ a, 4 * len(vectors))

    def root(self) -> Float[np.ndarray, "row column"]:
        """An R with RᵀR = AᵀA, and no more rows than columns: A itself, or its QR triangle."""
        n_rows, n_columns = len(self.data), self.data.n_columns
        if n_rows <= n_columns:
            return np.vstack(self.each(lambda p: self.of(p)[0], list(self.data.pieces())))
        triangle: Any = np.empty((0, n_columns))
        for piece in self.data.pieces(max(2**16 // n_columns, 4 * n_columns)):
            triangle = np.linalg.qr(np.vstack([triangle, self.of(piece)[0]]), mode="r")
        return triangle


def decompose(rows: Rows, n: int | float) -> Spectrum:
    """`n` principal axes, or if `n` is a float those that hold that share of the variance."""
    data = rows.data
    side = min(len(data), data.n_columns)
    is_small = side <= _LARGEST_SIDE and (
        side == data.n_columns or len(data) * data.n_columns <= _MOST_CELLS_HELD
    )
    is_share = isinstance(n, float)
    count = (side if is_small else SPARE_AXES) if is_share else int(n)
    while (block := count + SPARE_AXES) * _MOST_BLOCKS < side:
        # Per cell, a pass costs about 4·block + 100 operations, and the direct route this many.
        direct = side * (1 + 6 * side / max(len(data), data.n_columns))
        n_passes = int(direct / (4 * block + 100)) if is_small else _MOST_PASSES
        found = _by_krylov(rows, count, n_passes) if n_passes >= _FEWEST_PASSES else None
        if found is None and not is_small:
            raise ArithmeticError(
                f"the components did not settle in {n_passes} passes; ask for more"
            )
        if found is None or (is_small and _is_faint(found, side)):
            break
        if _is_faint(found, side):
            found = _by_deflation(rows, found)
        if not is_share or found.variances.sum() >= n * found.columns.sum():
            return found.leading(n)
        count *= 2
    return _directly(rows, n)


def _directly(rows: Rows, n: int | float) -> Spectrum:
    """From the smaller of AᵀA and AAᵀ; or from an SVD, if that would lose a wanted digit."""
    side, root = min(len(rows.data), rows.data.n_columns), None
    count, weight = side if isinstance(n, float) else n, rows.data.total_weight
    if side == rows.data.n_columns:
        found = _spectrum(rows, *leading_eigenpairs(rows.covariance(), count)).leading(n)
    else:
        rows.centre()
        root = rows.root()
        parts = rows.each(lambda part: part @ part.T, np.array_split(root, 4, axis=1))
        found = _spectrum(rows, *leading_eigenpairs(sum(parts) / weight, count)).leading(n)
    if _is_faint(found, side):
        if root is None:
            rows.centre()
            root = rows.root()
        _, sizes, axes = np.linalg.svd(root, full_matrices=False)
        return Spectrum(rows.mean, sizes**2 / weight, axes, 0.0, rows.columns).leading(n)
    if root is None:
        return found
    return found._replace(axes=(found.axes / np.sqrt(weight * found.variances)[:, None]) @ root)


def leading_eigenpairs(matrix: Any, n: int) -> tuple[np.ndarray, Vectors]:
    """The `n` largest eigenvalues of a symmetric matrix, and their eigenvectors as rows."""
    from scipy.linalg import eigh

    size = len(matrix)
    if 8 * n < size:
        values, vectors = eigh(matrix, subset_by_index=(size - n, size - 1), check_finite=False)
        if len(values) == n:  # LAPACK can return too few where the last of them ties.
            return values[::-1], vectors.T[::-1]
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:n], vectors.T[::-1][:n]


def _by_krylov(rows: Rows, n: int, n_passes: int) -> Spectrum | None:
    """Block Lanczos with restarts, which stores only vectors. None if the passes run out."""
    rows.centre()
    size, n_columns = n + SPARE_AXES, rows.data.n_columns
    basis = images = np.empty((0, n_columns))
    new = np.random.default_rng(_SEED).normal(size=(size, n_columns))
    for _ in range(n_passes):
        new = _orthonormal(new, basis)
        basis, images = np.vstack([basis, new]), np.vstack([images, rows.times_covariance(new)])
        values, turn = leading_eigenpairs(basis @ images.T, min(len(basis), 3 * size))
        axes = turn[:size] @ basis
        new = turn[:size] @ images - values[:size, None] * axes
        errors = np.linalg.norm(new[:n] / values[0], axis=1)
        if (errors <= _TOLERANCE * values[:n] / values[0] + 1e-14).all():
            return _spectrum(rows, values[:n], axes[:n])
        if len(basis) >= _MOST_BLOCKS * size:
            basis, images = turn @ basis, turn @ images
    return None


def _by_deflation(rows: Rows, found: Spectrum) -> Spectrum:
    """Take the strong axes out of the rows, and find the faint ones again in what is left."""
    strong = found.leading(int((found.variances > FAINTEST**0.5 * found.variances[0]).sum()))
    n_faint, left = len(found.axes) - len(strong.axes), copy.copy(rows)
    left.removed = [*rows.removed, strong.axes]
    left.centre()
    if not n_faint or left.columns.sum() <= NEGLIGIBLE * found.columns.sum():
        variances = np.r_[strong.variances, np.zeros(n_faint)]
        return found._replace(variances=variances, rest=left.columns.sum())
    faint = decompose(left, n_faint)
    variances, axes = np.r_[strong.variances, faint.variances], np.r_[strong.axes, faint.axes]
    return found._replace(variances=variances, axes=axes, rest=faint.rest)


def _spectrum(rows: Rows, variances: np.ndarray, axes: Vectors) -> Spectrum:
    variances, is_all = np.maximum(variances, 0), len(variances) == rows.data.n_columns
    rest = 0.0 if is_all else max(rows.columns.sum() - variances.sum(), 0.0)
    return Spectrum(rows.mean, variances, axes, rest, rows.columns)


def _orthonormal(vectors: Vectors, beside: Vectors | None = None) -> Vectors:
    """An orthonormal basis for the vectors' part off `beside`. Projecting twice is enough."""
    if beside is None:
        return np.linalg.qr(vectors.T)[0].T
    for _ in range(2):
        vectors = _orthonormal(vectors - (vectors @ beside.T) @ beside)
    return vectors


def _is_faint(found: Spectrum, side: int) -> bool:
    """Whether a variance, or what is left beyond them, is too small for products to find."""
    least = min(found.variances[-1], found.rest if len(found.variances) < side else np.inf)
    return bool(least <= FAINTEST * found.variances[0])
