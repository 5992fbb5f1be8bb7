"""The one reduction: a sum over blocks of rows. It alone shares them among threads and devices."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxem.core.data import Dataset
from jaxem.core.model import Largest
from jaxem.core.precision import wide
from jaxem.engine import hosts
from jaxem.engine.blocks import Blocks, Layout, pack
from jaxem.engine.hoist import hoist
from jaxem.engine.shards import Shards
from jaxem.engine.threads import n_workers, parallel_map, stream_map

Term = Callable[..., Any]
"""A function of some arguments and, last, a batch."""

_MOST_NUMBERS_IF_TINY = 2**15


def jit(
    function: Callable[..., Any], *static: Any, brief: bool = False, tiny: bool = False
) -> Callable[..., Any]:
    """`function` under `jit`, with its first arguments fixed and its products in full precision.

    A `brief` program does so little work that compiling it is most of its cost. A `tiny` one
    does less still, and its machine code is not optimised at all.
    """

    def traced(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*static, *args)

    traced.__name__ = function.__name__
    # Each core already has its own rows; XLA splitting a block again only makes cores wait.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    options["xla_cpu_prefer_vector_width"] = 512  # XLA stops at 256 bits, whatever the CPU has.
    if tiny and jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0  # A third of the time again.
    if brief and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False  # Compiles in half the time.
    return jax.jit(traced, compiler_options=options)


compiled = functools.cache(jit)
"""The same for a module-level function, whose programs are then kept."""


class RowSum(NamedTuple):
    """A sum over rows that a term leaves to the reduction.

    Adding blocks elementwise and summing once at the end is vectorised and wide throughout, which
    XLA's sum of a short vector is not.
    """

    terms: Any


def merge(first: Any, second: Any) -> Any:
    """The statistics of two sets of rows together."""

    def one(a: Any, b: Any) -> Any:
        if isinstance(a, Largest):
            return jax.tree.map(functools.partial(jnp.where, b.key > a.key), b, a)
        return a + jnp.asarray(b, a.dtype)

    return jax.tree.map(one, first, second, is_leaf=_is_largest)


def reduce_blocks(term: Term, args: tuple[Any, ...], blocks: Blocks, start: Any, stop: Any) -> Any:
    """Merge `term(*args, batch)` over a range of blocks, losing no digits as the range grows."""
    one, shapes = hoist(lambda i: term(*args, blocks.batch(i)), as_index(start))
    total = _fold(one, shapes, start, stop) if len(blocks.x) > 1 else _fold(one, shapes, 0, 1)
    return jax.tree.map(
        lambda node: node.terms.sum() if isinstance(node, RowSum) else node,
        total,
        is_leaf=lambda node: isinstance(node, RowSum),
    )


def reduce_all(term: Term, args: tuple[Any, ...], source: Blocks | Shards) -> Any:
    """Merge `term(*args, batch)` over all the blocks, on one device or on many."""
    if isinstance(source, Shards):
        return source.total(functools.partial(reduce_all, term), args)
    return reduce_blocks(term, args, source, 0, source.n_used)


def _fold(one: Callable[[Any], Any], shapes: Any, start: Any, stop: Any) -> Any:
    def empty(shape: Any) -> Any:
        if isinstance(shape, Largest):
            zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shape)
            return zeros._replace(key=zeros.key - jnp.inf)
        return jnp.zeros(shape.shape, wide())

    zero = jax.tree.map(empty, shapes, is_leaf=_is_largest)

    if isinstance(stop, int) and stop == 1:
        return merge(zero, one(as_index(0)))
    if wide() == np.float64:
        return lax.fori_loop(start, stop, lambda i, total: merge(total, one(as_index(i))), zero)

    def add_compensated(i: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        """Kahan's sum, for where there is no float64 to add in."""
        total, lost = carry
        part = merge(lost, one(as_index(i)))
        new = merge(total, part)
        return new, jax.tree.map(
            lambda p, n, t: p if _is_largest(p) else jnp.nan_to_num(p - (n - t)),
            *(part, new, total),
            is_leaf=_is_largest,
        )

    return lax.fori_loop(start, stop, add_compensated, (zero, zero))[0]


class Passes(Protocol):
    """How an iteration reaches the data: from inside one program, or from the host."""

    total_weight: Any

    def total(self, term: Term, *args: Any) -> Any:
        """`term(*args, batch)` merged over all the data."""

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, compiled."""

    def loop(self, is_done: Callable[[Any], Any], step: Callable[[Any], Any], value: Any) -> Any:
        """Apply `step` until `is_done`."""


class TracedPasses:
    """Passes inside one compiled program, which suits small data and accelerators."""

    def __init__(self, blocks: Blocks | Shards) -> None:
        self.blocks, self.total_weight = blocks, blocks.total_weight

    def total(self, term: Term, *args: Any) -> Any:
        return reduce_all(term, args, self.blocks)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def loop(self, is_done: Callable[[Any], Any], step: Callable[[Any], Any], value: Any) -> Any:
        return lax.while_loop(lambda v: ~is_done(v), step, value)


class HostPasses:
    """Passes driven from the host, with each core on its own share of the blocks.

    A share is cut into pieces of at most `most_blocks`, between which Ctrl-C can act. Unless the
    layout is to be kept, each piece is laid out afresh in each pass, and the data is never copied
    whole. That is how streamed data is read, and the devices of a `mesh` take its pieces in turn.
    """

    def __init__(
        self,
        data: Dataset,
        origin: np.ndarray,
        layout: Layout,
        most_blocks: int,
        keep: bool,
        mesh: Mesh | None = None,
    ) -> None:
        self.total_weight = jax.device_put(np.array(data.total_weight, wide()))
        n_blocks, workers = layout.n_blocks(data), n_workers()
        n_pieces = min(n_blocks, workers * -(-n_blocks // (workers * most_blocks)))
        edges = np.arange(n_pieces + 1) * n_blocks // n_pieces
        pieces = list(itertools.pairwise(edges.tolist()))
        self.rounds = [pieces[i : i + workers] for i in range(0, n_pieces, workers)]
        self.data, self.origin, self.layout, self.mesh = data, origin, layout, mesh
        self.capacity = int(np.diff(edges).max())
        if data.is_streamed:  # A piece that spanned two chunks would have to be copied.
            self.capacity = 1 << (self.capacity.bit_length() - 1)
        self._kept = jax.device_put(pack(data, origin, layout)) if keep else None

    def total(self, term: Term, *args: Any) -> Any:
        reduce = compiled(reduce_blocks, term)

        def of_kept(piece: tuple[int, int]) -> Any:
            return jax.block_until_ready(reduce(args, self._kept, *piece))

        def of_rows(piece: tuple[Dataset, Any]) -> Any:
            rows, device = piece
            with jax.default_device(device):
                blocks = pack(rows, self.origin, self.layout, self.capacity, self.data.is_streamed)
                return jax.device_get(reduce(args, blocks, 0, self.layout.n_blocks(rows)))

        add = functools.partial(self.call, merge)
        if self._kept is not None:
            parts = (part for pieces in self.rounds for part in parallel_map(of_kept, pieces))
            return functools.reduce(add, parts)
        devices = (
            self.mesh.local_devices if self.mesh else [jax.config.values["jax_default_device"]]
        )
        pieces = zip(self.data.pieces(self.capacity * self.layout.size), itertools.cycle(devices))
        with hosts.together(self.mesh):
            own = functools.reduce(add, stream_map(of_rows, pieces, max(n_workers(), len(devices))))
        if not hosts.spans_hosts(self.mesh):
            return own
        everyone = hosts.gathered(own)
        parts = (jax.tree.map(operator.itemgetter(i), everyone) for i in range(jax.process_count()))
        return functools.reduce(add, parts)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
        return compiled(function, brief=True, tiny=size <= _MOST_NUMBERS_IF_TINY)(*args)

    def loop(self, is_done: Callable[[Any], Any], step: Callable[[Any], Any], value: Any) -> Any:
        while not np.asarray(is_done(value)):
            value = step(value)
        return value


def as_index(i: Any) -> Any:
    """A block's number in one type, whatever loop it came from."""
    return jnp.asarray(i).astype(jax.dtypes.canonicalize_dtype(np.int64))


def _is_largest(node: Any) -> bool:
    return isinstance(node, Largest)
