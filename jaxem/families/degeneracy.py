"""Tell a sound fit from one that owes its likelihood to a collapse of a component's scale."""

from typing import Any

import numpy as np

from jaxem.core.collapse import onto_rows
from jaxem.core.convert import column_name
from jaxem.core.data import Dataset

_THIN = 1e-4
_APART = 8.0
_BY_CHANCE = " that happen to lie close together"


def collapses(width: np.ndarray, rows: np.ndarray, fewest: int) -> dict[int, str]:
    """Components with too few rows, or with few rows and far thinner than the others.

    Args:
        width: A standard deviation or its like, as components by columns.
        rows: The number of rows in each component.
        fewest: The fewest rows that a component cannot fit exactly.
    """
    if len(width) == 1:
        return {}
    typical = rows @ width / rows.sum()
    found = {}
    for k, n in enumerate(rows):
        ratio = (width[k] / typical).min()
        if n < fewest - 0.01 or (n < 2 * fewest and ratio < 0.5):
            found[k] = onto_rows(n)
        elif n < 10 * fewest and ratio < (0.1 if n < 5 * fewest else 0.01):
            found[k] = onto_rows(n) + _BY_CHANCE
    return found


def ties(on_floor: Any, deviation: np.ndarray, data: Dataset) -> dict[int, str]:
    """Components at the floor, or well inside the rounding step, in a column that varies.

    Both arrays hold components by columns, and `deviation` is in the data's units.
    """
    summary = data.summary
    is_tied = (on_floor | (deviation < summary.step / 5)) & (summary.variance > 0)
    is_tied &= on_floor | (summary.variance > (summary.step / 5) ** 2)
    return {
        int(k): f"has collapsed onto tied values of {column_name(data.names, int(j))}"
        for k, j in np.argwhere(is_tied)[::-1]
    }


def gaussian_collapses(
    code: str,
    mean: np.ndarray,
    covariance: np.ndarray,
    floors: np.ndarray,
    rows: np.ndarray,
    data: Dataset,
) -> dict[int, str]:
    """How each degenerate Gaussian has collapsed.

    A component is degenerate if it has too few rows for a covariance of its own; if it is at the
    floor, or well inside the rounding step, in a direction in which the data varies; or if it is
    both small and far thinner than the others, which chance alignments are.
    """
    summary, n_columns, is_diagonal = data.summary, data.n_columns, code[2] == "I"
    if len(mean) == 1:
        return {}
    unit = floors if is_diagonal else np.sqrt(np.outer(floors, floors))
    own = covariance / unit
    whole = (summary.variance if is_diagonal else summary.covariance) / unit
    whole = whole + (1 if is_diagonal else np.eye(n_columns))
    whole = np.full(n_columns, whole.mean()) if code[1] == "I" else whole
    variance = covariance if is_diagonal else np.diagonal(covariance, axis1=1, axis2=2)

    def spectrum(matrices: np.ndarray) -> np.ndarray:
        return matrices if is_diagonal else np.linalg.eigvalsh(matrices)

    def least_ratio(k: int, reference: np.ndarray) -> float:
        if is_diagonal:
            return float((own[k] / reference).min())
        return 1 / float(np.linalg.eigvals(np.linalg.solve(own[k], reference)).real.max())

    def is_apart(k: int) -> bool:
        gaps = np.delete((mean - mean[k]) / np.sqrt(floors), k, axis=0)
        pairs = np.delete(own + own[k], k, axis=0)
        pulls = gaps / pairs if is_diagonal else np.linalg.solve(pairs, gaps[..., None])[..., 0]
        return bool(((gaps * pulls).sum(axis=1) > _APART**2 / 2).all())

    on_floor = (spectrum(own) < 1.5).sum(axis=1) > (spectrum(whole) < 2.5).sum()
    tied = ties(False, np.sqrt(variance), data)
    fewest = 0 if "V" not in code else 2 if is_diagonal else n_columns + 1
    pooled = np.tensordot(rows / rows.sum(), own, 1)
    found = {}
    for k, n in enumerate(rows):
        if n < fewest - 0.01 or (n < 2 * fewest and not is_apart(k)):
            found[k] = onto_rows(n)
        elif k in tied:
            found[k] = tied[k]
        elif on_floor[k]:
            found[k] = "has collapsed onto tied or collinear rows, and its variance is at the floor"
        elif n < 10 * fewest and least_ratio(k, whole) < _THIN > least_ratio(k, pooled) / 100:
            found[k] = onto_rows(n) + _BY_CHANCE
    return found


def redundant_columns(data: Dataset, floor: float, collinear: bool) -> list[str]:
    """Name the columns that are constant, and those that others determine."""
    summary = data.summary
    is_constant = summary.variance == 0
    notes = [f"{column_name(data.names, int(j))} is constant" for j in np.flatnonzero(is_constant)]
    varying = np.flatnonzero(~is_constant)
    if collinear and len(varying) > 1:
        # Missing cells hide an exact relation, so only complete rows count.
        residuals = summary.residuals[:, varying]
        residuals = residuals[(residuals != 0).all(axis=1)] if data.missing else residuals
        residuals = (
            residuals - residuals.mean(axis=0) if data.missing and len(residuals) else residuals
        )
        scaled = residuals / summary.spread[varying]
        values, vectors = np.linalg.eigh(scaled.T @ scaled)
        involved = varying[(vectors[:, values < floor] ** 2).sum(axis=1) > 1e-6]
        if len(involved) and len(residuals) > 1:
            names = ", ".join(column_name(data.names, int(j)) for j in involved)
            notes.append(f"{names} are collinear")
    return [f"{note}, so the floor sets the variance there" for note in notes]
