"""A fit that was stopped goes on to the answer of one that was not."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scale_cases import CASES, X, assert_same, fitted, in_batches

import jaxem
from jaxem.engine import driver, monitor

LONG = {"max_iter": 40, "algorithm": "squarem"}


def interrupt_after(monkeypatch, is_due):
    def count(self, n_passes, objective):
        if is_due():
            raise KeyboardInterrupt

    monkeypatch.setattr(monitor.Monitor, "count", count)


def test_ctrl_c_then_resuming_redoes_no_pass(tmp_path, monkeypatch):
    file, passes = tmp_path / "state", []

    def rows():
        passes.append(1)
        return [X]

    expected = fitted("gmm", rows, **LONG)
    n_whole, _ = len(passes), passes.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, lambda: len(passes) == 9)
        fitted("gmm", rows, checkpoint=file, **LONG)
    found = fitted("gmm", rows, checkpoint=file, **LONG)
    np.testing.assert_array_equal(found.history, expected.history)
    assert_same(found, expected)
    assert len(passes) == n_whole + 2  # Counting and checking the rows.


def test_a_default_search_resumes_to_the_same_winner(tmp_path, monkeypatch):
    file, model = tmp_path / "state", CASES["gmm"][0]
    monkeypatch.setattr(driver, "_ONE_DISPATCH", 1)
    options = {"n_init": 6, "tol": 0, "max_iter": 200, "algorithm": "em", "warn": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, file.exists)
        jaxem.fit(model, X, checkpoint=file, **options)
    assert_same(jaxem.fit(model, X, checkpoint=file, **options), jaxem.fit(model, X, **options))


def test_more_iterations_go_on_from_the_end(tmp_path):
    fitted("gmm", checkpoint=tmp_path / "state", max_iter=3)
    assert_same(fitted("gmm", checkpoint=tmp_path / "state"), fitted("gmm"))


def test_a_version_1_file_resumes(tmp_path):
    """The fixture is that of `fitted("gmm", max_iter=3)`."""
    shutil.copy(Path(__file__).with_name("fixtures") / "v1.checkpoint", tmp_path / "state")
    assert_same(fitted("gmm", checkpoint=tmp_path / "state"), fitted("gmm"))


def test_another_fits_checkpoint_is_refused_and_kept(tmp_path):
    file, other = tmp_path / "state", X.copy()
    other[1234, 1] += 1e-9
    fitted("gmm", checkpoint=file)
    before = file.read_bytes()
    cases = [
        ("another model", "kmeans", {}),
        ("other data", "gmm", {"data": other}),
        ("other data", "gmm", {"weights": np.arange(len(X)) + 1}),
        ("another init", "gmm", {"init": X[:3]}),
    ]
    for message, name, options in cases:
        with pytest.raises(ValueError, match=message):
            fitted(name, checkpoint=file, **options)
    assert file.read_bytes() == before
    file.write_bytes(before[:-50])
    with pytest.raises(ValueError, match="truncated"):
        fitted("gmm", checkpoint=file)
    with pytest.raises(ValueError, match="folder"):
        fitted("gmm", checkpoint=tmp_path / "absent" / "state")


KILLED = """
import os, signal, sys, numpy as np
from scale_cases import X, fitted, in_batches
module, name = (np.lib.format, "write_array") if sys.argv[2] == "write" else (os, "replace")
real, calls = getattr(module, name), []
def dying(*args, **options):
    real(*args, **options)
    calls.append(1)
    if len(calls) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
setattr(module, name, dying)
fitted("gmm", in_batches(X), checkpoint=sys.argv[1], checkpoint_every=0, max_iter=40,
       algorithm="squarem")
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", [("run", "6"), ("write", "130")], ids=lambda m: m[0])
def test_a_killed_fit_resumes(moment, tmp_path):
    file = tmp_path / "state"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", KILLED, file, *moment]
    assert subprocess.call(command, env=os.environ | {"PYTHONPATH": path}) == -signal.SIGKILL
    assert 1 < len(np.load(file)["latest/0/history/0"]) < 10
    found = fitted("gmm", in_batches(X), checkpoint=file, **LONG)
    np.testing.assert_array_equal(found.history, fitted("gmm", in_batches(X), **LONG).history)
