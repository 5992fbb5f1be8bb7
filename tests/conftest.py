"""Data for the tests. JAXEM_DATA names the folder of reference data."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled program holds memory mappings, of which Linux allows a process 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def data_folder():
    folder = Path(os.environ.get("JAXEM_DATA", "unset"))
    if not (folder / "references.json").exists():
        reason = "JAXEM_DATA does not name a folder with references.json"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


@pytest.fixture(scope="session")
def references(data_folder):
    return json.loads((data_folder / "references.json").read_text())


@pytest.fixture(scope="session")
def load(data_folder):
    """Read the first columns of a reference file, with NaN for NA."""

    def read(name, n_columns=None):
        x = np.genfromtxt(data_folder / name, delimiter=",", skip_header=1, ndmin=2)
        return x[:, :n_columns]

    return read


@pytest.fixture(scope="session")
def faithful():
    x = np.loadtxt(ROOT / "examples/data/faithful.csv", delimiter=",", skiprows=1)
    x.flags.writeable = False
    return x
