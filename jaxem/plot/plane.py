"""Two dimensions: points blended by responsibility, with ellipses, regions, lines or contours."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from jaxem.core.batch import as_batch
from jaxem.core.precision import allow_float64
from jaxem.families.regression import Regression
from jaxem.fitting.density import Density
from jaxem.models.histogram import Histogram
from jaxem.plot import style
from jaxem.plot.scene import Scene, log_density

_SIDE, _MOST_NUMBERED = 128, 30
_ENCLOSED = (0.95, 0.8, 0.5, 0.2)

Points = Float[np.ndarray, "point 2"]


class View(NamedTuple):
    """A linear map from rows to the plane: (x - centre) @ basis."""

    points: Points
    basis: Float[np.ndarray, "column 2"]
    centre: Float[np.ndarray, " column"]
    labels: tuple[str, str]


def draw_columns(ax: Axes, scene: Scene, columns: list[int], small: bool = False) -> None:
    """Draw the first of two columns across and the second up."""
    n_columns, names = scene.fit.n_columns, (scene.names[columns[0]], scene.names[columns[1]])
    # Rows of one category are scattered a little, or they would hide one another.
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, (len(scene.x), 2))
    points = scene.x[:, columns] + jitter * [bool(scene.categories(j)) for j in columns]
    view = View(points, np.eye(n_columns)[:, columns], np.zeros(n_columns), names)
    _draw_view(ax, scene, view, small)
    scene.mark_categories(ax.xaxis, columns[0])
    scene.mark_categories(ax.yaxis, columns[1])
    if scene.is_kmeans and n_columns == 2:
        _regions(ax, scene.fit.params["mean"][:, columns])
    elif isinstance(scene.family, Regression):
        if columns == [0, 1] and n_columns == 2:
            _regression_lines(ax, scene, scene.family)
    elif isinstance(scene.fit.model, Histogram):
        _table(ax, scene.fit.marginal(columns), small)
    elif scene.means is None and not small and (fit := scene.marginal(sorted(columns))):
        _contours(ax, fit, np.argsort(columns))


def draw_projection(ax: Axes, scene: Scene) -> None:
    """Draw the plane of the first two principal components.

    Columns are standardised first, so that their units do not matter, except for k-means, to which
    they do. A missing cell takes its column's mean.
    """
    x, is_seen = np.nan_to_num(scene.x), ~np.isnan(scene.x)
    weights = scene.weights[:, None] / scene.weights.sum()
    centre = (weights * x).sum(axis=0) / np.maximum((weights * is_seen).sum(axis=0), 1e-300)
    gaps = np.where(is_seen, x - centre, 0)
    scale = np.sqrt((weights * gaps**2).sum(axis=0))
    scale = np.where((scale > 1e-14 * abs(centre)) & (not scene.is_kmeans), scale, 1)
    standard = np.pad(np.sqrt(weights) * gaps / scale, ((0, 1), (0, 0)))  # Two axes from one row.
    _, roots, directions = np.linalg.svd(standard, full_matrices=False)
    basis = directions[:2].T
    basis = basis * np.sign(basis[abs(basis).argmax(axis=0), [0, 1]]) / scale[:, None]
    shares = roots[:2] ** 2 / ((roots**2).sum() or 1)
    what = "variance" if scene.is_kmeans else "standardised variance"
    across, up = (f"PC {i + 1} ({share:.1%} of {what})" for i, share in enumerate(shares))
    _draw_view(ax, scene, View(gaps @ basis, basis, centre, (across, up)), small=False)


def _draw_view(ax: Axes, scene: Scene, view: View, small: bool) -> None:
    area = np.clip(10_000 / len(view.points), 5, 18) / (3 if small else 1)
    areas = area * np.minimum(scene.weights / scene.weights.mean(), 30)
    colours = [style.GREY] if scene.probs is None else style.blend(scene.probs)
    across, up = view.points.T
    ax.scatter(across, up, s=areas, c=colours, linewidths=0, alpha=0.85, zorder=2)
    style.label(ax, *view.labels)
    if scene.means is None:
        return
    means = (scene.means - view.centre) @ view.basis
    for k, colour in enumerate(style.colours(len(means))):
        if not scene.is_kmeans:
            ring = _ellipse(scene.covariance(k, view.basis))
            for radius, width in [(2, 1.0)] if small else [(1, 1.8), (2, 1.0)]:
                ax.plot(*(means[k] + radius * ring).T, color=0.75 * colour, linewidth=width)
        if not small and 1 < len(means) <= _MOST_NUMBERED:
            badge = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": 0.75 * colour, "lw": 1.5}
            ax.annotate(str(k), means[k], ha="center", va="center", size="small", bbox=badge)
    ax.scatter(
        means[:, 0], means[:, 1], marker="+", s=25, color=style.DARK, linewidths=1, zorder=2.5
    )


def _ellipse(covariance: Float[np.ndarray, "2 2"]) -> Points:
    """The points one standard deviation from 0, as a Cholesky factor maps the unit circle."""
    sd = np.sqrt(np.diag(covariance))
    tilt = np.arccos(np.clip(covariance[0, 1] / (sd.prod() or 1), -1, 1))
    angles = np.linspace(0, 2 * np.pi, 101)
    return sd * np.cos(np.column_stack([angles, angles - tilt]))


def _regions(ax: Axes, centres: Points) -> None:
    """Shade each centre's Voronoi cell, out to well beyond the view."""
    low, high = ax.dataLim.get_points()
    reach = 3 * np.where(high > low, high - low, 1 + abs(high))
    frame = (low + high) / 2 + reach * [[-1, -1], [1, -1], [1, 1], [-1, 1]]
    cells = [_cell(frame - centre, centres - centre) + centre for centre in centres]
    faces = np.column_stack([style.colours(len(centres)), np.full(len(centres), 0.13)])
    shading = PolyCollection(cells, facecolors=faces, edgecolors=style.GREY, linewidths=0.8)
    ax.add_collection(shading, autolim=False)


def _cell(polygon: Points, others: Points) -> Points:
    """The part of a convex polygon that is nearer to 0 than to any of the others."""
    for other in others[np.argsort((others**2).sum(axis=1))]:
        if other @ other > 4 * (polygon**2).sum(axis=1).max():
            break
        excess = polygon @ other - other @ other / 2
        kept = []
        for i in range(len(polygon)):
            if (excess[i - 1] > 0) != (excess[i] > 0):
                share = excess[i - 1] / (excess[i - 1] - excess[i])
                kept.append(polygon[i - 1] + share * (polygon[i] - polygon[i - 1]))
            if excess[i] <= 0:
                kept.append(polygon[i])
        polygon = np.array(kept)
    return polygon


def _regression_lines(ax: Axes, scene: Scene, family: Regression) -> None:
    """Each component's E[y | x]."""
    grid = np.linspace(scene.x[:, 0].min(), scene.x[:, 0].max(), 200)
    with allow_float64():
        batch = as_batch(np.column_stack([grid, 0 * grid]))
        means = np.asarray(family.mean(family.predictors(scene.fit.params, batch)))
    for mean, colour in zip(means, style.colours(len(means)), strict=True):
        ax.plot(grid, mean, color=0.75 * colour, scaley=False)


def _table(ax: Axes, fit: Density, small: bool) -> None:
    """Shade a histogram's cells by their density, which over discrete values is a probability."""
    heights, edges = fit.params["probs"], []
    for axis, marks in enumerate(fit.params["bins"]):
        if len(marks) == heights.shape[axis]:
            half = np.diff(marks).min() / 2 if len(marks) > 1 else 0.5
            edges.append(np.r_[marks[0] - half, (marks[:-1] + marks[1:]) / 2, marks[-1] + half])
        else:
            edges.append(marks)
            heights = heights / np.expand_dims(np.diff(marks), 1 - axis)
    mesh = ax.pcolormesh(*edges, heights.T, cmap="Blues", vmin=0, zorder=1)
    if not small:
        ax.figure.colorbar(mesh, ax.inset_axes((1.02, 0, 0.035, 1)), label="density")


def _contours(ax: Axes, fit: Density, order: np.ndarray) -> None:
    """The contours that enclose 20%, 50%, 80% and 95% of the mass in view."""
    low, high = ax.dataLim.get_points()
    if not (high > low).all():
        return
    for margin in (0.12 * (high - low), 0):  # The support may end where the data does.
        grid = np.meshgrid(*np.linspace(low - margin, high + margin, _SIDE).T)
        heights = np.exp(log_density(fit, np.reshape(grid, (2, -1)).T[:, order]))
        if np.count_nonzero(heights) > _SIDE:  # Counts have mass only on a lattice.
            falling = np.sort(heights)[::-1]
            levels = falling[np.searchsorted(np.cumsum(falling) / falling.sum(), _ENCLOSED)]
            heights = heights.reshape(_SIDE, _SIDE)
            ax.contour(*grid, heights, np.unique(levels), colors=[style.DARK], linewidths=0.8)
            return
