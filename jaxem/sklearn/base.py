"""What every estimator shares: scikit-learn's conventions for input, seeds and warnings."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxem.core.arguments import whole_number
from jaxem.core.convert import to_matrix
from jaxem.core.data import Dataset
from jaxem.core.frames import is_frame
from jaxem.core.model import LatentVariableModel
from jaxem.core.reading import assemble
from jaxem.engine.verdict import Status
from jaxem.fitting import errors
from jaxem.fitting.density import Density
from jaxem.fitting.fit import fit, warn_about
from jaxem.fitting.result import Fit

D = TypeVar("D", bound=Density)
Weights = np.ndarray | None


class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A filter for either library's warning catches this one."""


class Adapter(BaseEstimator):
    """An estimator around a `jaxem.Fit`.

    Attributes:
        fit_: The fit, for everything that scikit-learn has no name for.
    """

    fit_: Fit
    _allows_nan = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_nan
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def _read(self, X: Any, *, reset: bool, **options: Any) -> np.ndarray:
        """The rows as floats, uncopied where possible. jaxem's own pass finds NaN and infinity."""
        if np.ma.isMaskedArray(X):  # scikit-learn would drop the mask and use the cells under it.
            X = np.ma.filled(X.astype(np.result_type(X, np.float32)), np.nan)
        options |= {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        try:
            return validate_data(self, X, reset=reset, **options)
        except ValueError:
            if is_frame(X):
                to_matrix(X)  # If text is the cause, this error names the column.
            raise

    def _fit(self, model: LatentVariableModel, X: Any, weights: Any, **options: Any) -> Fit:
        """`jaxem.fit`, with its warnings left for `_keep` to give."""
        if hasattr(self, "feature_names_in_") and not is_frame(X):  # For messages and summaries.
            names = tuple(self.feature_names_in_)
            X, weights = dataclasses.replace(assemble(X, weights=weights), names=names), None
        progress = bool(getattr(self, "verbose", False))
        return fit(model, X, weights=weights, progress=progress, warn=False, **options)

    def _keep(self, result: Fit, *, is_unfinished: bool) -> None:
        """Store the fit, and warn if it is unfinished or degenerate."""
        self.fit_ = result
        if getattr(self, "verbose", False):
            print(result)
        if is_unfinished:
            message = (
                f"{type(self).__name__} did not converge in {result.n_iter} iterations; raise "
                "max_iter or tol"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if result.degenerate:
            warn_about(dataclasses.replace(result, status=Status.CONVERGED))

    def _density(self) -> Density:
        """The model at the fitted attributes."""
        check_is_fitted(self)
        return self.fit_

    def _query(self, X: Any) -> tuple[Density, Any]:
        """The density and the rows to evaluate it on, in the finer of their two precisions."""
        density = self._density()
        X = self._read(X, reset=False)
        if isinstance(X, np.ndarray) and X.dtype.itemsize > density.dtype.itemsize:
            density = dataclasses.replace(density, dtype=X.dtype)
        return density, X

    def _warn_of_unused(self, **defaults: Any) -> None:
        """These arguments only tune scikit-learn's route to a result, and jaxem has its own."""
        for name, default in defaults.items():
            if (value := getattr(self, name)) != default:
                message = f"{name}={value!r} has no effect on how jaxem fits; leave it out"
                warnings.warn(message, UserWarning, stacklevel=3)


def read_weights(sample_weight: Any, n_rows: int) -> Weights:
    """One weight per row. A single number stands for all."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row, so there is no data")
    return weights


def read_array(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of an argument, as finite numbers in this shape."""
    array = np.array(value, np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but needs {shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    return array


def read_n_init(n_init: Any) -> int | None:
    """The number of starts. None lets jaxem choose."""
    return None if isinstance(n_init, str) and n_init == "auto" else whole_number("n_init", n_init)


def read_seed(random_state: Any) -> int:
    """An integer is the seed itself. A generator, or NumPy's global one for None, draws one."""
    if isinstance(random_state, int | np.integer):
        return whole_number("random_state", random_state, 0)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    return int(check_random_state(random_state).randint(2**31 - 1))


def count_groups(name: str, wanted: int, X: np.ndarray, weights: Weights) -> int:
    """How many of the groups wanted can have a distinct row each. It warns if not all can."""
    if len(X) < whole_number(name, wanted):
        raise ValueError(f"n_samples={len(X)} is fewer than {name}={wanted}; ask for fewer")
    rows = X if weights is None or weights.all() else X[weights > 0]
    found = min(Dataset(rows, rows.dtype).count_distinct(enough=wanted), wanted)
    if found < wanted:
        message = (
            f"X has only {found} distinct rows, so each gets one of the {name}={wanted} whatever "
            "the start, and the others stay empty"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return found


def average(scores: np.ndarray, sample_weight: Any) -> tuple[float, float]:
    """The mean score of the rows that count, and the number of observations."""
    if (weights := read_weights(sample_weight, len(scores))) is None:
        return float(scores.mean(dtype=np.float64)), len(scores)
    total = float(weights.sum())
    return float(np.where(weights > 0, scores, 0) @ weights) / total, total


def best_of(fits: Iterable[Fit]) -> Fit:
    """A sound fit beats a degenerate one, as in jaxem's own search."""
    return max(fits, key=lambda one: (not one.degenerate, one.objective))


def renumbered(result: D, order: np.ndarray) -> D:
    """A mixture whose components are these of the old ones."""
    params = {name: value[order] for name, value in result.params.items()}
    model = result.model.replace(n_components=len(order))
    return dataclasses.replace(result, model=model, params=params)


def edited(result: D, **shown: Any) -> D:
    """The fit with any parameter that a user has changed through its attribute.

    An attribute may be float32 where θ is float64, so one that is unchanged is not read back.
    """
    changed = {}
    for name, given in shown.items():
        own, value = result.params[name], np.asarray(given)
        if value.dtype.kind != "f" or not np.array_equal(value, own.astype(value.dtype)):
            changed[name] = read_array(f"the fitted {name}", value, own.shape)
    return dataclasses.replace(result, params=result.params | changed) if changed else result
