"""The container of saved fits and checkpoints: atomic to write, and careful to read."""

import io
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import optax
import pytest

import jaxem
from jaxem.core import archive
from jaxem.families import Gamma

ARRAYS = {
    "a/b": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "scalar": np.float32(2),
    "none": np.zeros((0, 3), bool),
    "big-endian": np.arange(3, dtype=">i4"),
}


@pytest.fixture
def path(tmp_path):
    archive.write(tmp_path / "file", "fit", 1, {"é": [1, 2.5]}, ARRAYS)
    return tmp_path / "file"


def rezip(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()} | changes
    with zipfile.ZipFile(path, "w", compression) as bundle:
        for name, data in members.items():
            bundle.writestr(name, data)


def is_intact(found):
    same = [np.array_equal(found.arrays.get(name), array) for name, array in ARRAYS.items()]
    return all(same) and found.content == {"é": [1, 2.5]}


def test_a_file_reads_back_here_and_in_numpy(path):
    found = archive.read(path, "fit", 2)
    assert is_intact(found) and found.version == 1
    assert all(a.dtype.isnative and a.flags.writeable for a in found.arrays.values())
    with np.load(path) as plain:
        np.testing.assert_array_equal(plain["a/b"], ARRAYS["a/b"])
    rezip(path, {}, zipfile.ZIP_DEFLATED)
    assert is_intact(archive.read(path, "fit", 1))


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, step):
    def fail(*_):
        raise KeyboardInterrupt

    before = path.read_bytes()
    with pytest.raises(TypeError, match="'text' is <U1"):
        archive.write(path, "fit", 1, {}, {"text": np.array(["a"])})
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(KeyboardInterrupt):
        archive.write(path, "fit", 1, {}, {})
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_permissions_and_links_are_as_for_any_file(path):
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    archive.write(link, "fit", 1, {"new": 1}, {})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert archive.read(path, "fit", 1).content == {"new": 1}
    with pytest.raises(ValueError, match="not an ordinary file"):
        archive.write(path.parent, "fit", 1, {}, {})
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        archive.write(path.parent / "absent" / "file", "fit", 1, {}, {})


def test_any_truncation_or_flipped_byte_is_refused_or_harmless(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(archive.ArchiveError, match="truncated"):
            archive.read(path, "fit", 1)
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :])
        try:
            found = archive.read(path, "fit", 1)
        except archive.ArchiveError:
            continue
        assert is_intact(found), i


def test_foreign_and_newer_files_are_named(path):
    with pytest.raises(ValueError, match="holds a jaxem 'fit', not a 'checkpoint'"):
        archive.read(path, "checkpoint", 1)
    archive.write(path, "fit", 3, {}, {})
    with pytest.raises(ValueError, match=r"version 3, from a newer jaxem.*upgrade"):
        archive.read(path, "fit", 2)
    np.savez(npz := io.BytesIO(), a=np.ones(2))
    for foreign in (pickle.dumps([1]), b"a,b\n1,2\n", npz.getvalue()):
        path.write_bytes(foreign)
        with pytest.raises(ValueError, match="not a jaxem file"):
            archive.read(path, "fit", 1)


def npy(header, data=b""):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"fortran_order": False, **header})
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("member", "data", "message"),
    [
        (
            "scalar.npy",
            lambda: npy({"descr": "<f8", "shape": (10**6, 10**6)}),
            "claims 8,000,000,000",
        ),
        (
            "scalar.npy",
            lambda: npy({"descr": "O", "shape": (1,)}, pickle.dumps(1)),
            "not real numbers",
        ),
        ("scalar.npy", lambda: bytes(70 << 20), "too large.*unpack"),
        ("jaxem.json", lambda: b" " * (33 << 20), "too large.*header"),
        ("jaxem.json", lambda: b"[" * 100_000, "corrupt"),
        ("jaxem.json", lambda: json.dumps({"format": "jaxem", "kind": "fit"}), "version is None"),
    ],
)
def test_sizes_are_checked_before_memory_is_taken(path, member, data, message):
    rezip(path, {member: data()}, zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        with pytest.raises(archive.ArchiveError, match=message):
            archive.read(path, "fit", 1)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_on_size_can_be_set(path):
    with pytest.raises(ValueError, match=r"too large.*max_bytes"):
        archive.read(path, "fit", 1, max_bytes=100)


def test_fingerprints_tell_models_apart_and_agree_between_processes():
    source = """[
        jaxem.GMM(2), jaxem.GMM(3), jaxem.GMM(2, "diag"), jaxem.GMM(2, floor=0.5),
        jaxem.GMM(2, fixed={"mean": [[0], [1]]}), jaxem.GMM(2, fixed={"mean": [[0], [2]]}),
        *(jaxem.Mixture(Gamma(), 2, optimizer=optax.adam(rate)) for rate in (0.1, 0.2)),
        *(Gamma().replace(f=f) for f in (lambda x: 2 * x, lambda x: 3 * x, {"a", "b"}, object())),
    ]"""
    here = [archive.fingerprint(model) for model in eval(source)]
    assert len(set(here)) == len(here)
    script = (
        "import jaxem, optax; from jaxem.families import Gamma; from jaxem.core import archive\n"
        f"print(*map(archive.fingerprint, {source}))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == here
    assert archive.description(jaxem.Mixture(Gamma(), 2, optimizer=optax.sgd(1.0)))["class"] == (
        "Mixture"
    )
