"""The iteration driven from the host, which adds threads, progress and Ctrl-C."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.core.precision import wide
from jaxem.core.source import CHUNK_CELLS
from jaxem.engine import iteration
from jaxem.engine.blocks import Blocks, layout_for, pack, per_row
from jaxem.engine.iteration import State
from jaxem.engine.loop import iterate
from jaxem.engine.mapping import Flat, map_rows
from jaxem.engine.monitor import Monitor
from jaxem.engine.reduction import HostPasses, Term, compiled, reduce_all
from jaxem.engine.shards import Shards, shard
from jaxem.engine.verdict import Level, Settings, Status

# Costs are rough nanoseconds on one core. They are estimated, never timed, so that what a fit
# does depends on its seed and not on the machine's load.
_PASS_OVERHEAD = 2e4
_WORTH_THREADS = 1.5e6
_ONE_DISPATCH = 2e8
_SLOTS = 256
_CORES_IN_ACCELERATOR = 100

# The second M-step from labels takes its moments about the right means.
_STEPS_FROM_LABELS = 2


Source = Blocks | Shards | HostPasses

Watch = Callable[["Path"], None]


class Path:
    """One start's state, and the objectives that led to it. Making one waits for the state."""

    def __init__(self, state: State, history: tuple[float, ...] = ()) -> None:
        self.state, self.history, self.scalars = state, history, state.scalars

    @property
    def status(self) -> Status:
        """Why the path stopped, if it has."""
        return Status(int(self.scalars.status))

    @property
    def objective(self) -> float:
        """The last accepted objective."""
        return self.scalars.level.objective

    @property
    def params(self) -> Params:
        """The last accepted θ, as NumPy arrays."""
        return jax.tree.map(np.array, self.state.params)

    def resumed(self, **changes: Any) -> "Path":
        """This path, set running again."""
        return Path(self.state.with_scalars(status=Status.RUNNING, **changes), self.history)


def pass_cost(width: int, data: Dataset) -> float:
    """About how many nanoseconds one core takes for one pass."""
    per_value = (1 + data.n_columns / 32) * data.dtype.itemsize / 3 * (1 + 2 * data.missing)
    n_rows = data.outline.n_rows if data.outline else len(data)
    return _PASS_OVERHEAD + n_rows * width * per_value


def origin_for(model: LatentVariableModel, data: Dataset) -> np.ndarray:
    """The point to centre the data on."""
    return data.summary.centre if model.shift_invariant else np.zeros(data.n_columns)


class Driver:
    """Runs one model on one data set, from any number of starts.

    Small data, and any data on an accelerator or a mesh, takes many steps in each dispatch.
    Streamed data, and large data on a CPU, takes one at a time, shared among the cores. `example`
    is one of the starts, and `whole` is the data of which `data` may be a sample.
    """

    def __init__(
        self,
        model: LatentVariableModel,
        data: Dataset,
        example: Start,
        monitor: Monitor,
        whole: Dataset,
        mesh: Mesh | None = None,
    ) -> None:
        self.model, self.data, self.monitor, self.mesh = model, data, monitor, mesh
        self.width = model.width(example.params, data.n_columns)
        self.cost = pass_cost(self.width, data)
        self.whole, self.origin = whole, origin_for(model, whole)
        self.layout = layout_for(self.width, data)
        is_small = self.cost < _WORTH_THREADS or jax.default_backend() != "cpu"
        self.in_one_program = is_small and mesh is None and not data.is_streamed
        self._fresh: State | None = None
        self._last_specialised: tuple[Params, Any] = (None, None)
        self.source: Source
        if self.in_one_program:
            self.source = pack(data, self.origin, self.layout)
            if example.labels is not None and data.labels is None:
                # One program then serves both to turn labels into a start and to go on from it.
                self.source = self._labelled(np.full(len(data), -1))
        elif data.is_streamed or (data.outline and data.outline.is_streamed):
            self.source = self._from_host(data, keep=False)
        elif mesh is not None:
            self.source = shard(data, self.origin, self.width, mesh)
        else:
            # Where laying out a piece is a small part of the work on it, keep no copy.
            is_light = self.width < 16 * data.n_columns or data.x.size < 2**23
            self.model, self.source = jax.device_put(model), self._from_host(data, keep=is_light)

    def begin(self, start: Start, settings: Settings) -> Path:
        """A path at its start, not yet evaluated."""
        path = self._path(jax.tree.map(self._as_float, start.params))
        if start.labels is None:
            return path
        labels, known = start.labels, self.data.labels
        source = self._labelled(labels if known is None else np.where(known < 0, labels, known))
        path = self._steps(path, settings._replace(checked=False), _STEPS_FROM_LABELS, source)
        return self._path(self.model.loosened(jax.tree.map(np.asarray, path.state.probe)))

    def advance(
        self, path: Path, settings: Settings, n_steps: float = np.inf, watch: Watch | None = None
    ) -> Path:
        """Go on for `n_steps` steps, or until the path stops. `watch` sees each dispatch's end."""
        path = self._steps(path, settings, n_steps, self.source, watch)
        while path.status == Status.DECREASED:
            fall, noise = path.objective - path.scalars.rejected, self._measure_noise(path)
            if not path.scalars.measured < fall <= noise:
                break
            path = self._steps(path.resumed(measured=noise), settings, n_steps, self.source, watch)
        return path

    def total(self, term: Term, *args: Any) -> Any:
        """`term(model, *args, batch)` merged over the data."""
        if isinstance(self.source, HostPasses):
            return self.source.total(term, self.model, *args)
        return compiled(reduce_all, term, brief=True)((self.model, *args), self.source)

    def rows(self, term: Term, params: Params) -> Any:
        """`term(model, params, batch)` for every row, whatever its weight."""
        params = params if self.mesh is None else jax.device_get(params)
        data, like = self.data, None
        if data.lengths is None:
            data, like = dataclasses.replace(data, weights=None), max(data, self.whole, key=len)
        return map_rows(term, Flat.of((self.model, params)), data, self.origin, self.width, like)

    def level(self, params: Params, settings: Settings) -> Level:
        """The objective at `params`."""
        return self._steps(self._path(params), settings, 1, self.source).scalars.level

    def _path(self, params: Params) -> Path:
        if self._fresh is None:
            self._fresh = iteration.begin(self.model, params)
        return Path(self._fresh._replace(params=params, probe=params, fallback=params))

    def _steps(
        self,
        path: Path,
        settings: Settings,
        n_steps: float,
        source: Source,
        watch: Watch | None = None,
    ) -> Path:
        history = list(path.history)
        if isinstance(source, HostPasses):
            settings = jax.device_put(settings)
        while n_steps > 0 and path.status == Status.RUNNING:
            before = path.scalars
            if not isinstance(source, HostPasses):
                cores = 1 if jax.default_backend() == "cpu" else _CORES_IN_ACCELERATOR
                n = int(min(n_steps, _SLOTS, max(cores * _ONE_DISPATCH / self.cost, 8)))
                arguments = (self.model, path.state, settings, source, n)
                state, objectives = compiled(iterate, _SLOTS, brief=True)(*arguments)
                path = Path(state)
            else:
                n, path = 1, self._host_step(path, settings, source)
                objectives = [path.objective]
            gained = np.asarray(objectives)[: int(path.scalars.n_iter - before.n_iter)]
            history += gained.tolist()
            if watch is not None:
                watch(Path(path.state, tuple(history)))
            self.monitor.count(int(path.scalars.n_passes - before.n_passes), path.objective)
            n_steps -= n
        path.history = tuple(history)
        return path

    def _host_step(self, path: Path, settings: Settings, source: HostPasses) -> Path:
        """One step, with the model's faster kernel if that is accurate before and after it."""
        if (fast := self._specialised(path.state.probe)) is not None:
            after = Path(iteration.step(fast, path.state, settings, source))
            is_jump = after.scalars.phase == iteration.JUMP
            has_failed = after.status in (Status.DECREASED, Status.NOT_FINITE)
            result = after.state.fallback if is_jump else after.state.probe
            if not has_failed and self._specialised(result) is not None:
                return after
        return Path(iteration.step(self.model, path.state, settings, source))

    def _specialised(self, params: Params) -> LatentVariableModel | None:
        if wide() != np.float64:
            return None
        last = self._last_specialised
        if last[0] is not params:
            last = params, self.model.specialised(jax.tree.map(np.asarray, params), self.data)
            self._last_specialised = last
        return last[1]

    def _measure_noise(self, path: Path) -> float:
        """How far the objective moves when θ changes only in its last digits.

        A log-density can lose digits inside, as x·log λ - log x! does for large counts. No formula
        foresees that, so it is measured before a fall is blamed on the model.
        """
        rng, eps = np.random.default_rng(0), np.finfo(min(self.data.dtype, wide())).eps
        settings = Settings(0.0, False, 0, np.inf, True)

        def nudge(value: np.ndarray) -> np.ndarray:
            return (value * (1 + eps * rng.uniform(-4, 4, value.shape))).astype(value.dtype)

        levels = [self.level(jax.tree.map(nudge, path.params), settings) for _ in range(8)]
        return 4 * float(np.ptp([level.objective for level in levels]))

    def _from_host(self, data: Dataset, keep: bool) -> HostPasses:
        rows = (
            _ONE_DISPATCH
            / pass_cost(self.width, dataclasses.replace(data, outline=None))
            * len(data)
        )
        most_cells = CHUNK_CELLS if data.is_streamed else 2**21  # A stream is seldom copied.
        rows = rows if keep else min(rows, most_cells / data.n_columns)
        return HostPasses(
            data, self.origin, self.layout, 1 + int(rows / self.layout.size), keep, self.mesh
        )

    def _labelled(self, labels: np.ndarray) -> Source:
        data = dataclasses.replace(self.data, labels=labels)
        if isinstance(self.source, HostPasses):
            return self._from_host(data, keep=False)
        if data.lengths is not None or not isinstance(self.source, Blocks):
            return pack(data, self.origin, self.layout)
        return self.source.replace(labels=per_row(labels, self.source.shape, np.int32))

    def _as_float(self, value: Any) -> np.ndarray:
        value = np.asarray(value)
        return value.astype(min(np.result_type(value, self.data.dtype), wide()), copy=False)
