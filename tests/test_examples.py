"""Every example runs from an empty folder, as a script and as a notebook, and saves its figures."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jupytext
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("[0-9][0-9]_*.py"))
WINE = EXAMPLES[8]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)
    pyplot.close("all")
    jax.clear_caches()


def test_there_are_ten_and_the_manual_lists_them():
    page = (WINE.parents[1] / "docs/examples.md").read_text(encoding="utf-8")
    assert len(EXAMPLES) == 10 and all(example.name in page for example in EXAMPLES)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_the_example_runs_as_a_notebook(example, monkeypatch):
    """A kernel has no `__file__` and its own arguments, and starts beside the notebook's data."""
    Path("data").symlink_to(example.parent / "data")
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    cells, namespace = jupytext.read(example).cells, {"__name__": "__main__"}
    assert cells[0].cell_type == "markdown" and any("$" in cell.source for cell in cells)
    for cell in cells:
        if cell.cell_type == "code":
            exec(compile(cell.source, example.name, "exec"), namespace)
    assert list(Path("figures").glob(f"{example.name[:2]}_*.png"))
    for saved in Path("figures").iterdir():
        with Image.open(saved) as image:
            assert np.asarray(image.convert("L")).std() > 5


@pytest.mark.slow
def test_an_example_finds_its_data_from_any_folder():
    environment = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run([sys.executable, EXAMPLES[5]], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    assert b"log-likelihood -1989.946" in done.stdout and Path("figures/06_squarem.png").exists()


@pytest.mark.slow
def test_the_wine_example_reproduces_the_references(data_folder, references, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(WINE), str(data_folder / "winequality-red.csv")])
    found = runpy.run_path(str(WINE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "fixed acidity and density: 0.668" in printed
    assert "fixed acidity and pH: -0.683" in printed
    assert "Trained on 1000 rows" in printed and "Predicted 500 rows" in printed
    for version in ("raw", "standardised"):
        share = references["wine_pca"][version]["cumulative"][1]
        assert found["kept"][version] == pytest.approx(share, rel=1e-9)
        assert f"keep {share:.1%} of the {version}" in printed
        best = [entry["best_inertia"] for entry in references["wine_kmeans"][version].values()]
        np.testing.assert_allclose(found["elbows"][version].table["inertia"], best, rtol=1e-3)
