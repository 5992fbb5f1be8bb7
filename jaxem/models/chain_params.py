"""A chain's own parameters, the initial distribution and the transitions: rows of probabilities.

An entry of exactly 0 is structural: no step moves it, and no step makes another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.constraints import Values, simplex
from jaxem.core.fixed import Fixed, spread_out
from jaxem.models.chain import LEAST_PREDICTED
from jaxem.models.discrete import proportions

LEAST_PROBABILITY = 2 * LEAST_PREDICTED
"""A move that the data never made stays possible, and the scaled recursions stay safe."""

Rows = Float[Array, "*row state"]


class rooted_simplex(simplex):
    """The simplex, with the square roots of the probabilities as its free coordinates.

    A chain's optimum is nearly always on the boundary, which logarithms would put at infinity.
    The zeros of `probs` stay zero.
    """

    def __init__(self, probs: Rows) -> None:
        super().__init__()
        self.is_possible = probs > 0

    def to_free(self, value: Values) -> Values:
        return jnp.sqrt(value)

    def from_free(self, free: Values) -> Values:
        return proportions(jnp.where(self.is_possible, free**2, 0))


def is_free(fixed: Any, shape: tuple[int, ...]) -> Any:
    """Which entries no value is fixed for."""
    if fixed is None:
        return np.ones(shape, bool)
    return (np if isinstance(fixed, np.ndarray) else jnp).isnan(spread_out(fixed, shape))


def logarithms(probs: Rows, fixed: Any) -> Rows:
    """log p, with a derivative of 0 and not NaN at a structural zero."""
    is_zero = probs == 0
    if fixed is not None:
        is_zero |= spread_out(fixed, jnp.shape(probs)) == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, probs)))


def best_rows(counts: Rows, old: Rows, fixed: Any) -> Rows:
    """p ∝ the counts in each row. A row of which the data says nothing stays as it was."""
    is_open = is_free(fixed, counts.shape) & (old > 0)
    counts = jnp.where(is_open, counts, 0)
    total = counts.sum(axis=-1, keepdims=True)
    has_counts = total > np.sqrt(jnp.finfo(counts.dtype).tiny)
    shares = jnp.maximum(counts / jnp.where(has_counts, total, 1), LEAST_PROBABILITY)
    return proportions(jnp.where(has_counts & is_open, shares, old * ~has_counts), fixed)


def loosened_rows(probs: Rows, fixed: Any, share: float) -> Rows:
    """Each row that has an entry near 0, moved by this share of the way to equal chances."""
    xp: Any = jnp if isinstance(probs, jax.Array) else np
    is_open = is_free(fixed, probs.shape) & (probs > 0)
    n_open = xp.maximum(is_open.sum(axis=-1, keepdims=True), 1).astype(probs.dtype)
    equal = (probs * is_open).sum(axis=-1, keepdims=True) / n_open
    is_stuck = (is_open & (probs < equal / 100)).any(axis=-1, keepdims=True)
    return xp.where(is_open & is_stuck, probs + share * (equal - probs), probs)


def count_free_entries(probs: Rows, fixed: Any) -> int:
    """In each row, one less than the entries that are neither fixed nor structural zeros."""
    n_open = (is_free(fixed, np.shape(probs)) & (np.asarray(probs) > 0)).sum(axis=-1)
    return int(np.maximum(n_open - 1, 0).sum())


def read_fixed_rows(name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Fixed probabilities at their full shape, or an error that says which row is invalid."""
    if value.shape != shape:
        raise ValueError(f"fixed[{name!r}] has shape {value.shape}, but needs {shape}")
    rows = np.atleast_2d(value)
    total, is_whole = np.nansum(rows, axis=1), ~np.isnan(rows).any(axis=1)
    is_bad = (rows < 0).any(axis=1) | (total > 1 + 1e-3) | (is_whole & (total < 1 - 1e-3))
    if is_bad.any():
        where = f"row {is_bad.argmax()} of " * (value.ndim == 2)
        raise ValueError(
            f"{where}fixed[{name!r}] is {rows[is_bad.argmax()].tolist()}; its entries must be "
            "non-negative and sum to 1, or to less if some are NaN, which leaves them free"
        )
    return (rows / np.where(is_whole | (total > 1), total, 1)[:, None]).reshape(shape)


def read_allowed(allowed: Any, k: int, fixed: Fixed) -> np.ndarray:
    """The fixed transitions, with 0 for each move that is not allowed."""
    mask = np.asarray(allowed)
    if mask.shape != (k, k) or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"allowed must be a {k}×{k} array of True and False, not {allowed!r}")
    if not (has_move := mask.any(axis=1)).all():
        raise ValueError(
            f"allowed has no move from state {has_move.argmin()}; let it stay, at least"
        )
    given = fixed.get("transitions", np.full((k, k), np.nan))
    if ((given > 0) & (mask == 0)).any():
        raise ValueError("fixed['transitions'] gives a chance to a move that allowed rules out")
    return read_fixed_rows("transitions", np.where(mask, given, 0), (k, k))


def occupancy(initial: np.ndarray, transitions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """About what share of the rows the chain expects in each state, from Σₜ πAᵗ."""
    k, visits = len(initial), 0 * initial
    # The powers of [[A, I], [0, I]] have I + A + A² + ... at the top right.
    lifted = np.block([[transitions, np.eye(k)], [np.zeros((k, k)), np.eye(k)]])
    octave = np.log2(lengths).astype(int)
    for n, total in zip(np.bincount(octave), np.bincount(octave, lengths), strict=True):
        if n:
            visits += n * initial @ np.linalg.matrix_power(lifted, round(total / n))[:k, k:]
    return visits / visits.sum()
