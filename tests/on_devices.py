"""Checks that need a process of their own: four devices, or two hosts with two each."""

import argparse
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from scale_cases import CASES, LENGTHS, STATES, X, assert_same, fitted, in_batches

import jaxem
from jaxem.core.reading import read
from jaxem.engine import iteration, loop, shards


def on_one_host():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    for name in CASES:
        assert_same(fitted(name, mesh=mesh), fitted(name))
    explicit = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))
    expected = fitted("gmm")
    with jax.set_mesh(explicit):
        found = fitted("gmm", mesh=explicit)
        np.testing.assert_allclose(found.log_prob(X), expected.log_prob(X))
    assert_same(found, expected)
    assert_same(fitted("gmm", in_batches(X), mesh=mesh), expected)
    assert_same(fitted("hmm", lengths=None, mesh=mesh), fitted("hmm", lengths=None))
    few = {"data": X[:3], "weights": [1, 2, 3], "init": X[:2]}
    assert_same(*(jaxem.fit(jaxem.KMeans(2), **few, mesh=m) for m in (mesh, None)))
    ours, theirs = (jaxem.fit(CASES["gmm"][0], X, mesh=m) for m in (mesh, None))
    assert ours.objective == pytest.approx(theirs.objective, abs=1e-4)

    with jax.enable_x64():
        model, params = expected.model, expected.params
        source = shards.shard(read(X), expected.origin, 6, shards.read_mesh(mesh))
        arguments = (iteration.begin(model, params), loop.make_settings(model, 0, 9, "em"), source)
        text = jax.jit(loop.iterate, static_argnums=0).lower(9, model, *arguments, 9).as_text()
    assert len(re.findall(r"stablehlo\.(all_\w+|collective\w+)", text)) == 1
    with pytest.raises(ValueError, match="one axis"):
        fitted("gmm", mesh=jax.make_mesh((2, 2), ("a", "b")))


def on_two_hosts(folder):
    mesh, me = jax.make_mesh((4,), ("rows",)), jax.process_index()
    rows, lengths = np.split(X, [1001])[me], np.split(LENGTHS, [3])[me]
    for name in CASES:
        assert_same(fitted(name, rows, lengths, mesh=mesh), fitted(name))
    expected = fitted("gmm")
    assert_same(fitted("gmm", in_batches(rows) if me else rows, mesh=mesh), expected)
    labels = np.split(STATES, [1001])[me]
    assert_same(fitted("gmm", rows, init=labels, mesh=mesh), fitted("gmm", init=STATES))
    fitted("gmm", rows, mesh=mesh, checkpoint=folder / "state", max_iter=3)
    jax.experimental.multihost_utils.sync_global_devices("written")
    assert_same(fitted("gmm", rows, mesh=mesh, checkpoint=folder / "state"), expected)
    with pytest.raises(ValueError, match="infinite in row 0" if me else "process 1 cannot go on"):
        fitted("gmm", rows * [np.inf if me else 1, 1], mesh=mesh)
    with pytest.raises(ValueError, match="differs from process 0 in its columns"):
        fitted("gmm", rows[:, : 2 - me], mesh=mesh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option in ("--coordinator", "--processes", "--process", "--folder"):
        parser.add_argument(option)
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if given.coordinator else 4)
    if given.coordinator:
        address = given.coordinator
        jax.distributed.initialize(address, 2, int(given.process), coordinator_bind_address=address)
        on_two_hosts(Path(given.folder))
    else:
        on_one_host()
    print("all agree")
