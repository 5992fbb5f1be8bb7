"""The histogram: a mixture whose components do not overlap, so that one M-step fits it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import one_of, whole_number
from jaxem.core.batch import Batch
from jaxem.core.constraints import held, simplex
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.core.names import categories_of, column_name
from jaxem.core.posteriors import PointMass
from jaxem.core.reading import read
from jaxem.models.bandwidths import Column
from jaxem.models.histogram_bins import WIDTHS
from jaxem.models.kde_bounds import ranges_for, read_ranges

MOST_CELLS = 2**22

_MOST_VALUES = 100


class Histogram(LatentVariableModel):
    """The maximum-likelihood frequencies of discrete values or of bins, jointly over the columns.

    `params["probs"]` has an axis for each column. `params["bins"][j]` holds column j's edges, or
    if the column is discrete its values. `log_prob` is a density over the binned columns and a
    probability over the discrete ones.

    Args:
        bins: A number of bins or one of NumPy's rules, for all columns, or a list with a number, a
            rule or edges for each. For one column, a list of numbers is its edges.
        range: The outer edges, as (low, high) for all columns or for each. No row may be outside.
        discrete: Whether each distinct value has its own probability; one answer, or one per
            column. By default, where no bins or range are given, a column is discrete if it holds
            whole numbers that lie within 100 of each other. A data frame's labels always are.
    """

    hard = True
    starts_from_all_rows = True

    def __init__(self, bins: Any = None, *, range: Any = None, discrete: Any = None) -> None:
        given = [] if bins is None else _read_bins(bins)
        # Rules and counts are static and edges are traced, so they are kept apart.
        self._rules = tuple(None if isinstance(b, np.ndarray) else b for b in given)
        self._edges = tuple(b for b in given if isinstance(b, np.ndarray))
        self.range: Any = None if range is None else read_ranges("range", range)
        if discrete is not None and (np.asarray(discrete).dtype != bool or np.ndim(discrete) > 1):
            raise TypeError(f"discrete must be True, False or one per column, not {discrete!r}")
        self.discrete: Any = None if discrete is None else tuple(np.atleast_1d(discrete).tolist())
        if self.discrete and all(self.discrete) and (bins is not None or range is not None):
            raise ValueError("discrete values have no bins or range; give one or the other")

    # EM

    def e_step(self, params: Params, batch: Batch) -> PointMass:
        """Each row's cell, numbered along the flattened table."""
        cell: Any = 0
        log_volume: Any = 0.0
        is_inside: Any = True
        for x, bins, n in zip(batch.centred.T, params["bins"], params["probs"].shape, strict=True):
            marks = jnp.asarray(bins, batch.dtype)
            i = jnp.clip(jnp.searchsorted(marks, x, side="right") - 1, 0, n - 1)
            cell = cell * n + i
            if len(bins) == n:
                is_inside &= x == marks[i]
            else:
                is_inside &= (x >= marks[0]) & (x <= marks[-1])
                log_volume += jnp.log(jnp.diff(bins))[i]
        evidence = jnp.log(jnp.ravel(params["probs"]))[cell] - log_volume
        evidence = jnp.where(is_inside, evidence, -jnp.inf).astype(batch.dtype)
        return PointMass(jnp.asarray(cell), evidence, params["probs"].size)

    def statistics(self, params: Params, batch: Batch, q: PointMass) -> Float[Array, " cell"]:
        """The weight in each cell."""
        return q.total(jnp.asarray(batch.weights, params["probs"].dtype)[:, None])[:, 0]

    def m_step(self, params: Params, stats: Float[Array, " cell"]) -> Params:
        """pₖ = nₖ / N."""
        return params | {"probs": (stats / stats.sum()).reshape(params["probs"].shape)}

    def expected_log_joint(self, params: Params, batch: Batch, q: Any) -> Float[Array, " row"]:
        """log(pₖ / the cell's volume), and -∞ for a q that puts the row in another cell."""
        true = self.e_step(params, batch)
        is_right = q.mode() == true.labels
        return jnp.where(is_right & (q.entropy() == 0), true.log_evidence, -jnp.inf)

    # Starts

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The bins of a concrete batch, all equally likely."""
        data = read(np.asarray(batch.x), weights=np.asarray(batch.weights))
        return self.first_start(data, np.random.default_rng(0)).params

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> list[Start]:
        """One start is enough."""
        return []

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """The bins, all equally likely."""
        d = data.n_columns
        spans = _open(d) if self.range is None else ranges_for("range", self.range, data)
        choices = zip(self._choices(d), _each("discrete", self.discrete, d), spans, strict=True)
        bins, shape = zip(*(self._column(data, j, *c) for j, c in enumerate(choices)), strict=True)
        _check_size("the table", math.prod(shape))
        return Start({"bins": bins, "probs": np.full(shape, 1 / math.prod(shape))})

    def start_from(self, init: Any, data: Dataset) -> Start:
        """There is one optimum, which the first M-step reaches from anywhere."""
        return self.first_start(data, np.random.default_rng(0))

    def _given(self) -> list[Any]:
        edges = iter(self._edges)
        return [next(edges) if b is None else b for b in self._rules]

    def _choices(self, n_columns: int) -> list[Any]:
        """Each column's rule, number of bins or edges."""
        given = self._given()
        is_flat = len(given) > 1 and all(isinstance(b, int) for b in given)
        if is_flat and len(given) != n_columns:
            given = [_read_edges(given)]
        return _each("bins", given or None, n_columns)

    def _column(
        self, data: Dataset, j: int, bins: Any, discrete: bool | None, span: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """A column's values or edges, and its number of cells."""
        x, name = np.asarray(data.x[:, j], np.float64), column_name(data.names, j)
        is_whole = bool((x == np.round(x)).all())
        if data.names and data.names[j] in categories_of(data.names):
            discrete = True
        elif discrete is None:
            is_free = bins is None and np.isinf(span).all()
            discrete = bool(is_free and is_whole and np.ptp(x) <= _MOST_VALUES)
        if discrete:
            marks = np.unique(x)
        elif isinstance(bins, np.ndarray):
            ends = _open(data.n_columns)
            ends[j] = bins[[0, -1]]
            low, high = ranges_for("bins", ends, data)[j]
            marks = np.r_[low, bins[1:-1], high]
        else:
            rule = "auto" if bins is None else bins
            marks = _edges(name, Column(x, data.weights), rule, span, is_whole)
        if not (np.diff(marks.astype(data.dtype)) > 0).all():
            raise ValueError(
                f"{data.dtype} cannot tell the bins of {name} apart; use fewer bins or float64, or "
                "subtract the column's offset"
            )
        return marks, len(marks) - (not discrete)

    # What the engine and the fit ask

    def categorical_columns(self, names: tuple[str, ...]) -> list[int]:
        """A data frame may hold labels in any column that is not declared to be binned."""
        answers = _each("discrete", self.discrete, len(names))
        return [j for j, discrete in enumerate(answers) if discrete is not False]

    def constraints_of(self, params: Params) -> Any:
        """Only the table is free."""
        return {"bins": (held(),) * len(params["bins"]), "probs": _Table(params["probs"].shape)}

    def width(self, params: Params, n_columns: int) -> int:
        """A few numbers for each column, however many cells there are."""
        return 16 * n_columns

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """A random cell, then a uniform point in it."""
        first, second = jax.random.split(key)
        probs = jnp.asarray(params["probs"])
        cells = jax.random.choice(first, probs.size, (n,), p=probs.ravel())
        places = jax.random.uniform(second, (probs.ndim, n), probs.dtype)
        columns = []
        for j, i in enumerate(jnp.unravel_index(cells, probs.shape)):
            bins = jnp.asarray(params["bins"][j])
            is_discrete = len(bins) == probs.shape[j]
            columns.append(bins[i] if is_discrete else bins[i] + places[j] * jnp.diff(bins)[i])
        return jnp.stack(columns, axis=1)

    def marginal(self, params: Params, columns: np.ndarray) -> tuple["Histogram", Params]:
        """The table summed over the other columns."""
        probs = np.einsum(params["probs"], range(params["probs"].ndim), columns.tolist())
        return Histogram(), {"bins": tuple(params["bins"][j] for j in columns), "probs": probs}

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """Each column's values or edges, and the table."""
        shown, shape = {}, params["probs"].shape
        for j, bins in enumerate(params["bins"]):
            name = "values" if len(bins) == shape[j] else "edges"
            shown[name + f"[{j}]" * (len(shape) > 1)] = bins
        return shown | {"probs": params["probs"]}

    def __repr__(self) -> str:
        given = [np.asarray(b).tolist() for b in self._given()]
        shown = {
            "bins": given[0] if len(given) == 1 else given or None,
            "range": np.squeeze(self.range).tolist(),
            "discrete": np.squeeze(self.discrete).tolist(),
        }
        arguments = ", ".join(f"{name}={v!r}" for name, v in shown.items() if v is not None)
        return f"{type(self).__name__}({arguments})"


class _Table(simplex):
    """Probabilities that sum to 1 over all the axes together."""

    def to_free(self, value: Array) -> Array:
        return super().to_free(value.ravel())

    def from_free(self, free: Array) -> Array:
        return super().from_free(free).reshape(self.shape)

    def holds(self, value: np.ndarray) -> bool:
        return super().holds(value.ravel())

    def n_free(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) - 1


def _read_bins(bins: Any) -> list[Any]:
    """A rule, a number of bins or an array of edges, for all columns or for each."""

    def one(choice: Any) -> Any:
        if isinstance(choice, str):
            return one_of("a rule for bins", choice, WIDTHS)
        return _read_edges(choice) if np.ndim(choice) else whole_number("bins", choice)

    if isinstance(bins, str) or not np.iterable(bins):
        return [one(bins)]
    if any(isinstance(b, str) or np.ndim(b) for b in bins):
        return [one(b) for b in bins]
    # Positive whole numbers may be edges or each column's count, which only the data can settle.
    values = np.asarray(bins)
    may_be_counts = values.dtype.kind in "iu" and len(values) and values.min() > 0
    return values.tolist() if may_be_counts else [_read_edges(bins)]


def _read_edges(given: Any) -> np.ndarray:
    edges = np.asarray(given)
    if edges.ndim != 1 or edges.dtype.kind not in "iuf":
        raise TypeError(f"the edges of bins must be a list of numbers, not {given!r}")
    edges = edges.astype(float)
    if len(edges) < 2 or not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise ValueError(f"bins needs 2 or more finite edges that increase; got {given!r}")
    return edges


def _open(n_columns: int) -> np.ndarray:
    return np.tile([-np.inf, np.inf], (n_columns, 1))


def _each(name: str, choices: Any, n_columns: int) -> list[Any]:
    choices = list(choices or [None])
    if len(choices) not in (1, n_columns):
        raise ValueError(f"{name} has {len(choices)} entries, for {n_columns} columns")
    return choices * (n_columns // len(choices))


def _edges(name: str, column: Column, rule: Any, span: np.ndarray, is_whole: bool) -> np.ndarray:
    """Equal bins over the span, whose open ends are the data's own."""
    low, high = np.where(np.isinf(span), column.values[[0, -1]], span).tolist()
    if low == high:
        low, high = low - 0.5 * np.isinf(span[0]), high + 0.5 * np.isinf(span[1])
    n_bins = rule
    if isinstance(rule, str):
        width = float(WIDTHS[rule](column, (low, high))) if np.ptp(column.values) else 0
        n_bins = np.ceil((high - low) / max(width, is_whole)) if width else 1
    _check_size(name, n_bins)
    return np.linspace(low, high, int(n_bins) + 1)


def _check_size(name: str, n_cells: float) -> None:
    if n_cells > MOST_CELLS:
        raise ValueError(
            f"{name} would have {n_cells:,} cells, and the limit is {MOST_CELLS:,}; give fewer "
            "bins or columns, drop outliers, or use a KDE"
        )
