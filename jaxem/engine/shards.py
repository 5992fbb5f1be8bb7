"""Blocks dealt among the devices of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxem.core.data import Dataset
from jaxem.core.model import Largest
from jaxem.core.module import Module
from jaxem.core.precision import wide
from jaxem.engine import hosts
from jaxem.engine.blocks import Blocks, Layout, layout_for, pack, per_row, round_up

_AXIS = "rows"


class Shards(Module):
    """One `Blocks` on each device, stacked along a first axis that the mesh splits."""

    def __init__(self, blocks: Blocks, total_weight: Any, mesh: Mesh) -> None:
        self.blocks, self.total_weight, self.mesh = blocks, total_weight, mesh

    def total(self, reduce: Callable[[Any, Blocks], Any], args: Any) -> Any:
        """`reduce(args, blocks)` on every device, merged by one `psum`."""

        def on_device(args: Any, blocks: Blocks) -> Any:
            return _all_reduce(reduce(args, jax.tree.map(lambda a: a[0], blocks)), self.mesh.size)

        # JAX's check of which values vary would make every scan in a model declare its carry, and
        # would have `grad` sum across devices a second time.
        specs: Any = {"in_specs": (PartitionSpec(), PartitionSpec(_AXIS))}
        specs |= {"out_specs": PartitionSpec(), "check_vma": False}
        return jax.shard_map(on_device, mesh=self.mesh, **specs)(args, self.blocks)


def read_mesh(mesh: Any) -> Mesh | None:
    """The user's devices as a mesh of our own, whatever the name and type of the axis."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}; make one with "
            "jax.make_mesh((jax.device_count(),), ('rows',))"
        )
    if len(mesh.axis_names) != 1:
        raise ValueError(f"mesh must have one axis, for the rows, not {dict(mesh.shape)}")
    n_hosts = len({device.process_index for device in mesh.devices.flat})
    if not mesh.local_devices or 1 < n_hosts < jax.process_count():
        raise ValueError("mesh must have devices of this process alone, or of every process")
    return Mesh(mesh.devices, (_AXIS,))


def shard(data: Dataset, origin: np.ndarray, width: int, mesh: Mesh) -> Shards:
    """Deal this process's rows evenly among its devices, cutting only between sequences."""
    devices = mesh.local_devices
    edges = np.arange(len(devices) + 1) * len(data) // len(devices)
    if data.lengths is not None:
        ends = np.r_[0, data.ends]
        edges = ends[ends.searchsorted(edges)]
    # A device with no rows gets one that does not count.
    sizes = np.diff(edges)
    parts = [
        data.window(int(a), int(a + n)) if n else data.window(0, 1)
        for a, n in zip(edges, sizes, strict=False)
    ]

    def everyone(values: list[Any]) -> np.ndarray:
        most = np.max(values, axis=0)
        return hosts.gathered(most).max(axis=0) if hosts.spans_hosts(mesh) else most

    layouts = [layout_for(width, part) for part in parts]
    steps, lanes = everyone([(a.size // a.lanes, -a.lanes) for a in layouts]).tolist()
    layout = Layout(steps * -lanes, -lanes)
    capacity = round_up(int(everyone([layout.n_blocks(part) for part in parts])), steps=8)

    def place(part: Dataset, size: int, device: Any) -> Blocks:
        with jax.default_device(device):
            blocks = pack(part, origin, layout, capacity)
        if data.weights is None and data.lengths is not None and blocks.weights is None:
            weights = per_row(part.counts, blocks.shape, blocks.x.dtype, padding=0)
            blocks = blocks.replace(weights=weights)  # Another device's lanes may need padding.
        if size == 0:
            weights = None if blocks.weights is None else np.zeros_like(blocks.weights)
            blocks = blocks.replace(n_rows=np.array(0), weights=weights)
        return jax.tree.map(lambda a: jax.device_put(a[None], device), blocks)

    def stack(*leaves: jax.Array) -> jax.Array:
        shape, sharding = (
            (mesh.size, *leaves[0].shape[1:]),
            NamedSharding(mesh, PartitionSpec(_AXIS)),
        )
        return jax.make_array_from_single_device_arrays(shape, sharding, list(leaves))

    blocks = jax.tree.map(stack, *map(place, parts, sizes, devices))
    return Shards(blocks, np.array(data.total_weight, wide()), mesh)


def _all_reduce(totals: Any, n_devices: int) -> Any:
    """Add across devices. Each writes a `Largest` in a slot of its own, and then all choose."""

    def is_largest(node: Any) -> bool:
        return isinstance(node, Largest)

    def in_slot(value: Any) -> Any:
        return (
            jnp.zeros((n_devices, *value.shape), value.dtype).at[lax.axis_index(_AXIS)].set(value)
        )

    def spread(node: Any) -> Any:
        return jax.tree.map(in_slot, node) if is_largest(node) else node

    def choose(node: Any) -> Any:
        return jax.tree.map(lambda a: a[node.key.argmax()], node) if is_largest(node) else node

    vector, unravel = ravel_pytree(jax.tree.map(spread, totals, is_leaf=is_largest))
    return jax.tree.map(choose, unravel(lax.psum(vector, _AXIS)), is_leaf=is_largest)
