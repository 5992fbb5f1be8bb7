"""A model together with its parameters, ready to score, label and draw rows."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxem.core.arguments import whole_number
from jaxem.core.batch import Batch
from jaxem.core.convert import Names, check_unambiguous
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, random_key
from jaxem.core.names import find_columns, pick
from jaxem.core.outline import inspected, opened
from jaxem.core.precision import allow_float64
from jaxem.core.reading import read
from jaxem.core.sequences import join
from jaxem.engine.blocks import round_up
from jaxem.engine.mapping import Flat, map_rows
from jaxem.engine.reduction import Term, compiled
from jaxem.engine.threads import own_the_cores, parallel_map
from jaxem.fitting.portable import Portable

SAFE_IN_FLOAT32 = 1e14
"""A size, or a ratio of sizes, whose square float32 can still hold with room to spare."""

_MOST_BYTES_PLACED = 2**16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Density(Portable):
    """A model at given parameters. Every method takes data as `fit` does, and returns NumPy arrays.

    Attributes:
        model: The model, with its floors and priors scaled to the data.
        params: θ, as natural values in the data's units.
        names: The column names, if the data was a data frame.
        dtype: The precision in which rows are processed.
        origin: The point on which rows are centred first.
    """

    model: LatentVariableModel
    params: Params
    names: Names
    dtype: np.dtype
    origin: np.ndarray

    @property
    def n_columns(self) -> int:
        """The number of columns."""
        return len(self.origin)

    def log_prob(self, data: Any, *, lengths: Any = None) -> np.ndarray:
        """The log density of each row."""
        return self._rows(_log_prob, self._read(data, lengths))

    def predict(self, data: Any, *, lengths: Any = None) -> np.ndarray:
        """The mode of each row's latent variable, which in a mixture is its component."""
        return self._possible(*self._rows(modes, self._read(data, lengths), _flagged))

    def posterior(self, data: Any, *, lengths: Any = None) -> Any:
        """N×K probabilities for a discrete latent variable, and otherwise the `Posterior`."""
        return self._possible(*self._rows(_posterior, self._read(data, lengths), _flagged))

    def transform(self, data: Any, *, lengths: Any = None) -> np.ndarray:
        """Each row in the model's own coordinates."""
        return self._rows(_transform, self._read(data, lengths))

    def inverse_transform(self, z: Any) -> np.ndarray:
        """The rows that points in the model's own coordinates stand for."""
        points = read(z)
        if cell := points.missing and points.locate(np.isnan):
            raise ValueError(f"{cell[0]} is NaN in row {cell[1]}; give every coordinate")
        with own_the_cores():
            rows = self.model.inverse_transform(self.params, np.asarray(points.x, np.float64))
        return np.array(rows, np.result_type(self.dtype, points.dtype))

    def grid(self, size: Any = None, *, limits: Any = None) -> Any:
        """A KDE's density on a regular grid of `size` points per axis, within `limits`."""
        return self.model.grid(self.params, size, limits)

    def filter(self, data: Any, *, lengths: Any = None) -> np.ndarray:
        """N×K probabilities of each step's state, given its sequence up to that step."""
        probs = self._rows(_filter, self._read(data, lengths))
        return self._possible(probs, ~np.isnan(probs[:, 0]))

    def forecast(self, data: Any, steps: int = 1) -> list["Density"]:
        """The distribution of each of the `steps` rows that follow one sequence.

        Each is a mixture whose `params["weights"]` are the probabilities of the states.
        """
        steps = whole_number("steps", steps)
        data, lengths = join(self.model, data, None)
        if np.size(lengths) > 1:
            raise ValueError(f"forecast takes one sequence, not {np.size(lengths)}")
        with own_the_cores():
            model, ahead = self.model.forecast(self.params, self.filter(data)[-1], steps)
        kept = np.arange(self.n_columns)
        return [self._derived(model, params, kept) for params in jax.device_get(list(ahead))]

    def impute(self, data: Any, *, lengths: Any = None, return_variance: bool = False) -> Any:
        """The data with each NaN replaced by its conditional mean, and optionally the variances."""
        data, lengths = join(self.model, data, lengths)
        rows = self._read(data, lengths).loaded()
        mean, variance = self._rows(_impute, rows)
        is_missing = np.isnan(rows.x)
        filled = np.where(is_missing, mean, rows.x).astype(np.result_type(rows.x, self.dtype))
        variance = np.where(is_missing, variance, 0).astype(filled.dtype)
        if not callable(data) and np.ndim(data) == 1:
            filled, variance = filled[:, 0], variance[:, 0]
        return (filled, variance) if return_variance else filled

    def sample(self, n: int = 1, *, seed: Any = None) -> np.ndarray:
        """`n` independent rows, in no particular order of components."""
        n = whole_number("n", n, 0)
        rng, size = np.random.default_rng(seed), self._rows_in_a_draw(n)

        def draw(key: jax.Array) -> np.ndarray:
            rows = np.asarray(compiled(_sample, size)(arguments, key))
            return rows.astype(self.dtype, copy=False) if rows.dtype.kind == "f" else rows

        with own_the_cores(is_brief=n <= size):
            keys, arguments = [random_key(rng) for _ in range(0, n or 1, size)], self._arguments()
            return np.concatenate(parallel_map(draw, keys))[:n]

    def _rows_in_a_draw(self, n: int) -> int:
        """One of a few sizes, which saves compiling for each n. A sequence is drawn whole."""
        if not self.model.sequential:  # Pieces stay in cache, yet are worth reading θ for.
            n_numbers = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
            n = min(n, max(2**15, n_numbers) // self.n_columns)
        return round_up(max(n, 1024), steps=4 if self.model.sequential else 1)

    def marginal(self, columns: Sequence[int | str] | int | str) -> "Density":
        """The distribution of some columns alone, given by position or by name."""
        kept = np.array(find_columns(columns, self.names, self.n_columns))
        return self._derived(*self.model.marginal(self.params, kept), kept)

    def conditional(self, given: Mapping[int | str, float]) -> "Density":
        """The distribution of the other columns, given a value for each of these."""
        row, known = (
            np.full(self.n_columns, np.nan),
            find_columns(list(given), self.names, self.n_columns),
        )
        row[known] = list(given.values())
        if not np.isfinite(row[known]).all():
            raise ValueError(f"the given values must be finite: {dict(given)}")
        if len(known) == self.n_columns:
            raise ValueError("every column is given, so none is left to describe")
        return self._derived(
            *self.model.conditional(self.params, row), np.flatnonzero(np.isnan(row))
        )

    def _derived(self, model: LatentVariableModel, params: Params, kept: np.ndarray) -> "Density":
        return Density(model, params, pick(self.names, kept), self.dtype, self.origin[kept])

    def _read(self, data: Any, lengths: Any = None) -> Dataset:
        def names_of(first: Any) -> Names:
            check_unambiguous(first, self.names)
            return self.names

        with allow_float64():
            rows = opened(self.model, data, names_of, lengths, dtype=self.dtype)
            if rows.n_columns != self.n_columns:
                hint = "; a 1-D array is one column, so pass one row as [row]"
                raise ValueError(
                    f"the fit has {self.n_columns} columns, but this data has {rows.n_columns}"
                    + hint * (rows.n_columns == 1)
                )
            rows = inspected(rows, [self.model])
        if rows.largest > SAFE_IN_FLOAT32:
            rows = dataclasses.replace(rows, dtype=np.dtype(np.float64))
        return rows

    def _rows(self, term: Term, rows: Dataset, keep: Any = None) -> Any:
        with own_the_cores(is_brief=len(rows) * self._width < 2**16):
            return map_rows(term, self._arguments(), rows, self.origin, self._width, keep=keep)

    def _arguments(self) -> Flat:
        """The model and θ. Placing them is much of a call on a few rows, so a small θ stays placed.

        Its bytes show whether the user has since written to it.
        """
        if not self._is_small:
            return Flat.of((self.model, self.params))
        content = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.params)]
        kept = vars(self).get("_placed")
        if kept is None or kept[0] != content:
            with jax.ensure_compile_time_eval():
                placed = jax.device_put(Flat.of((self.model, self.params)))
            kept = vars(self)["_placed"] = content, placed
        return kept[1]

    @functools.cached_property
    def _is_small(self) -> bool:
        leaves = jax.tree.leaves((self.model, self.params))
        return sum(getattr(leaf, "nbytes", 0) for leaf in leaves) <= _MOST_BYTES_PLACED

    @functools.cached_property
    def _width(self) -> int:
        return self.model.width(self.params, self.n_columns)

    @staticmethod
    def _possible(result: Any, is_possible: np.ndarray) -> Any:
        if not is_possible.all():
            raise ValueError(
                f"row {is_possible.argmin()} has probability 0 under the fit, so no posterior"
            )
        return result


def _log_prob(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return model.log_prob(params, batch)


def modes(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    """Each row's most probable latent value, and its evidence."""
    q = model.assign(params, batch)
    return q.mode(), q.log_evidence


def _flagged(found: tuple[Any, np.ndarray]) -> tuple[Any, np.ndarray]:
    """Of each row's evidence, only whether the row is possible."""
    return found[0], found[1] > -np.inf


def _posterior(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    q = model.assign(params, batch)
    return getattr(q, "probs", q), q.log_evidence


def _transform(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return model.transform(params, batch)


def _filter(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return model.filter(params, batch)


def _impute(model: LatentVariableModel, params: Params, batch: Batch) -> Any:
    return model.impute(params, batch)


def _sample(n: int, arguments: Flat, key: jax.Array) -> Any:
    model, params = arguments.tree
    return model.sample(key, params, n)
