"""A mesh of devices, and of hosts, gives the fit that one device does."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKS = Path(__file__).with_name("on_devices.py")
LAUNCHER = Path(__file__).parents[1] / "examples/cluster/on_one_machine.py"


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


@pytest.fixture
def namespaces():
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rnu", "true"]):
        pytest.skip("needs Linux namespaces, to keep every socket on loopback")


def test_four_devices():
    assert output_of(CHECKS).count("all agree") == 1


def test_two_hosts(namespaces, tmp_path):
    assert output_of(LAUNCHER, CHECKS, "--folder", tmp_path).count("all agree") == 2


def test_the_launch_example(namespaces):
    summary = output_of(LAUNCHER)
    assert "converged" in summary and "100,000 rows" in summary
