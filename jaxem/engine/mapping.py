"""A result for every row, block by block and on every core, as predictions need."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxem.core.data import Dataset
from jaxem.core.precision import wide
from jaxem.engine.blocks import Blocks, Layout, comparable, layout_for, pack, to_device
from jaxem.engine.hoist import hoist
from jaxem.engine.reduction import Term, as_index, compiled
from jaxem.engine.threads import n_workers, stream_map

_MOST_CELLS_BARE = 2**12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """Arguments flattened once, which `jit` then takes without calling back into Python."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        """Flatten `tree`."""
        return cls(*jax.tree.flatten(tree))

    @property
    def tree(self) -> Any:
        """The arguments again."""
        return jax.tree.unflatten(self.structure, self.leaves)


def map_rows(
    term: Term,
    args: Flat,
    data: Dataset,
    origin: Any,
    width: int,
    like: Dataset | None = None,
    keep: Callable[[Any], Any] | None = None,
) -> Any:
    """`term(*args, batch)`, a pytree with one entry per row, for all the data as NumPy arrays.

    A sample is laid out `like` the data that it came from, so that one program serves both.
    `keep` cuts each piece's results down to what is wanted.
    """
    like = data if like is None else like
    layout = layout_for(width, like)
    n_blocks, most = layout.n_blocks(data), layout.n_blocks(like)
    capacity = 1 if most == 1 else 8 if most <= 128 else 32
    args = jax.tree.map(to_device, args) if n_blocks > capacity else args
    program = compiled(_map_blocks, term, brief=capacity == 1)

    def of_rows(rows: Dataset) -> Any:
        if capacity > 1 and rows.index is None:  # A piece and a sample both have one.
            rows = dataclasses.replace(rows, index=rows.row_numbers)
        few = _bare(rows, origin, layout) if capacity == 1 else None
        out = program(args, few or pack(rows, origin, layout, capacity))
        places = layout.places(rows)
        out = jax.tree.map(lambda a: np.asarray(a)[places], out)
        return out if keep is None else keep(out)

    if n_blocks <= capacity:
        return jax.tree.map(np.array, of_rows(data.loaded() if data.is_streamed else data))
    results, start = None, 0
    for part in stream_map(of_rows, data.pieces(capacity * layout.size), n_workers()):
        if start == 0:
            results = jax.tree.map(lambda a: np.empty((len(data), *a.shape[1:]), a.dtype), part)
        for whole, values in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            whole[start : start + len(values)] = values
        start += len(values)
    return results


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bare:
    """One block of rows, so few that the program packs them sooner than NumPy would."""

    x: Any
    origin: Any
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    missing: int = dataclasses.field(metadata={"static": True})

    def packed(self) -> Blocks:
        """The block, from within a traced function. Its padding has weight, so it is for maps."""
        rows = Dataset(self.x, self.dtype, missing=self.missing)
        return pack(rows, self.origin, Layout(len(self.x)))


def _bare(data: Dataset, origin: np.ndarray, layout: Layout) -> _Bare | None:
    """Data that fits one block as it is, if it is a few plain rows in memory."""
    extras = (data.weights, data.index, data.labels, data.lengths)
    is_plain = isinstance(data.x, np.ndarray) and all(extra is None for extra in extras)
    if not is_plain or data.x.size > _MOST_CELLS_BARE or wide() != np.float64:
        return None
    origin = comparable(origin, data)
    x = np.empty((layout.size, data.n_columns), origin.dtype)
    x[: len(data)], x[len(data) :] = data.x, data.x[-1]
    return _Bare(x, origin, data.dtype, data.missing)


def _map_blocks(term: Term, args: Flat, source: Blocks | _Bare) -> Any:
    blocks, arguments = source.packed() if isinstance(source, _Bare) else source, args.tree
    if len(blocks.x) == 1:
        return term(*arguments, blocks.batch(as_index(0)))
    one, shapes = hoist(lambda i: term(*arguments, blocks.batch(i)), as_index(0))

    def store(i: Any, out: Any) -> Any:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return jax.tree.map(put, out, one(as_index(i)))

    out = jax.tree.map(lambda s: jnp.zeros((len(blocks.x), *s.shape), s.dtype), shapes)
    out = lax.fori_loop(0, blocks.n_used, store, out)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2), out)
