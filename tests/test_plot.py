"""What each picture draws, read back from its artists and compared with an independent answer."""

import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.path import Path
from PIL import Image
from scipy import special, stats
from scipy.cluster import hierarchy

import jaxem
from jaxem import plot

NAMES = ["_cost $ in $\\oops", "wait $^$"]
START = {"mean": [[2.5, 70], [4.0, 70]], "covariance": [np.diag([1.0, 100.0])] * 2}


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


@pytest.fixture(scope="module")
def frame(faithful):
    return pd.DataFrame(faithful, columns=NAMES)


@pytest.fixture(scope="module")
def halves(frame):
    return list(jaxem.steps(jaxem.GMM(2), frame, init=START))


@pytest.fixture(scope="module")
def gmm(halves):
    return halves[-1].fit


def render(ax):
    """Text that is taken for mathematics fails only when it is drawn."""
    ax.figure.savefig(io.BytesIO(), dpi=30)
    return ax


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_one_column_shows_the_marginal_density_and_its_parts(gmm, frame, ax):
    weights = np.arange(len(frame)) % 3
    assert plot.fit(gmm, frame[NAMES[::-1]], weights=weights, columns=NAMES[0], ax=ax) is ax
    assert render(ax).get_xlabel() == NAMES[0]
    grid, p = ax.lines[0].get_xdata(), gmm.params
    sd = np.sqrt(p["covariance"][:, :1, 0])
    parts = p["weights"][:, None] * stats.norm.pdf(grid, p["mean"][:, :1], sd)
    drawn = [line.get_ydata() for line in ax.lines]
    np.testing.assert_allclose(drawn, [parts.sum(axis=0), *parts], atol=1e-12)
    heights, edges, _ = ax.patches[0].get_data()
    expected = np.histogram(frame[NAMES[0]], edges, weights=weights)[0] / weights.sum()
    np.testing.assert_allclose(heights * np.diff(edges), expected)
    assert expected.sum() == pytest.approx(1)


def test_two_columns_show_ellipses_and_blended_points(gmm, frame, ax):
    render(plot.fit(gmm, frame, columns=[1, 0], ax=ax))
    assert [ax.get_ylabel(), ax.get_xlabel()] == NAMES
    for i, line in enumerate(ax.lines):
        gaps = line.get_xydata()[:, ::-1] - gmm.params["mean"][i // 2]
        squares = (gaps @ np.linalg.inv(gmm.params["covariance"][i // 2]) * gaps).sum(axis=1)
        np.testing.assert_allclose(squares, (1 + i % 2) ** 2)
    assert len(ax.lines) == 4
    palette = matplotlib.colors.to_rgba_array(plot.COLOURS[:2])[:, :3]
    colours = ax.collections[0].get_facecolors()[:, :3]
    np.testing.assert_allclose(colours, gmm.posterior(frame) @ palette, atol=1e-9)


def test_an_m_step_keeps_the_colours_of_the_e_step_before_it(halves):
    axes = Figure().subplots(3)
    e, m, next_e = (
        plot.fit(half, ax=ax).collections[0].get_facecolors()
        for half, ax in zip(halves, axes, strict=False)
    )
    assert (e == m).all() and not np.allclose(m, next_e)


def test_k_means_regions_hold_the_points_that_it_predicts(faithful, ax):
    x = 1e6 + stats.zscore(faithful)
    fit = jaxem.fit(jaxem.KMeans(7), x, n_init=1)
    plot.fit(fit, x, ax=ax)
    (cells,) = (c for c in ax.collections if isinstance(c, PolyCollection))
    points = np.random.default_rng(0).uniform(*np.reshape(ax.axis(), (2, 2)).T, (272, 2))
    inside = np.array([Path(cell.vertices).contains_points(points) for cell in cells.get_paths()])
    assert (inside.sum(axis=0) == 1).all() and (inside.argmax(axis=0) == fit.predict(points)).all()


def test_counts_are_drawn_as_probabilities_at_whole_numbers(ax):
    x = np.random.default_rng(0).poisson([1, 8], (100, 2)).ravel()
    fit = jaxem.fit(jaxem.Mixture(jaxem.families.Poisson(), 2), x, init={"rate": [1.0, 8.0]})
    grid, total = plot.fit(fit, x, ax=ax).lines[0].get_xydata().T
    np.testing.assert_array_equal(grid, np.arange(x.max() + 1))
    expected = fit.params["weights"] @ stats.poisson.pmf(grid, fit.params["rate"])
    np.testing.assert_allclose(total, expected)
    assert ax.get_ylabel() == "probability"


def test_a_histogram_is_drawn_on_its_own_bins(faithful, ax):
    x = faithful[:, 0]
    heights, edges, _ = plot.fit(jaxem.fit(jaxem.Histogram(7), x), x, ax=ax).patches[0].get_data()
    np.testing.assert_allclose(np.r_[heights, edges], np.r_[*np.histogram(x, 7, density=True)])


@pytest.mark.slow
def test_more_columns_are_projected_or_paired(ax):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(6000, 3)) + 4 * rng.integers(2, size=(6000, 1))) * [1, 1e3, 1e-3]
    fit = jaxem.fit(jaxem.GMM(2, "diag"), x, init=np.asarray(x[:, 0] > 2))
    points = plot.fit(fit, x[:500], ax=ax).collections[0].get_offsets()
    roots = np.linalg.eigvalsh(np.corrcoef(x[:500].T))[:0:-1]
    np.testing.assert_allclose(np.cov(points.T, bias=True), np.diag(roots), atol=1e-9)
    x[0, 1] = np.nan
    grid = render(plot.pairs(fit, x, names=[*NAMES, "c"], ax=Figure().subplots()))
    assert [panel.get_xlabel() for panel in grid.child_axes] == ["", "", "", *NAMES, "c"]
    assert len(grid.child_axes[1].collections[0].get_offsets()) == 5000


def test_the_objective_and_what_remains_of_it(halves, gmm, ax):
    render(plot.objective(dict(zip(NAMES, [gmm, halves[4].fit], strict=True)), ax=ax))
    assert legend_of(ax) == NAMES and ax.get_ylabel() == "log-likelihood"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), gmm.history)
    left = plot.objective(gmm, remaining=True, ax=Figure().subplots()).lines[0].get_ydata()
    np.testing.assert_allclose(left[:3], gmm.objective - gmm.history[:3])


def test_the_staircase_rises_to_the_objective_at_each_e_step(halves, gmm, ax):
    plot.staircase(iter(halves), n_iter=3, ax=ax)
    m, e = (np.array(lines.get_segments()) for lines in ax.collections)
    np.testing.assert_allclose(e[:, 1], np.column_stack([[1, 2, 3], gmm.history[1:4]]))
    np.testing.assert_array_equal(m[:, 1], e[:, 0])
    assert (np.diff(m[..., 1]) > 0).all() and (np.diff(e[..., 1]) > 0).all()


@pytest.mark.parametrize(
    ("name", "index"), [("mean", (1, 0)), ("weights", 0), ("covariance", (0, 0, 1))]
)
def test_each_bound_touches_the_likelihood_from_below(halves, faithful, name, index, ax):
    plot.bound(halves, name, index, values=np.linspace(-1, 12, 27), n_iter=1, ax=ax)
    (grid, above), (_, below) = (line.get_xydata().T for line in ax.lines[:2])
    params, is_valid = halves[0].params, ~np.isnan(above)
    assert (above - below)[is_valid].min() > -1e-8 and (above - below)[is_valid].max() > 0.01
    assert abs(above - below)[grid == params[name][index]] < 1e-8
    assert is_valid.all() == (name == "mean")

    moved, value = {key: array.copy() for key, array in params.items()}, grid[is_valid][-1]
    moved[name][index] = value
    moved["weights"][1] = 1 - moved["weights"][0]
    moved["covariance"][0, 1, 0] = moved["covariance"][0, 0, 1]
    each = zip(moved["mean"], moved["covariance"], strict=True)
    logs = [stats.multivariate_normal.logpdf(faithful, *own) for own in each]
    expected = special.logsumexp(logs, b=moved["weights"][:, None], axis=0).sum()
    assert above[is_valid][-1] == pytest.approx(expected)


def test_an_animation_is_a_gif_that_a_notebook_plays(halves, tmp_path):
    animation = plot.animate(halves, max_frames=4)
    animation.save(tmp_path / "em.gif")
    with Image.open(tmp_path / "em.gif") as image:
        assert image.format == "GIF" and image.n_frames == 4
    assert f"Iteration {halves[-1].iteration}," in animation.ax.get_title()
    assert animation._repr_html_().startswith('<img src="data:image/gif;base64,R0lGOD')
    assert not pyplot.get_fignums()


def test_selection_and_the_elbow_ring_the_choice(faithful, ax):
    result = jaxem.select([jaxem.KMeans(k) for k in (3, 1, 2, 4)], faithful, "elbow", n_init=1)
    curve, ring = (line.get_xydata() for line in plot.elbow(result, ax=ax).lines)
    np.testing.assert_array_equal(curve.T, [[1, 2, 3, 4], sorted(result.table["inertia"])[::-1]])
    np.testing.assert_array_equal(ring, [[result.best.model.n_clusters, result.best.inertia]])
    curve = plot.selection(result, "bic", ax=Figure().subplots()).lines[0]
    np.testing.assert_array_equal(curve.get_ydata(), np.take(result.table["bic"], [1, 2, 0, 3]))


@pytest.mark.slow
def test_selection_has_a_curve_for_each_covariance(faithful, ax):
    models = [jaxem.GMM(k, covariance) for k in (1, 2) for covariance in ("diag", "spherical")]
    result = jaxem.select(models, faithful, n_init=1)
    assert legend_of(plot.selection(result, ax=ax)) == ["diag", "spherical", "chosen by BIC"]
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), result.table["bic"][1::2])


def test_the_scree_plot_shows_the_eigenvalues(faithful, ax):
    plot.scree(jaxem.fit(jaxem.PCA(), stats.zscore(faithful)), ax=ax)
    shares = np.linalg.eigvalsh(np.corrcoef(faithful.T))[::-1] / 2
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), shares.cumsum())


@pytest.mark.parametrize("max_leaves", [5, 12])
def test_the_dendrogram_is_scipys(max_leaves, ax):
    tree = jaxem.hierarchy.agglomerate(np.random.default_rng(0).normal(size=(12, 2)), "complete")
    names = [f"$_{i}^$" for i in range(12)]
    render(plot.dendrogram(tree, 3, names=names, max_leaves=max_leaves, ax=ax))
    theirs = hierarchy.dendrogram(
        tree.linkage_matrix, max_leaves, "lastp", labels=names, no_plot=True
    )
    assert [text.get_text() for text in ax.get_xticklabels()] == theirs["ivl"]
    (branches,) = (c for c in ax.collections if isinstance(c, LineCollection))
    corners = sorted((10 * x + 5, y) for _, (x, y), _ in branches.get_segments())
    expected = np.stack([theirs["icoord"], theirs["dcoord"]], axis=-1)[:, 1:3].reshape(-1, 2)
    np.testing.assert_allclose(corners, sorted(map(tuple, expected)))
    assert len(np.unique(branches.get_colors(), axis=0)) == 3 + 1


def test_a_chained_tree_is_not_too_deep_to_draw(ax):
    tree = jaxem.hierarchy.agglomerate(np.arange(2000.0) ** 2, "single")
    assert len(plot.dendrogram(tree, max_leaves=2000, ax=ax).collections[0].get_paths()) == 3998


def test_correlations_use_the_rows_that_each_pair_has(ax):
    rng = np.random.default_rng(0)
    x = 1e8 + rng.normal(size=(60, 4)).cumsum(axis=1) * [1, 1e5, 1, 0]
    x[rng.random(x.shape) < 0.1] = np.nan
    frame, weights = pd.DataFrame(x, columns=[*NAMES, "c", "constant"]), rng.integers(3, size=60)
    render(plot.correlations(frame.assign(t="a"), weights=weights, columns=frame.columns, ax=ax))
    expected = (frame.loc[frame.index.repeat(weights)] - 1e8).corr().to_numpy()[1:, :-1]
    expected = np.where(np.tri(3), expected, np.nan)
    np.testing.assert_allclose(ax.images[0].get_array().filled(np.nan), expected)
    assert [text.get_text() for text in ax.get_xticklabels()] == [*NAMES, "c"]


@pytest.mark.slow
def test_states_shade_the_viterbi_path(ax):
    truth = np.repeat([0, 1, 0], [20, 10, 20])
    x = np.random.default_rng(0).poisson(np.where(truth, 30, 2))
    fit = jaxem.fit(jaxem.HMM(jaxem.families.Poisson(), 2), x, init={"rate": [2.0, 30.0]})
    plot.states(fit, x, times=pd.Series(1900 + np.arange(50), name=NAMES[0]), ax=ax)
    assert render(ax).get_xlabel() == NAMES[0]
    spans = [[tuple(p.get_extents().intervalx) for p in c.get_paths()] for c in ax.collections[1:3]]
    assert spans == [[(1899.5, 1919.5), (1929.5, 1949.5)], [(1919.5, 1929.5)]]
    grid, total = plot.fit(fit, x, ax=Figure().subplots()).lines[0].get_xydata().T
    np.testing.assert_allclose(
        total, [0.8, 0.2] @ stats.poisson.pmf(grid, fit.params["rate"]), 1e-4
    )


def test_without_axes_a_new_figure_is_made(gmm):
    ax = plot.objective(gmm)
    assert pyplot.get_fignums() == [ax.figure.number]
    pyplot.close(ax.figure)


def test_bad_arguments_are_named(gmm, halves, faithful, ax):
    for error, message, call in [
        (TypeError, "result of jaxem.fit", lambda: plot.fit(gmm.model, faithful)),
        (TypeError, "pass the data", lambda: plot.fit(gmm)),
        (ValueError, "has 2 columns", lambda: plot.fit(gmm, faithful[:, 0])),
        (ValueError, "no column 'z'", lambda: plot.fit(gmm, faithful, columns="z")),
        (ValueError, "names has 1", lambda: plot.fit(gmm, faithful, names=["a"])),
        (TypeError, "one matplotlib Axes", lambda: plot.objective(gmm, ax=[ax])),
        (ValueError, "no steps", lambda: plot.staircase(iter([]))),
        (TypeError, "jaxem.steps", lambda: plot.staircase(gmm)),
        (ValueError, "no parameter 'mu'", lambda: plot.bound(halves, "mu")),
        (ValueError, "no entry 2", lambda: plot.bound(halves, "mean", 2)),
        (TypeError, "PCA", lambda: plot.scree(gmm)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not pyplot.get_fignums()
