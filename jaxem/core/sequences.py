"""Sequences, which lie end to end in one array and are told apart by their lengths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxem.core import frames
from jaxem.core.convert import to_matrix

Lengths = Int[np.ndarray, " sequence"]

WHOLE = "whole"
"""In place of lengths: the rows are one sequence."""

_RUNS_IN_SAMPLE = 64


def join(model: Any, data: Any, lengths: Any) -> tuple[Any, Any]:
    """The rows end to end, and the lengths; those are None unless the model is `sequential`.

    Several sequences are a list of arrays or frames, a ragged list, or a 3-D array.
    """
    if not model.sequential:
        if lengths is not None:
            raise ValueError(
                f"lengths needs a model of sequences, such as an HMM; {type(model).__name__} "
                "takes rows as independent"
            )
        return data, None
    if not _are_sequences(data):
        return data, WHOLE if lengths is None else lengths
    if lengths is not None:
        raise ValueError("give either several sequences, or one array and lengths; not both")
    if not isinstance(data, list | tuple):
        data = data if hasattr(data, "reshape") else np.asarray(data)
        return data.reshape(-1, data.shape[2]), np.full(len(data), data.shape[1])
    return _end_to_end(data), [len(part) for part in data]


def _are_sequences(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return getattr(data, "ndim", None) == 3
    if not data or not all(hasattr(part, "__len__") for part in data):
        return False
    is_ragged = len({len(part) for part in data}) > 1
    return is_ragged or hasattr(data[0], "shape") or np.ndim(data[0]) > 1


def _end_to_end(parts: Any) -> Any:
    if all(map(frames.is_frame, parts)):
        import narwhals as nw

        name = str(getattr(parts[0], "name", None) or 0)
        given = [nw.from_native(part, eager_only=True, allow_series=True) for part in parts]
        tables = [t.alias(name).to_frame() if isinstance(t, nw.Series) else t for t in given]
        _check_alike([sorted(map(str, table.columns)) for table in tables])
        return nw.concat([table[:, tables[0].columns] for table in tables]).to_native()
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        return jnp.concatenate([jnp.reshape(part, (len(part), -1)) for part in parts])
    arrays = [to_matrix(part)[0] for part in parts]
    _check_alike([x.shape[1] for x in arrays if len(x)])
    return np.concatenate([x for x in arrays if len(x)] or arrays)


def _check_alike(columns: list[Any]) -> None:
    for i, own in enumerate(columns):
        if own != columns[0]:
            raise ValueError(
                f"the columns of sequence {i} ({own}) differ from those of the first ({columns[0]})"
            )


def read_lengths(lengths: Any, n_rows: int) -> Lengths:
    """Positive whole numbers that add up to the number of rows."""
    if isinstance(lengths, str) and lengths == WHOLE:
        return np.array([n_rows])
    values = np.atleast_1d(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be one whole number per sequence, not {lengths!r:.60}")
    if (bad := ~((values >= 1) & (values == np.round(values)))).any():
        raise ValueError(
            f"sequence {bad.argmax()} has length {values[bad.argmax()]}; each needs a whole "
            "number of rows, and at least one"
        )
    if (total := values.sum(dtype=np.float64)) != n_rows:
        raise ValueError(f"lengths add up to {total:.0f}, but there are {n_rows} rows")
    return values.astype(np.int64)


def first_rows(lengths: Lengths) -> Bool[np.ndarray, " row"]:
    """Whether each row begins a sequence."""
    is_first = np.zeros(lengths.sum(), bool)
    is_first[np.cumsum(lengths) - lengths] = True
    return is_first


def cuts(ends: Lengths, n_rows: int) -> list[int]:
    """Edges between sequences that end at `ends`: `n_rows` apart at most, or one sequence apart."""
    edges, last = [0], -1
    while last < len(ends) - 1:
        last = max(int(ends.searchsorted(edges[-1] + n_rows, "right")) - 1, last + 1)
        edges.append(int(ends[last]))
    return edges


def lengths_among(ends: Lengths, rows: Int[np.ndarray, " row"]) -> Lengths:
    """The lengths of the unbroken runs that some rows form."""
    breaks = (np.diff(rows) != 1) | (np.diff(ends.searchsorted(rows, "right")) != 0)
    return np.diff(np.r_[0, np.flatnonzero(breaks) + 1, len(rows)])


def sample_runs(lengths: Lengths, size: int, rng: np.random.Generator) -> Int[np.ndarray, " row"]:
    """`size` rows: short sequences whole, and runs from all along long ones, the first included."""
    starts, sizes = runs_for(lengths, size)
    order = np.r_[0, 1 + rng.permutation(len(starts) - 1)]
    chosen = order[: np.cumsum(sizes[order]).searchsorted(size) + 1]
    return np.sort(rows_of(starts[chosen], sizes[chosen])[:size])


def runs_for(lengths: Lengths, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts, and its size, when sequences are cut up for a sample of `size`."""
    longest = max(size // _RUNS_IN_SAMPLE, 2)
    n_runs = -(-lengths // longest)
    within = _counting(n_runs) * longest
    starts = np.repeat(np.cumsum(lengths) - lengths, n_runs) + within
    return starts, np.minimum(np.repeat(lengths, n_runs) - within, longest)


def rows_of(starts: np.ndarray, sizes: np.ndarray) -> Int[np.ndarray, " row"]:
    """The rows of some runs."""
    return np.repeat(starts, sizes) + _counting(sizes)


def _counting(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ..., n - 1 for each size n, end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
