"""Covariances as scikit-learn lays them out, which keeps no copies of a shared value."""

import contextlib
from typing import Any

import numpy as np

from jaxem.core.constraints import positive_definite
from jaxem.sklearn.base import read_array


def is_diagonal(kind: str) -> bool:
    """Whether only variances are kept."""
    return kind in ("diag", "spherical")


def key(kind: str) -> str:
    """The name of the covariances among jaxem's parameters."""
    return "variance" if is_diagonal(kind) else "covariance"


def compact(kind: str, stack: np.ndarray) -> np.ndarray:
    """From jaxem's K×D×D or K×D to scikit-learn's layout."""
    return stack[0] if kind == "tied" else stack[:, 0] if kind == "spherical" else stack


def expanded(kind: str, value: Any, n_components: int, n_columns: int) -> np.ndarray:
    """From scikit-learn's layout to jaxem's."""
    if kind == "tied":
        return np.repeat(np.asarray(value)[None], n_components, axis=0)
    return np.repeat(np.asarray(value)[:, None], n_columns, 1) if kind == "spherical" else value


def read_stack(name: str, value: Any, kind: str, n_components: int, n_columns: int) -> np.ndarray:
    """Positive definite matrices in scikit-learn's layout, checked and expanded."""
    k, d = n_components, n_columns
    shape = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[kind]
    return expanded(kind, read_positive(name, value, kind, shape), k, d)


def read_positive(name: str, value: Any, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Variances or matrices that have an inverse."""
    array = read_array(name, value, shape)
    if is_diagonal(kind):
        if (array <= 0).any():
            raise ValueError(f"{name} must be positive, but holds {array.min():g}")
        return array
    if positive_definite().holds(array):  # That allows for rounding, so the factor decides.
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(array)
            return array
    raise ValueError(f"{name} must be symmetric and positive definite")


def inverse(kind: str, stack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each matrix's inverse, and the upper triangular U for which that is UUᵀ."""
    if is_diagonal(kind):
        return 1 / stack, stack**-0.5
    upper = np.triu(np.linalg.inv(np.linalg.cholesky(stack).mT))
    return upper @ upper.mT, upper
