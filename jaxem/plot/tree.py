"""The dendrogram."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxem.core.arguments import whole_number
from jaxem.hierarchy.tree import Tree
from jaxem.plot import style

_MOST_NAMED = 60


def dendrogram(
    tree: Tree,
    k: int | None = None,
    *,
    names: Sequence[Any] | None = None,
    max_leaves: int = 40,
    ax: Axes | None = None,
) -> Axes:
    """Draw a tree, with each merge at its height.

    Args:
        tree: What `jaxem.hierarchy.agglomerate` or `divide` returned.
        k: Mark the cut into this many groups, in the colours of `tree.cut(k)`'s labels.
        names: What to call each row; by default, its position.
        max_leaves: Of a larger tree only the top is drawn, and a leaf shows its size in brackets.
        ax: Where to draw; by default, in a new figure.
    """
    style.expect("tree", tree, Tree, "the result of jaxem.hierarchy.agglomerate or divide")
    n, merges = tree.n_rows, tree.linkage_matrix[:, :2].astype(int)
    names = range(n) if names is None else list(names)
    if len(names) != n:
        raise ValueError(f"names has {len(names)} entries, but the tree has {n} rows")
    groups = tree.cut(1 if k is None else k)
    n_groups = int(groups.max()) + 1
    n_leaves = min(n, max(whole_number("max_leaves", max_leaves, 2), n_groups))
    heights, sizes = np.r_[np.zeros(n), tree.heights], np.r_[np.ones(n), tree.linkage_matrix[:, 3]]
    node_groups = groups.tolist()
    for left in merges[:, 0].tolist():
        node_groups.append(node_groups[left])

    # Node n + i is merge i, so the last merges are the nodes from `lowest` up.
    lowest, palette = 2 * n - n_leaves, style.colours(n_groups)
    leaves = _leaves_in_order(merges, lowest)
    places = {leaf: (float(i), 0.0) for i, leaf in enumerate(leaves)}
    branches, colours = [], []
    for node in range(lowest, 2 * n - 1):
        left, right = merges[node - n]
        places[node] = ((places[left][0] + places[right][0]) / 2, heights[node])
        for child in (left, right):
            branches.append([places[child], (places[child][0], heights[node]), places[node]])
            is_in_a_group = k is not None and child < 2 * n - n_groups
            colours.append(palette[node_groups[child]] if is_in_a_group else (0.25,) * 3)

    ax = style.axes(ax, size=(8, 4.2))
    ax.add_collection(LineCollection(branches, colors=colours, linewidths=1.4))
    ax.set(xlim=(-1, n_leaves), ylim=(0, 1.03 * heights[-1] or 1))
    if 1 < n_groups < n:
        cut = ax.axhline(tree.heights[n - n_groups - 1 :][:2].mean(), ls="--", c=style.GREY, lw=1)
        style.legend_on_top(ax, [(cut, f"cut into {k} groups")])
    texts = [str(names[leaf]) if leaf < n else f"({sizes[leaf]:.0f})" for leaf in leaves]
    texts = texts if n_leaves <= _MOST_NAMED else []
    ax.set_xticks(range(len(texts)), texts, rotation=90, size="x-small", **style.PLAIN)
    across = "row" if n_leaves == n else "row, or (number of rows)"
    up = "diameter" if tree.method == "diana" else f"distance by {tree.method} linkage"
    return style.label(ax, across, up)


def _leaves_in_order(merges: np.ndarray, lowest: int) -> list[int]:
    """From left to right. A chained tree is too deep for recursion."""
    n, leaves = len(merges) + 1, []
    waiting = [2 * n - 2]
    while waiting:
        if (node := waiting.pop()) < lowest:
            leaves.append(node)
        else:
            waiting += merges[node - n, ::-1].tolist()
    return leaves
