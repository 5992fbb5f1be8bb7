"""Bottom-up clustering, on fastcluster's routines."""

import os
from pathlib import Path
from typing import Any

from jaxem.core.arguments import one_of
from jaxem.hierarchy.rows import Merges, Points, grow, read_rows
from jaxem.hierarchy.tree import Tree

LINKAGES = ("ward", "single", "complete", "average")
MOST_ROWS = 1_000_000

_SPELLINGS = {"chebyshev": "chebychev"}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_MEMORY = 2**33
_SMALL_MATRIX = 2**27


def agglomerate(data: Any, linkage: str = "ward", *, metric: str = "euclidean") -> Tree:
    """Merge the two nearest groups until one is left. The order of the rows plays no part.

    Args:
        data: Rows by columns, as an array or a data frame. A 1-D array is one column.
        linkage: The distance between two groups. "single", "complete" and "average" are the
            least, greatest and mean distance between their rows; "ward" is the root of twice what
            merging adds to the sum of squares. "single" and "ward" need O(N) memory, and the
            others 4N² bytes.
        metric: The distance between two rows: "euclidean", "cityblock", "chebyshev" or "cosine".

    Raises:
        ValueError: The data is unusable, has over a million rows, or its distances cannot fit.
    """
    import fastcluster
    from scipy.spatial.distance import pdist

    stores_distances = one_of("linkage", linkage, LINKAGES) in ("complete", "average")
    rows = read_rows(data, metric, MOST_ROWS)
    if linkage == "ward" and metric != "euclidean":
        raise ValueError(f"Ward linkage needs metric='euclidean', not {metric!r}; try 'average'")
    needed = 4 * len(rows) * (len(rows) - 1)
    if stores_distances and needed > (room := 0.8 * free_memory()):
        raise ValueError(
            f"{linkage} linkage on {len(rows):,} rows needs {needed / 1e9:,.1f} GB of memory for "
            f"the distances, but there is room for {room / 1e9:,.1f} GB; use linkage='ward' or "
            "'single', which store none, or cluster a sample"
        )

    # Ward without a matrix measures most pairs several times, which is slow for long rows.
    is_worth_storing = linkage == "ward" and rows.n_columns > 32 and needed <= _SMALL_MATRIX

    def merges_of(points: Points) -> Merges:
        if stores_distances or is_worth_storing:
            return fastcluster.linkage(pdist(points, metric), linkage, preserve_input=False)
        return fastcluster.linkage_vector(points, linkage, _SPELLINGS.get(metric, metric))

    return grow(rows, metric, linkage, merges_of)


def free_memory() -> int:
    """The bytes that this process can expect: what is free, within any container's limit."""
    limits = [int(text) for path in _CONTAINER_LIMITS if (text := _read(path).strip()).isdigit()]
    if free := _read("/proc/meminfo").partition("MemAvailable:")[2].split():
        limits.append(1024 * int(free[0]))
    elif hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=_ASSUMED_MEMORY)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="ascii")
    except OSError:
        return ""
