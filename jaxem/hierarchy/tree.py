"""A tree of clusters, and its cuts."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from jaxem.core.arguments import number, whole_number


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tree:
    """Nested groups of N rows, as N - 1 merges of rising height.

    Attributes:
        linkage_matrix: SciPy's format. Row i holds the two groups that merge into group N + i,
            the height at which they do, and its size. Groups 0 to N - 1 are the data's rows.
        method: The linkage, or "diana".
    """

    linkage_matrix: Float[np.ndarray, "merge 4"]
    method: str

    @property
    def n_rows(self) -> int:
        """The number of rows, which are the leaves."""
        return len(self.linkage_matrix) + 1

    @property
    def heights(self) -> Float[np.ndarray, " merge"]:
        """The height of each merge, lowest first."""
        return self.linkage_matrix[:, 2]

    def cut(self, k: int | None = None, *, height: float | None = None) -> Int[np.ndarray, " row"]:
        """Each row's group, numbered from 0 in order of first appearance.

        Args:
            k: The number of groups. There are exactly `k`, even where heights tie.
            height: In place of `k`, make every merge up to and including this height.
        """
        if (k is None) == (height is None):
            raise TypeError("give cut either a number of groups or height=, and not both")
        n = self.n_rows
        if k is None:
            k = n - int(self.heights.searchsorted(number("height", height), side="right"))
        if whole_number("the number of groups", k) > n:
            raise ValueError(f"{n} rows cannot make {k} groups; ask for at most {n}")
        n_merges = n - int(k)
        ancestor = np.arange(n + n_merges)
        ancestor[self.linkage_matrix[:n_merges, :2].astype(int)] = n + np.arange(n_merges)[:, None]
        for _ in range(n_merges.bit_length()):  # Each step doubles the distance climbed.
            ancestor = ancestor[ancestor]
        _, first_rows, groups = np.unique(ancestor[:n], return_index=True, return_inverse=True)
        return first_rows.argsort().argsort()[groups]

    def __repr__(self) -> str:
        top = ", ".join(f"{height:.5g}" for height in self.heights[:-6:-1])
        return f"Tree({self.method!r}, n_rows={self.n_rows}, highest merges: [{top}])"
