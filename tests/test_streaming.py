"""Rows that are read again on each pass give the fit that rows in memory do."""

import functools
import tracemalloc

import h5py
import jax
import numpy as np
import pandas as pd
import pytest
import zarr
from scale_cases import CASES, LENGTHS, STATES, N, X, assert_same, fitted, in_batches

import jaxem
from jaxem.core import data, outline, reading, source
from jaxem.engine import driver
from jaxem.fitting import job

in_memory = functools.cache(fitted)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(source, "CHUNK_CELLS", 1000)
    monkeypatch.setattr(outline, "STAND_IN_CELLS", 1000)
    monkeypatch.setattr(outline, "_FEWEST_STAND_INS", 1)


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r+")


@pytest.mark.parametrize(
    "name", [n if n == "gmm" else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_a_stream_matches_memory(name, tmp_path):
    for rows in (in_batches(X), mapped(X, tmp_path)):
        assert_same(fitted(name, rows), in_memory(name))


@pytest.mark.parametrize("dtype, n_columns", [(np.float32, 3), (np.float32, 40), (np.int16, 3)])
def test_a_stream_far_from_zero_is_centred_in_any_type_and_order(dtype, n_columns, tmp_path):
    rng = np.random.default_rng(0)
    centres = rng.choice([30_000, 30_009], (1501, 1))
    x = (centres + 3 * rng.normal(size=(1501, n_columns))).astype(dtype)
    exact = x.astype(float)
    labels = ((exact[:, None] - exact[:2]) ** 2).sum(axis=2).argmin(axis=1)
    means = [exact[labels == k].mean(axis=0) for k in range(2)]
    for rows in (x, np.asfortranarray(x)):
        stream = mapped(rows, tmp_path)
        fit = jaxem.fit(jaxem.KMeans(2), stream, init=x[:2], max_iter=1, algorithm="em", warn=False)
        np.testing.assert_allclose(fit.params["mean"], means, rtol=0, atol=1e-4)


def test_hdf5_and_zarr_are_fitted_and_scored_in_slices(tmp_path):
    expected = in_memory("gmm")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for rows in (file.create_dataset("x", data=X), zarr.create_array({}, data=X)):
            assert_same(fitted("gmm", rows), expected)
            np.testing.assert_allclose(expected.log_prob(rows), expected.log_prob(X), rtol=1e-12)


@pytest.mark.slow
def test_weights_labels_and_missing_cells_stream_too():
    rng, x = np.random.default_rng(0), X.copy()
    weights, labels = rng.integers(3, size=N), np.where(rng.random(N) < 0.1, STATES, -1)
    x[2000::7, 1], x[weights == 0] = np.nan, np.inf
    options = {"weights": weights, "labels": labels}
    assert_same(fitted("gmm", in_batches(x), **options), fitted("gmm", x, **options))


@pytest.mark.slow
def test_each_batch_of_a_sequential_model_holds_whole_sequences():
    parts = np.split(X, np.cumsum(LENGTHS)[:-1])

    def batches():
        return iter([parts[0], parts[1:4], *parts[4:]])

    expected = in_memory("hmm")
    assert_same(fitted("hmm", batches, lengths=None), expected)
    np.testing.assert_array_equal(expected.predict(batches), expected.predict(parts))


@pytest.mark.slow
def test_a_default_fit_to_sorted_frames_finds_the_optimum():
    x = X[np.argsort(STATES)]
    frames = [pd.DataFrame(part, columns=["a", "b"]) for part in np.array_split(x, 5)]
    frames[3] = frames[3][["b", "a"]]
    fit = jaxem.fit(jaxem.GMM(3), lambda: iter(frames))
    assert fit.names == ("a", "b")
    assert fit.log_likelihood == pytest.approx(jaxem.fit(jaxem.GMM(3), x).log_likelihood, abs=1e-3)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(driver, "_ONE_DISPATCH", 1e5)

    def peak(n_batches):
        tracemalloc.start()
        fitted("gmm", lambda: (X for _ in range(n_batches)), max_iter=1)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(200)
    assert peak(800) - peak(200) < 600 * X.nbytes / 10


def test_other_models_take_a_stream(tmp_path):
    for model in (jaxem.PCA(1), jaxem.Histogram(), jaxem.KDE(0.5)):
        found, expected = jaxem.fit(model, in_batches(X)), jaxem.fit(model, X)
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, rtol=1e-9), found.params, expected.params
        )


def test_a_source_that_cannot_be_read_again_is_refused(tmp_path):
    with pytest.raises(TypeError, match="read only once"):
        fitted("gmm", iter([X]))
    once, rng = iter([X]), np.random.default_rng(0)
    sizes = iter([N, N, N, N + 1])
    longer = np.vstack([X, X])
    for rows in (lambda: once, lambda: [rng.permutation(X)], lambda: [longer[: next(sizes)]]):
        with pytest.raises(ValueError, match="changed between passes"):
            fitted("gmm", rows)


def test_a_file_that_is_written_during_the_fit_is_refused(tmp_path, monkeypatch):
    rows = mapped(X, tmp_path)

    def write(*_):
        rows[2500, 0] *= -1

    monkeypatch.setattr(job.Monitor, "count", write)
    with pytest.raises(ValueError, match="rows 2,304 to 2,559 differ"):
        fitted("gmm", rows)


def test_bad_batches_are_named():
    x = X.copy()
    x[2900, 1] = np.inf
    cases = {
        "column 1 is infinite in row 2900": in_batches(x),
        "batch 1 has 1 columns": lambda: [X, X[:, 0]],
        "empty": list,
        "column 1 is NaN in every row": in_batches(X * [1, np.nan]),
    }
    for message, rows in cases.items():
        with pytest.raises(ValueError, match=message):
            fitted("gmm", rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gmm", "hmm"])
def test_rows_on_a_device_are_laid_out_there(name, monkeypatch):
    for module in (data, reading, job):
        monkeypatch.setattr(module, "is_on_device", lambda x: isinstance(x, jax.Array))
    with jax.enable_x64():
        rows = jax.device_put(X)
    expected = in_memory(name)
    scores = expected.log_prob(X)
    monkeypatch.setattr("jaxem.engine.blocks._on_host", None)
    assert_same(fitted(name, rows), expected)
    np.testing.assert_allclose(expected.log_prob(rows), scores, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_checksum_sees_signs_order_and_single_cells(dtype):
    x = np.random.default_rng(0).normal(size=(509 * 8, 4)).astype(dtype)
    nudged, swapped = x.copy(), x.copy()
    nudged[7, 1], swapped[[3, 4]] = np.nextafter(x[7, 1], dtype(9)), x[[4, 3]]
    changed = [x, -x, 2 * x, x * np.array([1, -1, 1, 1], dtype), x[::-1], nudged, swapped]
    assert len(set(map(source.checksum, changed))) == len(changed)
    assert source.checksum(np.asfortranarray(x)) == source.checksum(x)
