"""Fit many models to one data set, sharing compiled programs and saving restarts for contenders."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel, Start
from jaxem.engine.loop import make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import parallel_map
from jaxem.fitting.job import Job
from jaxem.fitting.result import Fit

_MOST_SEARCHED_IN_FULL = 16
_CONTENDERS = 6
_CONTENDER_EFFORT = 1 / 8
_SCREENING_STARTS = 2
_SCREENING_TOL = 1e-5


class Sweep:
    """Models on one data set. Use it inside `own_the_cores`.

    Args:
        options: `tol`, `max_iter` and `algorithm`, as for `fit`.
    """

    def __init__(
        self,
        models: Sequence[LatentVariableModel],
        data: Dataset,
        monitor: Monitor,
        seed: Any,
        **options: Any,
    ) -> None:
        rngs = np.random.default_rng(seed).spawn(len(models))
        programs: dict[Any, list[int]] = {}
        for i, model in enumerate(models):
            padded = model.padded(1)
            programs.setdefault(jax.tree.structure(padded) if padded else i, []).append(i)
        self.groups = list(programs.values())
        self.jobs: dict[int, Job] = {}
        for group in self.groups:
            capacity = max(models[i].n_components for i in group) if len(group) > 1 else None
            for i in group:
                settings = make_settings(models[i], **options)
                self.jobs[i] = Job(models[i], data, settings, monitor, rngs[i], capacity)

    def run(self, n_init: int | None, score: Callable[[Fit], float]) -> list[Fit]:
        """Fit every model. A long list is screened first, and the lowest `score`s searched further."""
        everyone = range(len(self.jobs))
        if n_init is not None or len(everyone) <= _MOST_SEARCHED_IN_FULL:
            fits = self._each(everyone, lambda i: self.jobs[i].search(n_init))
            return [fits[i] for i in everyone]
        shared = self._shared_starts()
        fits = self._each(everyone, lambda i: self.jobs[i].screen(shared[i], _SCREENING_TOL))

        def leaders(n: int) -> list[int]:
            return sorted(everyone, key=lambda i: (fits[i].degenerate, score(fits[i])))[:n]

        def search(chosen: list[int], effort: float) -> dict[int, Fit]:
            return self._each(chosen, lambda i: self.jobs[i].search(None, effort, fits[i]))

        fits |= search(leaders(_CONTENDERS), _CONTENDER_EFFORT)
        searched: list[int] = []
        while (leader := leaders(1)[0]) not in searched:
            searched.append(leader)
            fits |= search([leader], 1.0)
        return [fits[i] for i in everyone]

    def _shared_starts(self) -> dict[int, Sequence[Start]]:
        """Partitions depend on the number of components, and not on the covariance family."""
        drawn: dict[Any, Sequence[Start]] = {}
        shared: dict[int, Sequence[Start]] = {}
        for i, job in sorted(self.jobs.items()):
            model, data = job.model, job.data
            if job.sample_size is not None:
                shared[i] = []
                continue
            key = (
                (type(model), model.n_components, getattr(model, "seeding", None))
                if job.capacity
                else i
            )
            if key in drawn and drawn[key][0].labels is not None:
                shared[i] = [model.start_from_labels(s.labels, data) for s in drawn[key]]  # type: ignore[arg-type]
            else:
                others = model.starts(data, job.rng, _SCREENING_STARTS - 1)
                shared[i] = drawn[key] = [job.first_start(), *others]
        return shared

    def _each(self, chosen: Sequence[int], work: Callable[[int], Fit]) -> dict[int, Fit]:
        """Models that share a program take turns on one core, so that it is compiled once."""
        groups = [some for group in self.groups if (some := [i for i in group if i in chosen])]

        def in_turn(group: list[int]) -> dict[int, Fit]:
            return {i: work(i) for i in group}

        is_small = all(job.sample_size is None for job in self.jobs.values())
        # The last families are usually the slowest, so they go first.
        done = parallel_map(in_turn, groups[::-1]) if is_small else map(in_turn, groups)
        return {i: fit for fits in done for i, fit in fits.items()}
