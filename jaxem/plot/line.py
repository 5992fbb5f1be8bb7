"""One column: a histogram of the rows, under the fit's density and its components."""

import dataclasses
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxem.fitting.density import Density
from jaxem.models.histogram import Histogram
from jaxem.models.mixture import Mixture
from jaxem.plot import style
from jaxem.plot.scene import Scene, log_density

_GRID, _MOST_BINS, _MOST_NAMED = 512, 60, 7

Entries = list[tuple[Any, str]]


def draw_column(ax: Axes, scene: Scene, column: int, with_legend: bool = True) -> None:
    """Draw one column with its marginal density, or without one, split among the components."""
    values = scene.x[:, column]
    if not (is_seen := ~np.isnan(values)).any():
        raise ValueError(f"{scene.names[column]!r} is NaN in every row that is drawn")
    fit = None if scene.is_kmeans else scene.marginal([column])
    distinct = np.unique(values[is_seen])
    is_discrete = fit is not None and _is_discrete(fit, distinct)
    edges = _edges(distinct, max(scene.weights[is_seen].sum(), is_seen.sum()))
    if fit is not None and not is_discrete and isinstance(fit.model, Histogram):
        entries, fit = _bins(ax, fit, distinct), None
    elif fit is None and scene.probs is not None:
        entries = _stacked(ax, values[is_seen], (scene.probs.T * scene.weights)[:, is_seen], edges)
    elif is_discrete and (distinct % 1).any():
        entries = _spikes(ax, values[is_seen], scene.weights[is_seen])
    else:
        entries = _histogram(ax, scene, column, edges)
    if fit is not None:
        entries += _curves(ax, fit, distinct, is_discrete)
    if scene.is_kmeans:
        centres = scene.fit.params["mean"][:, column]
        lines = [ax.axvline(centre, 0, 0.8, color=style.DARK, linestyle="--") for centre in centres]
        entries.append((lines[0], "centre"))
    style.label(ax, scene.names[column], "probability" if is_discrete else "density")
    if is_discrete and not (distinct % 1).any():
        style.whole_ticks(ax.xaxis)
    scene.mark_categories(ax.xaxis, column)
    if with_legend:
        style.legend_on_top(ax, entries, 2 if len(entries) == 4 else 3)


def _is_discrete(fit: Density, distinct: np.ndarray) -> bool:
    """Whether the fit has no mass just beside the values, as with counts."""
    step = 0.01 * np.pi * (np.diff(distinct).min() if len(distinct) > 1 else 1)
    beside = np.r_[distinct[:-1] + step, distinct[-1] - step]
    return not np.isfinite(log_density(fit, beside)).any()


def _edges(distinct: np.ndarray, n_rows: float) -> np.ndarray:
    """Equal bins. Rounded values get whole steps to a bin, or some bins would hold more of them."""
    low, span, gaps = distinct[0], np.ptp(distinct), np.diff(distinct)
    n_bins = int(np.clip(2 * n_rows**0.45, 8, _MOST_BINS))
    step = gaps.min() if span and (distinct % 1).any() else 1.0
    if not np.allclose(gaps / step, np.round(gaps / step), rtol=0, atol=0.01):
        return np.linspace(low, distinct[-1], n_bins + 1)
    width = step * max(1, round(span / step / n_bins))
    return low - step / 2 + width * np.arange((span + step / 2) // width + 2)


def _histogram(ax: Axes, scene: Scene, column: int, edges: np.ndarray) -> Entries:
    counts, total = np.zeros(len(edges) - 1), 0.0
    for piece in scene.data.pieces():
        values = np.asarray(piece.x[:, column], float)
        is_seen = ~np.isnan(values)
        counts += np.histogram(values[is_seen], edges, weights=piece.counts[is_seen])[0]
        total += piece.counts[is_seen].sum()
    heights = counts / total / np.diff(edges)
    return [(ax.stairs(heights, edges, fill=True, color=style.PALE), "data")]


def _bins(ax: Axes, fit: Density, distinct: np.ndarray) -> Entries:
    """A fit that is itself a histogram, over a tick for each row."""
    edges = fit.params["bins"][0]
    look: dict[str, Any] = {"fill": True, "fc": style.PALE, "ec": style.DARK, "linewidth": 1.5}
    bars = ax.stairs(fit.params["probs"] / np.diff(edges), edges, **look)
    ticks = ax.plot(distinct, 0 * distinct, linestyle="", marker=2, mew=0.6, color=style.BLUE)
    return [(ticks[0], "data"), (bars, "fit")]


def _spikes(ax: Axes, values: np.ndarray, weights: np.ndarray) -> Entries:
    distinct, which = np.unique(values, return_inverse=True)
    shares = np.bincount(which, weights) / weights.sum()
    return [(ax.vlines(distinct, 0, shares, color=style.PALE, linewidth=6), "data")]


def _stacked(ax: Axes, values: np.ndarray, shares: np.ndarray, edges: np.ndarray) -> Entries:
    counts = np.array([np.histogram(values, edges, weights=share)[0] for share in shares])
    tops = np.cumsum(np.vstack([0 * counts[0], counts]), axis=0) / shares.sum() / np.diff(edges)
    entries = []
    for k, colour in enumerate(style.colours(len(shares))):
        bars = ax.stairs(tops[k + 1], edges, baseline=tops[k], fill=True, color=colour, alpha=0.7)
        entries.append((bars, f"component {k}"))
    return entries if len(entries) <= _MOST_NAMED else []


def _curves(ax: Axes, fit: Density, distinct: np.ndarray, is_discrete: bool) -> Entries:
    """p(x), and each component's share of it, πₖ p(x | θₖ) = p(x)·p(k | x)."""
    tallest_bar = ax.dataLim.y1
    grid = _whole_grid(distinct) if is_discrete else _fine_grid(fit, distinct)
    total = np.exp(log_density(fit, grid))
    marks: dict[str, Any] = (
        {"marker": "o", "markersize": 4} if is_discrete and len(grid) < 60 else {}
    )
    entries: Entries = [(ax.plot(grid, total, color=style.DARK, zorder=3, **marks)[0], "fit")]
    if isinstance(fit.model, Mixture) and fit.model.n_components > 1 and total.any():
        plain = fit.model.replace(temperature=1.0)
        mixture = dataclasses.replace(fit, model=plain)
        parts = np.zeros((len(grid), plain.n_components))
        parts[total > 0] = mixture.posterior(grid[total > 0]) * total[total > 0, None]
        for k, colour in enumerate(style.colours(plain.n_components)):
            line = ax.plot(grid, parts[:, k], color=colour, linewidth=1.5, **marks)[0]
            ax.fill_between(grid, parts[:, k], color=colour, alpha=0.2, linewidth=0)
            if plain.n_components <= _MOST_NAMED:
                entries.append((line, f"{k}: weight {fit.params['weights'][k]:.2f}"))
    # A collapsed component's spike runs off the top, and does not flatten the rest.
    ax.set_ylim(0, 1.03 * min(max(total.max(), tallest_bar), 3 * tallest_bar))
    return entries


def _whole_grid(distinct: np.ndarray) -> np.ndarray:
    if (distinct % 1).any():
        return distinct
    return np.unique(np.linspace(distinct[0], distinct[-1], _GRID).round())


def _fine_grid(fit: Density, distinct: np.ndarray) -> np.ndarray:
    """Points a little beyond the data where the support allows, and on rows, to catch spikes."""
    low, high = distinct[0], distinct[-1]
    margin = 0.08 * (high - low or abs(high) or 1)
    low, high = (
        end + shift if log_density(fit, np.full(2 * _GRID, end + shift))[0] > -np.inf else end
        for end, shift in ((low, -margin), (high, margin))
    )
    on_rows = distinct[np.linspace(0, len(distinct) - 1, _GRID).round().astype(int)]
    return np.sort(np.r_[np.linspace(low, high, _GRID), on_rows])
