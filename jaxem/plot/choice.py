"""How many components: selection curves, the elbow and the scree plot."""

import re

import numpy as np
from matplotlib.axes import Axes

from jaxem.analysis.selection import Selection
from jaxem.core.arguments import one_of
from jaxem.fitting.density import Density
from jaxem.plot import style

_MARKERS = "os^Dv<>"
_CRITERIA = {
    "bic": "BIC (lower is better)",
    "icl": "ICL (lower is better)",
    "aic": "AIC (lower is better)",
    "cv": "-2 × held-out log-likelihood (lower is better)",
    "log_likelihood": "log-likelihood",
    "inertia": "inertia",
}
_DRAWN_FOR = {"elbow": "inertia", "lrt": "log_likelihood"}


def selection(
    selection: Selection, criterion: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a criterion against the number of components, with one curve for each kind of model.

    The chosen model is ringed. A degenerate fit, whose score means nothing, is left out.

    Args:
        selection: What `jaxem.select` returned.
        criterion: A column of its table; by default, the one that chose.
        ax: Where to draw; by default, in a new figure.
    """
    style.expect("selection", selection, Selection, "the result of jaxem.select")
    table, best = selection.table, selection.fits.index(selection.best)
    criterion = criterion or _DRAWN_FOR.get(selection.criterion, selection.criterion)
    one_of("criterion", criterion, [name for name in _CRITERIA if name in table])
    scores = np.where(table["degenerate"], np.nan, table[criterion])
    scores[best] = table[criterion][best]
    ax, entries = style.axes(ax), []
    sizes = np.array([k or 0 for k in table["n_components"]])
    if not sizes.all() or (len(set(sizes)) == 1 and len(sizes) > 1):
        ax.plot(scores, np.arange(len(scores)), "o", color=style.BLUE)
        ax.set_yticks(range(len(scores)), table["model"], size="small", **style.PLAIN)
        ax.set_ylim(len(scores) - 0.5, -0.5)
        chosen, labels = (scores[best], best), (_CRITERIA[criterion], "model")
    else:
        kinds = np.array([_kind(*pair) for pair in zip(table["model"], sizes, strict=True)])
        for i, (kind, name) in enumerate(_short_names(list(dict.fromkeys(kinds))).items()):
            rows = np.flatnonzero(kinds == kind)[np.argsort(sizes[kinds == kind])]
            look = f"{_MARKERS[i % len(_MARKERS)]}-"
            colour = style.COLOURS[i % len(style.COLOURS)]
            entries.append((ax.plot(sizes[rows], scores[rows], look, color=colour, ms=5)[0], name))
        style.whole_ticks(ax.xaxis)
        chosen, labels = (sizes[best], scores[best]), ("number of components", _CRITERIA[criterion])
    ring = ax.plot(*chosen, "o", markersize=14, fillstyle="none", color=style.DARK, zorder=3)[0]
    by = selection.criterion if selection.criterion == "elbow" else selection.criterion.upper()
    entries = [*(entries if len(entries) > 1 else []), (ring, f"chosen by {by}")]
    ax.margins(0.07)
    if len(entries) > 6:
        style.legend(ax, entries, loc="center left", bbox_to_anchor=(1, 0.5), labelspacing=0.7)
    else:
        style.legend(ax, entries, labelspacing=0.7)
    return style.label(ax, *labels)


def elbow(result: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw k-means' inertia against the number of clusters, and ring the bend.

    Args:
        result: What `jaxem.select` returned with `criterion="elbow"`.
        ax: Where to draw; by default, in a new figure.
    """
    style.expect("result", result, Selection, "the result of jaxem.select")
    if result.criterion != "elbow":
        raise ValueError(f"this selection was by {result.criterion!r}; use criterion='elbow'")
    ax = selection(result, ax=ax)
    ax.set_ylim(bottom=0)
    return style.label(ax, "number of clusters", "inertia (sum of squared distances)")


def scree(fit: Density, *, ax: Axes | None = None) -> Axes:
    """Draw each principal component's share of the variance, and their running total.

    Args:
        fit: A fit of `PCA` or `PPCA`. `PCA()` keeps every component.
        ax: Where to draw; by default, in a new figure.
    """
    style.expect("fit", fit, Density, "a fit of PCA or PPCA")
    if not isinstance(fit.params, dict) or "explained_variance_ratio" not in fit.params:
        raise TypeError(f"fit must be a fit of PCA or PPCA, not of {fit.model!r}")
    shares = fit.params["explained_variance_ratio"]
    ax, counts = style.axes(ax), np.arange(1, len(shares) + 1)
    bars = ax.bar(counts, shares, color=style.BLUE)
    line = ax.plot(counts, shares.cumsum(), "o-", color=style.ORANGE, markersize=4)[0]
    ax.set(xlim=(0.4, len(shares) + 0.6), ylim=(0, 1.03), yticks=np.linspace(0, 1, 6))
    ax.yaxis.set_major_formatter("{x:.0%}")
    style.whole_ticks(ax.xaxis)
    style.legend_on_top(ax, [(bars, "each component"), (line, "running total")])
    return style.label(ax, "principal component", "share of the variance")


def _kind(model: str, n_components: int) -> str:
    """A model's description, with K for its number of components."""
    return re.sub(rf"(?:(?<=\()|(?<=, )){n_components}(?=[,)])", "K", model, count=1)


def _short_names(kinds: list[str]) -> dict[str, str]:
    """Only the covariance, if nothing else differs between the kinds."""
    found = [re.fullmatch(r"GMM\(K, covariance='(\w+)'\)", kind) for kind in kinds]
    return {kind: m[1] if m and all(found) else kind for kind, m in zip(kinds, found, strict=True)}
