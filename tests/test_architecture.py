"""Imports run one way, and importing changes nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxem

MAY_IMPORT = {
    "core": set(),
    "engine": {"core"},
    "families": {"core"},
    "models": {"core", "families"},
    "fitting": {"core", "engine"},
    "analysis": {"core", "engine", "fitting"},
    "hierarchy": {"core"},
    "plot": {"core", "engine", "families", "models", "fitting", "analysis", "hierarchy"},
    "sklearn": {"core", "engine", "families", "models", "fitting", "analysis"},
    "storage": {"core", "engine", "families", "models", "fitting"},
    "testing": {"core", "engine", "fitting", "models", "analysis"},
}


def test_imports_run_one_way():
    root = Path(jaxem.__file__).parent
    for path in root.glob("*/**/*.py"):
        layer = path.relative_to(root).parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            for name in names:
                if name.split(".")[0] == "jaxem":
                    assert name.split(".")[1] in MAY_IMPORT[layer] | {layer}, (path, name)


def test_importing_and_fitting_leave_jax_as_it_was():
    script = """
import sys, jax, numpy as np
before = dict(jax.config.values)
import jaxem
assert not jax.live_arrays()
assert not {"matplotlib", "numpyro", "pandas", "sklearn"} & set(sys.modules)
assert jaxem.fit(jaxem.KDE(1.0), np.arange(5.0)).log_prob([0.0]).dtype == np.float64
assert dict(jax.config.values) == before and jax.numpy.ones(1).dtype == np.float32
"""
    subprocess.run([sys.executable, "-c", script], check=True)
