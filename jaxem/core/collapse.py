"""Tell, from a log-density alone, whether a component owes its likelihood to a spike."""

from typing import Any

import jax
import numpy as np

from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.model import Params

_ROWS = 1024
_FEW = 10
_STEEP = 5.0
_HIGH = 10.0


def spikes(family: Any, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
    """The components whose density, at a typical row of their own, drops at the slightest nudge.

    A probability mass is bounded, so one that rests on a single value is sound.
    """
    if not params or not (rows > 0).any():
        return {}
    stride = max(1, min(len(data) // _ROWS, int(rows[rows > 0].min() / 8)))
    x, weights = np.asarray(data.x[::stride], np.float64), data.counts[::stride]
    weights = weights * (max(data.total_weight, len(data)) / weights.sum())
    found = {}
    for k, own in enumerate(_log_probs(family, params, x, data).T):
        order = np.argsort(-own)
        row = order[min(np.cumsum(weights[order]).searchsorted(rows[k] / 2), len(x) - 1)]
        if not own[row] > 1e-3:
            continue
        nudge = data.summary.spread * (1e-2 if rows[k] < _FEW else 4e-4)
        nudge = np.diag(nudge + 4 * np.finfo(data.dtype).eps * np.abs(np.nan_to_num(x[row])))
        near = _log_probs(family, params, x[row] + np.vstack([nudge, -nudge]), data)[:, k]
        drop = own[row] - np.fmax(*near.reshape(2, -1))
        # A nudge takes a count out of its support, which says nothing.
        if np.where(np.isfinite(drop), drop > _STEEP, own[row] > _HIGH).any():
            found[k] = onto_rows(rows[k]) if rows[k] < _FEW else "has collapsed onto tied values"
    return found


def onto_rows(n: float) -> str:
    """The flaw of a component that holds only `n` rows."""
    return f"has collapsed onto {n:.3g} row{'' if round(n, 2) == 1 else 's'}"


def _log_probs(family: Any, params: Params, x: np.ndarray, data: Dataset) -> np.ndarray:
    """log p(x | θₖ), in pieces of one size so that there is one program."""
    pieces = np.resize(x, (-(-len(x) // _ROWS), _ROWS, x.shape[1]))
    rest: Any = (np.zeros(x.shape[1]), np.ones(_ROWS), np.arange(_ROWS))
    batches = (Batch(piece, *rest).replace(missing=data.missing) for piece in pieces)
    return np.concatenate([_evaluate(family, params, batch) for batch in batches])[: len(x)]


@jax.jit
def _evaluate(family: Any, params: Params, batch: Batch) -> Any:
    with jax.default_matmul_precision("highest"):
        return family.log_probs(params, batch)
