"""The rows in a form that does not depend on their order, offset or scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxem.core.arguments import one_of
from jaxem.core.data import Dataset
from jaxem.core.reading import read
from jaxem.hierarchy.tree import Tree

Points = Float[np.ndarray, "row column"]
Merges = Float[np.ndarray, "merge 4"]

METRICS = ("euclidean", "cityblock", "chebyshev", "cosine")


def read_rows(data: Any, metric: str, most_rows: int) -> Dataset:
    """The data, if a tree can be built on it."""
    one_of("metric", metric, METRICS)
    rows = read(data)
    if len(rows) > most_rows:
        raise ValueError(
            f"{len(rows):,} rows are more than the limit of {most_rows:,}, since the time grows as "
            "N²; cluster a sample, or the centres that KMeans finds"
        )
    if rows.missing and (cell := rows.locate(np.isnan)):
        raise ValueError(
            f"{cell[0]} is NaN in row {cell[1]}, so that row has no distances; drop the row or "
            "fill the cell"
        )
    return rows


def grow(rows: Dataset, metric: str, method: str, merges_of: Callable[[Points], Merges]) -> Tree:
    """The tree that `merges_of` builds, with ties broken by the rows' values, not their places."""
    if len(rows) == 1:
        return Tree(np.empty((0, 4)), method)
    x = np.concatenate([piece.x for piece in rows.pieces()], dtype=np.float64)
    points, unit = _directions(x) if metric == "cosine" else _rescaled(x)
    order = _canonical_order(x)
    merges = merges_of(points[order])
    names = np.r_[order, len(order) + np.arange(len(merges))]
    merges[:, :2] = np.sort(names[merges[:, :2].astype(int)], axis=1)
    # Rounding can leave a merge a hair below one that it ties with.
    merges[:, 2] = unit * np.maximum.accumulate(np.maximum(merges[:, 2], 0))
    return Tree(merges, method)


def _canonical_order(x: Points) -> np.ndarray:
    """The rows sorted by value, then shuffled in a fixed way.

    In sorted order neighbours are adjacent, which slows the searches for them.
    """
    return np.lexsort(x.T[::-1])[np.random.default_rng(0).permutation(len(x))]


def _rescaled(x: Points) -> tuple[Points, float]:
    """Centred on values of the data and divided by a power of two, so that exact ties stay so."""
    x = x - np.quantile(x, 0.5, axis=0, method="lower")
    unit = float(np.ldexp(1.0, np.frexp(np.abs(x).max())[1]))
    return x / unit, unit


def _directions(x: Points) -> tuple[Points, float]:
    sizes = np.abs(x).max(axis=1, keepdims=True)
    if not sizes.all():
        raise ValueError(
            f"row {sizes.argmin()} is all zeros, so it has no cosine distances; drop the row"
        )
    return x / sizes, 1.0
