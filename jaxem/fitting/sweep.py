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
_CONTENDERS = 5
_CONTENDER_EFFORT, _LEADER_EFFORT = 1 / 4, 0.44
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
        self.jobs = [
            Job(model, data, make_settings(model, **options), monitor, rng, models)
            for model, rng in zip(models, rngs, strict=True)
        ]

    def run(self, n_init: int | None, score: Callable[[Fit], float]) -> list[Fit]:
        """Fit every model. A long list is screened, and the lowest `score`s searched further."""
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
            fits |= search([leader], _LEADER_EFFORT)
        return [fits[i] for i in everyone]

    def _shared_starts(self) -> dict[int, Sequence[Start]]:
        """Partitions depend on the number of components, and not on the covariance family."""
        drawn: dict[Any, Sequence[Start]] = {}
        shared: dict[int, Sequence[Start]] = {}
        for i, job in enumerate(self.jobs):
            model, data = job.model, job.data
            if job.is_large:
                shared[i] = []
                continue
            key = (
                (type(model), model.n_components, getattr(model, "seeding", None))
                if job.wide
                else i
            )
            if key in drawn and drawn[key][0].labels is not None:
                shared[i] = [model.start_from_labels(s.labels, data) for s in drawn[key]]  # type: ignore[arg-type]
            else:
                others = model.starts(data, job.rng, _SCREENING_STARTS - 1)
                shared[i] = drawn[key] = [job.first_start(), *others]
        return shared

    def _each(self, chosen: Sequence[int], work: Callable[[int], Fit]) -> dict[int, Fit]:
        """On small data, a model on each core, after one of each program has compiled it."""
        if any(job.is_large for job in self.jobs):
            return {i: work(i) for i in chosen}
        programs = {
            jax.tree.structure(self.jobs[i].wide) if self.jobs[i].wide else i: i for i in chosen
        }
        first = list(programs.values())
        waves = (first, [i for i in chosen if i not in first])
        return {
            i: fit for wave in waves for i, fit in zip(wave, parallel_map(work, wave), strict=True)
        }
