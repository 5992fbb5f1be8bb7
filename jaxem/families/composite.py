"""What families made of other families share."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxem.core.ascent import Ascent, together
from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.family import Family, Moments, configured
from jaxem.core.fixed import Fixed
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment, Categorical


class Composite(Family):
    """Parts that each see some of the columns or some of the components.

    Q is a sum with one term for each part, so each takes its own M-step, exact or numerical. A
    part's parameter "rate" is called "<the part's name>.rate".
    """

    def __init__(self, names: Sequence[str | None], parts: Sequence[Any]) -> None:
        if not parts:
            raise ValueError(f"{type(self).__name__} needs at least one family")
        self._parts = tuple(configured(part, (), None) for part in parts)
        self._given = tuple(names)
        self._names = _distinct(names, parts)

    @abstractmethod
    def view(self, i: int, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        """The rows and the weighted responsibilities that part `i` sees."""

    # Names

    def named(self, i: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """Part `i`'s values under their full names."""
        return {self._prefix(i) + name: value for name, value in values.items()}

    def _own(self, i: int, values: Mapping[str, Any]) -> dict[str, Any]:
        names = {self._prefix(i) + name: name for name in self._parts[i].constraints}
        return {own: values[full] for full, own in names.items() if full in values}

    def _prefix(self, i: int) -> str:
        return self._names[i] and f"{self._names[i]}."

    def _each(self, *trees: Mapping[str, Any]) -> Iterator[Any]:
        """Each part's number, the part with the model's options, and its share of each tree."""
        for i, part in enumerate(self._parts):
            shared = list(self._own(i, dict.fromkeys(self.shared)))
            yield i, configured(part, shared, self.optimizer), *(self._own(i, t) for t in trees)

    def _merged(self, values: Iterator[Mapping[str, Any]]) -> dict[str, Any]:
        return {k: v for i, own in enumerate(values) for k, v in self.named(i, own).items()}

    def _shown(self, arguments: Sequence[str]) -> str:
        shown = (f"{n}={a}" if n else a for n, a in zip(self._given, arguments, strict=True))
        return f"{type(self).__name__}({', '.join(shown)})"

    # The M-step

    def is_exact(self, fixed: Fixed) -> bool:
        """If every part's is."""
        return all(part.is_exact(own) for _, part, own in self._each(fixed))

    def gather(self, params: Params, batch: Batch, q: Assignment, fixed: Fixed) -> Moments:
        """Each part's statistics."""
        r, totals = q.probs.T * batch.weights[None], []
        for i, part, own, held in self._each(params, fixed):
            rows, probs = self.view(i, batch, q.probs.T)
            seen = Categorical.from_probs(probs.T)
            totals.append(part.gather(own, rows, seen, held) if own else ())
        return Moments(r.sum(axis=1), tuple(totals))

    def maximise(self, params: Params, stats: Moments, fixed: Fixed) -> Params | Ascent:
        """Each part's M-step."""
        each = self._each(params, fixed)
        steps = [own and part.maximise(own, stats.total[i], held) for i, part, own, held in each]
        return together(self, steps)

    def log_priors(self, params: Params) -> Any:
        """The sum of the parts'."""
        return sum(part.log_priors(own) for _, part, own in self._each(params) if own)

    def guesses(self, key: Any, params: Params, batch: Batch, r: Array, fixed: Fixed) -> Params:
        """Each part's."""
        return self._merged(
            part.guesses(key, own, *self.view(i, batch, r), held)
            for i, part, own, held in self._each(params, fixed)
        )

    def tied(self, params: Params) -> Params:
        """Each part's."""
        return self._merged(part.tied(own) for _, part, own in self._each(params))

    def loosened(self, params: Params, fixed: Fixed) -> Params:
        """Each part's."""
        return self._merged(part.loosened(*own) for _, part, *own in self._each(params, fixed))

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """Each part's."""
        return self._merged(
            part.project(own, self._weights_of(i, weights), held)
            for i, part, own, held in self._each(params, fixed)
        )

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The sum of the parts'."""
        r = jnp.ones((len(weights), len(batch.weights)), batch.dtype)
        return sum(
            part.rounding(own, self._weights_of(i, weights), self.view(i, batch, r)[0])
            for i, part, own in self._each(params)
        )

    def _weights_of(self, i: int, weights: Any) -> Any:
        return weights

    # What the model asks

    @property
    def constraints(self) -> Any:
        """The parts'."""
        return self._merged(part.constraints for part in self._parts)

    @property
    def shift_invariant(self) -> bool:
        """If every part is."""
        return all(part.shift_invariant for part in self._parts)

    @property
    def has_prior(self) -> bool:
        """If any part has."""
        return any(part.has_prior for part in self._parts)

    def constraints_of(self, params: Params) -> dict[str, Any]:
        """The parts'."""
        return self._merged(part.constraints_of(own) for _, part, own in self._each(params))

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """Each part's."""
        for _, part, *own in self._each(params, fixed):
            part.check_fixed(*own)

    def check_shared(self, params: Params, fixed: Fixed) -> None:
        """Each part's."""
        for _, part, *own in self._each(params, fixed):
            part.check_shared(*own)

    def n_free(self, params: Params, fixed: Fixed) -> int:
        """The sum of the parts'."""
        return sum(part.n_free(*own) for _, part, *own in self._each(params, fixed))

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The same."""
        return self.n_free(params, fixed)

    def log_prob(self, params: Params, x: Array) -> Array:
        """`log_probs` for one component and one row."""
        x, one = jnp.asarray(x), jnp.ones(1)
        batch = Batch(x[None], jnp.zeros_like(x), one, one, missing=len(x) * self.handles_missing)
        return self.log_probs({k: jnp.asarray(a)[None] for k, a in params.items()}, batch)[0, 0]


def _distinct(names: Sequence[str | None], parts: Sequence[Family]) -> tuple[str, ...]:
    """Parts with no name take their class's, numbered if several would have the same."""
    words = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(part).__name__).lower() for part in parts)
    found = [word if name is None else name for name, word in zip(names, words, strict=True)]
    return tuple(
        name if given is not None or found.count(name) == 1 else f"{name}{found[:i].count(name)}"
        for i, (given, name) in enumerate(zip(names, found, strict=True))
    )


def run_of(positions: Sequence[int]) -> Any:
    """Positions as a slice if they are consecutive, which indexes without a copy."""
    if list(positions) == list(range(positions[0], positions[-1] + 1)):
        return slice(positions[0], positions[-1] + 1)
    return np.array(positions)
