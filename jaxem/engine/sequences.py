"""Sequences laid in lanes of equal length, so that no block splits one."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from jaxem.core.data import Dataset
from jaxem.core.sequences import Lengths, cuts, first_rows

_MOST_LANES = 32
_SHORTEST_LANE = 64
_MOST_NUMBERS = 2**22


def lane_shape(lengths: Lengths, width: int) -> tuple[int, int]:
    """The lanes in a block, and the steps in a lane, for a pass of `width` numbers per row.

    A lane holds several sequences, so that little of it is padding.
    """
    longest, n_rows = int(lengths.max()), int(lengths.sum())
    if longest == lengths.min():
        steps = longest * min(-(-_SHORTEST_LANE // longest), -(-len(lengths) // _MOST_LANES))
    else:
        steps = max(longest, min(8 * n_rows // len(lengths), n_rows // _MOST_LANES))
    if len(lengths) == 1 or longest != lengths.min():  # Similar lengths then share a program.
        unit = 1 << max(steps.bit_length() - 4, 3)
        steps = -(-steps // unit) * unit
    n_lanes = len(cuts(np.cumsum(lengths), steps)) - 1
    most = max(min(_MOST_LANES, _MOST_NUMBERS // (steps * width), (n_lanes + 1) // 2), 1)
    return 1 << (most.bit_length() - 1), steps


def places(data: Dataset, steps: int) -> Int[np.ndarray, " row"]:
    """Where each row goes when the sequences, in order, fill lanes of `steps` rows."""
    edges = np.array(cuts(data.ends, steps))
    gaps = np.arange(len(edges) - 1) * steps - edges[:-1]
    return np.arange(len(data)) + np.repeat(gaps, np.diff(edges))


def in_lanes(data: Dataset, steps: int) -> tuple[Dataset, Bool[np.ndarray, " row"]]:
    """The rows with every lane padded at weight 0, and whether each begins a sequence."""
    assert data.lengths is not None
    plain, at = dataclasses.replace(data, lengths=None), places(data, steps)
    if at[-1] == len(data) - 1:
        return plain, first_rows(data.lengths)
    is_first, weights = np.ones(at[-1] + 1, bool), np.zeros(at[-1] + 1)
    is_first[at], weights[at] = first_rows(data.lengths), data.counts
    source = np.repeat(np.arange(len(data)), np.diff(at, append=at[-1] + 1))
    return plain.take(source, weights), is_first
