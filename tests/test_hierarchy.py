"""Trees of clusters, against SciPy, R's diana and a brute-force DIANA."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import groups, same_partition
from scipy.cluster import hierarchy as scipy_hierarchy
from scipy.spatial.distance import pdist, squareform

import jaxem
from jaxem.hierarchy import agglomerate, agglomerative, divide

LINKAGES = ["single", "complete", "average", "ward"]
METHODS = [*LINKAGES, "diana"]


def build(method, x, **options):
    return divide(x, **options) if method == "diana" else agglomerate(x, method, **options)


def scattered(n=80, d=3):
    return np.random.default_rng(0).normal(size=(n, d))


def diana_by_hand(distances):
    """The height at which each pair of rows parts."""
    parted, waiting = np.zeros_like(distances), [list(range(len(distances)))]
    while waiting:
        rest = waiting.pop()
        diameter, splinter = distances[np.ix_(rest, rest)].max(), []
        while len(rest) > 1:
            pull = distances[np.ix_(rest, rest)].sum(axis=1) / (len(rest) - 1)
            pull -= distances[np.ix_(rest, splinter)].mean(axis=1) if splinter else 0
            if splinter and pull.max() <= 0:
                break
            splinter.append(rest.pop(pull.argmax()))
        parted[np.ix_(rest, splinter)] = parted[np.ix_(splinter, rest)] = diameter
        waiting += [part for part in (rest, splinter) if len(part) > 1]
    return squareform(parted)


@pytest.mark.parametrize("linkage", LINKAGES)
@pytest.mark.parametrize("n_columns", [3, 40])
def test_linkages_match_scipy(linkage, n_columns):
    x = scattered(d=n_columns)
    for metric in ["euclidean"] + ["cityblock", "chebyshev", "cosine"] * (linkage != "ward"):
        expected = scipy_hierarchy.linkage(x, linkage, metric)
        found = agglomerate(x, linkage, metric=metric).linkage_matrix
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_the_divisive_tree_matches_r(load, references):
    tree = divide(load("holzinger_swineford.csv")[:60])
    np.testing.assert_allclose(tree.heights[::-1], references["divisive"]["heights"], rtol=1e-12)
    np.testing.assert_array_equal(tree.cut(4), references["divisive"]["labels_k4"])


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine"])
def test_divide_matches_brute_force_even_beside_a_huge_outlier(metric):
    x = scattered()
    x[7] *= 1e18
    found = scipy_hierarchy.cophenet(divide(x, metric=metric).linkage_matrix)
    np.testing.assert_allclose(found, diana_by_hand(squareform(pdist(x, metric))), rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_cuts_are_nested_and_have_exactly_k_groups_despite_ties(method):
    lattice = np.indices((4, 4)).reshape(2, -1).T
    tree = build(method, np.vstack([lattice, lattice[:3], lattice[:1]]))
    assert scipy_hierarchy.is_valid_linkage(tree.linkage_matrix)
    assert scipy_hierarchy.is_monotonic(tree.linkage_matrix)
    for k in range(2, 21):
        assert list(dict.fromkeys(tree.cut(k))) == list(range(k))
        assert len(set(zip(tree.cut(k), tree.cut(k - 1), strict=True))) == k
    assert tree.cut(height=0).max() == 15


@pytest.mark.parametrize("method", METHODS)
def test_row_order_scale_and_offset_change_nothing(method):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 6, size=(150, 3))
    tree = build(method, x)
    for scale, offset in [(1, 0), (1, 1.7e9), (2.0**-600, 0), (2.0**400, 0)]:
        order = rng.permutation(len(x))
        other = build(method, x[order] * scale + offset)
        np.testing.assert_array_equal(other.heights, tree.heights * scale)
        assert all(same_partition(other.cut(k), tree.cut(k)[order]) for k in (2, 4, 9, 40))


def test_a_cut_by_height_matches_scipy():
    tree = agglomerate(scattered(), "average")
    expected = scipy_hierarchy.fcluster(tree.linkage_matrix, 1.5, "distance")
    assert same_partition(tree.cut(height=1.5), expected)


@pytest.mark.parametrize("method", METHODS)
def test_frames_columns_and_tiny_inputs(method):
    x = scattered().astype(np.float32)
    x.flags.writeable = False
    expected = build(method, x.astype(float)).linkage_matrix
    np.testing.assert_array_equal(build(method, pd.DataFrame(x)).linkage_matrix, expected)
    assert build(method, [0.0, 1.0, 10.0]).cut(2).tolist() == [0, 0, 1]
    assert build(method, [[1.0, 2.0]]).cut(1).tolist() == [0]
    assert build(method, np.ones((5, 2))).cut(3).max() == 2


def test_a_cut_starts_a_mixture():
    x, z = groups()
    assert same_partition(jaxem.fit(jaxem.GMM(2), x, init=divide(x).cut(2)).predict(x), z)


@pytest.mark.parametrize(
    "method", ["single", "ward", pytest.param("diana", marks=pytest.mark.slow)]
)
def test_no_distance_matrix_is_stored(method):
    x = scattered(3000)
    build(method, x[:5])
    tracemalloc.start()
    build(method, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(x) ** 2 / 3


def test_what_cannot_fit_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="complete linkage on 900,000 rows needs 3,240.0 GB"):
        agglomerate(np.zeros(900_000), "complete")
    with pytest.raises(ValueError, match="more than the limit"):
        divide(np.zeros(100_001))
    monkeypatch.setattr(agglomerative, "free_memory", lambda: 10_000)
    with pytest.raises(ValueError, match="use linkage='ward'"):
        agglomerate(scattered(), "average")
    assert agglomerate(scattered(), "ward").n_rows == 80


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: agglomerate([[0, 1], [np.nan, 2]]), ValueError, "column 0 is NaN in row 1"),
        (lambda: divide([0, np.inf]), ValueError, "infinite in row 1"),
        (lambda: agglomerate([0, 1], "median"), ValueError, "linkage must be one of"),
        (lambda: agglomerate([1, 2], metric="cosine"), ValueError, "Ward linkage needs"),
        (lambda: divide([[1, 1], [0, 0]], metric="cosine"), ValueError, "row 1 is all zeros"),
        (lambda: divide([0, 1]).cut(3), ValueError, "2 rows cannot make 3 groups"),
        (lambda: divide([0, 1]).cut(0), ValueError, "at least 1"),
        (lambda: divide([0, 1]).cut(1.5), TypeError, "whole number"),
        (lambda: divide([0, 1]).cut(), TypeError, "either"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
