"""Restarts: many short runs, of which only the best few are finished."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Params, Start
from jaxem.engine.driver import Driver, Path, Watch
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import parallel_map
from jaxem.engine.verdict import Settings, Status
from jaxem.fitting.checkpoint import Checkpoint
from jaxem.fitting.density import modes

ROUND = 16
"""Starts that compete at one time."""

# The share of a round that takes each stage, and the steps in it.
_STAGES = ((1, 12), (1 / 4, 36), (1 / 16, 100))
STEPS_PER_START = 2 + sum(share * steps for share, steps in _STAGES)
_FINALISTS, _KEPT = 3, 6
_PATIENCE = 8


class Contest:
    """The starts of one model on one data set.

    Args:
        model: The model, already adapted.
        data: The rows to run on.
        whole: All the data, of which `data` may be a sample. Flaws are judged against it.
        example: Any start.
        wide: The model's `widened` form, to run in its place.
        explain: Makes the error for a path whose objective fell, which ends the whole search.
        mesh: The devices among which to share `data`.
    """

    def __init__(
        self,
        model: LatentVariableModel,
        data: Dataset,
        whole: Dataset,
        example: Start,
        settings: Settings,
        monitor: Monitor,
        wide: LatentVariableModel | None,
        explain: Callable[["Contest", Path], Exception],
        mesh: Mesh | None = None,
    ) -> None:
        self.model, self.data, self.whole, self.settings = model, data, whole, settings
        self.capacity, self.explain = wide.n_components if wide else None, explain
        self.driver = Driver(wide or model, data, self._pad(example), monitor, whole, mesh)
        self.paths: list[Path] = []
        self._flaws: dict[Path, list[str]] = {}

    def params(self, path: Path) -> Params:
        """The path's θ, without any padding."""
        if self.capacity is None:
            return path.params
        return jax.tree.map(lambda a: a[: self.model.n_components], path.params)

    def flaws(self, path: Path) -> list[str]:
        """Why the path's θ is degenerate, if it is."""
        if path not in self._flaws:
            rows = None
            if self.data is not self.whole and not self.model.hard:
                labels = self.driver.rows(modes, path.state.params)[0]
                rows = np.bincount(labels, minlength=self.model.n_components)
            self._flaws[path] = self.model.flaws(self.params(path), self.whole.stand_in, rows)
        return self._flaws[path]

    def begin(self, start: Start) -> Path:
        """A path at its start."""
        return self.driver.begin(self._pad(start), self.settings)

    def run(self, start: Start, n_steps: float = np.inf) -> Path:
        """Follow one start."""
        return self.advance(self.begin(start), n_steps)

    def advance(self, path: Path, n_steps: float = np.inf, watch: Watch | None = None) -> Path:
        """Follow a path further."""
        path = self.driver.advance(path, self.settings, n_steps, watch)
        if path.status == Status.DECREASED:
            raise self.explain(self, path)
        return path

    def play(self, starts: Sequence[Start], n_stages: int = len(_STAGES)) -> list[Path]:
        """One round of successive halving. Returns the paths as the first stage left them."""
        first = not self.paths
        # The first run compiles, which two threads should not both do.
        paths = [self.run(start, _STAGES[0][1]) for start in starts[:first]]
        paths += self._each(lambda start: self.run(start, _STAGES[0][1]), starts[first:])
        short = list(paths)
        for share, n_steps in _STAGES[1:n_stages]:
            leaders = self.best(paths, int(np.ceil(share * len(starts))))
            paths = [path for path in paths if path not in leaders]
            paths += self._each(lambda path, n=n_steps: self.advance(path, n), leaders)
        self.paths = self.best(self.paths + paths, _KEPT)
        self._flaws = {path: self.flaws(path) for path in self.paths}
        return short

    def explore(
        self, starts: Sequence[Start], n_starts: int, rng: np.random.Generator, adaptive: bool
    ) -> None:
        """Play `starts`, then further rounds up to `n_starts` in all.

        An `adaptive` search also tries neighbours of the leader, and ends early if nearly every
        start finds the same optimum or if many rounds bring nothing better.
        """
        short, left, stale = self.play(starts), n_starts - len(starts), 0
        if len(starts) < min(ROUND, n_starts):
            return
        while left > 0 and stale < _PATIENCE:
            leader, size = self.best(self.paths, 1)[0], min(ROUND, left)
            starts = []
            if adaptive and self.model.n_components:
                labels = self.driver.rows(modes, leader.state.params)[0]
                agree = np.mean([self._same(path, leader, 1e-4) for path in short])
                if agree > 0.8 and not self.flaws(leader):
                    return
                starts = [*self.model.neighbours(self.data, rng, size * 3 // 4, labels)]
            starts += self.model.starts(self.data, rng, size - len(starts))
            short, left = self.play(starts), left - size
            is_better = not self._same(self.best(self.paths, 1)[0], leader)
            stale = 0 if is_better or not adaptive else stale + 1

    def finalists(
        self, n: int = _FINALISTS, n_steps: float = np.inf, checkpoint: Checkpoint | None = None
    ) -> list[Path]:
        """The best few paths, followed to the end, best first. A collapse lets the next one in."""

        def follow(path: Path) -> Path:
            if checkpoint is None:
                return self.advance(path, n_steps)
            watch = functools.partial(checkpoint.record, path)
            return self.advance(checkpoint.latest(path), n_steps, watch)

        if len(self.paths) == 1:
            return [follow(self.paths[0])]
        finished: list[Path] = []
        for _ in range(4):
            leaders = self.best(self.paths, n)
            if not (waiting := [path for path in leaders if path not in finished]):
                break
            self.paths = [path for path in self.paths if path not in waiting]
            finished += self._each(follow, waiting)
            self.paths += finished[-len(waiting) :]
            if any(not self.flaws(path) for path in finished + leaders if path in self.paths):
                break
        return self.best([path for path in self.paths if path in finished], n)

    def best(self, paths: Sequence[Path], n: int) -> list[Path]:
        """The `n` best distinct paths: sound ones, then flawed ones, then those that broke down."""
        sound: list[Path] = []
        flawed: list[Path] = []
        broken = [path for path in paths if path.status == Status.NOT_FINITE]
        for path in sorted((p for p in paths if p not in broken), key=lambda p: -p.objective):
            if len(sound) == n:
                break
            if not any(self._same(path, other) for other in sound):
                (flawed if self.flaws(path) else sound).append(path)
        return (sound + flawed + broken)[:n]

    def _same(self, a: Path, b: Path, tol: float = 1e-7) -> bool:
        level = a.scalars.level
        scale = abs(level.objective) if self.model.hard else level.weight * self.model.temperature
        return bool(abs(a.objective - b.objective) <= max(tol * scale, level.noise))

    def _each(self, function: Any, items: Sequence[Any]) -> list[Path]:
        """Small data runs a start on each core; large data has every core in each pass already."""
        if self.driver.in_one_program:
            return parallel_map(function, items)
        return [function(item) for item in items]

    def _pad(self, start: Start) -> Start:
        if self.capacity is None:
            return start
        rows = np.minimum(np.arange(self.capacity), self.model.n_components - 1)
        params = jax.tree.map(lambda a: np.asarray(a)[rows], start.params)
        params["weights"][self.model.n_components :] = 0
        return start._replace(params=params)
