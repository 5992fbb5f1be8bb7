"""Components of different families in one mixture."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core.arguments import whole_number
from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.collapse import spikes
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.fixed import Fixed
from jaxem.core.model import Params
from jaxem.core.names import labelled_columns
from jaxem.core.summary import Summary
from jaxem.families.composite import Composite
from jaxem.families.gaussian import Gaussian
from jaxem.families.known import Constant, Known, Uniform

_SHARE_OF_NOISE = 0.15


class Union(Composite):
    """Each part supplies some of the components, in order.

    Each argument is a family, or a family and its number of components, and a keyword names the
    part: `Union(clusters=(Gaussian(), 3), noise=Uniform(0, 1))`. A part's parameters have one
    entry for each of its own components.
    """

    is_exchangeable = False

    def __init__(self, *parts: Any, **named: Any) -> None:
        given = [*parts, *named.values()]
        pairs = [p if isinstance(p, tuple) and len(p) == 2 else (p, 1) for p in given]
        super().__init__([*[None] * len(parts), *named], [family for family, _ in pairs])
        self._counts = tuple(whole_number("a part's number of components", n) for _, n in pairs)
        for part, count in zip(self._parts, self._counts, strict=True):
            if not part.is_exchangeable:
                raise TypeError("a Union cannot be a part of another; list all the parts in one")
            if not part.constraints and count > 1:
                raise ValueError(f"{count} components of {part!r} would be identical; ask for 1")
        self.n_components = sum(self._counts)

    @property
    def handles_missing(self) -> bool:
        """If every part does."""
        return all(part.handles_missing for part in self._parts)

    def _components(self, i: int) -> slice:
        return slice(sum(self._counts[:i]), sum(self._counts[: i + 1]))

    def _weights_of(self, i: int, weights: Any) -> Any:
        return weights[self._components(i)]

    # The density

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The parts' log-densities, side by side."""
        found = []
        for i, part, own in self._each(params):
            rows, is_barred = self._batch(i, batch)
            found.append(jnp.where(is_barred[None], -jnp.inf, part.log_probs(own, rows).T))
        return jnp.concatenate(found).T

    def log_prob(self, params: Params, x: Array) -> Array:
        """Refuse, as the components differ."""
        raise TypeError("a Union has no one log_prob; use log_probs, or a part's own")

    def view(self, i: int, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        """The part's components, in the rows that they can give."""
        rows, is_barred = self._batch(i, batch)
        return rows, jnp.where(is_barred[None], 0, r[self._components(i)])

    def _batch(self, i: int, batch: Batch) -> tuple[Batch, Array]:
        """A density gives a single point probability 0, so a row that a mass holds is not its."""
        is_barred, x = jnp.zeros(len(batch.weights), bool), batch.centred
        for atom in self._atoms_against(i):
            is_barred |= atom.matches(batch.x)
            member = getattr(getattr(self._parts[i], "support", None), "member", 0.5)
            x = jnp.where(is_barred[:, None], (member - batch.origin).astype(x.dtype)[None], x)
        return batch.replace(centred=x), is_barred

    def _atoms_against(self, i: int) -> list[Constant]:
        """The point masses whose rows part `i` cannot give."""
        part = self._parts[i]
        atoms = [
            p for p in self._parts if isinstance(p, Constant) and not isinstance(part, Constant)
        ]
        return [a for a in atoms if (_is_continuous(part) if a.exclusive is None else a.exclusive)]

    def _data(self, i: int, data: Dataset) -> Dataset:
        return _without(self._atoms_against(i), data)[0]

    def validate(self, data: Dataset) -> None:
        """Each part must accept the rows that are open to it."""
        atoms = [part for part in self._parts if isinstance(part, Constant)]
        for atom in atoms:
            atom.validate(data)
        for i, part in self._each():
            part.validate(self._data(i, data))
        is_unclear = any(_is_continuous(p) is None for p in self._parts)
        if is_unclear and any(atom.exclusive is None for atom in atoms):
            rest = _without(atoms, data)[0]
            if cell := rest.locate(lambda x: x != np.round(x)):
                raise ValueError(
                    f"{cell[0]} is {cell[2]:g} in row {cell[1]}, which is not a count; if the "
                    "other components are continuous, give Constant exclusive=True"
                )

    # Starts

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Scale each part to the data."""
        pairs = zip(self._parts, self._counts, strict=True)
        return self.replace(_parts=tuple(part.adapt(summary, count) for part, count in pairs))

    def initials(self, summary: Summary, n_components: int) -> Params:
        """Each part's."""
        return self._merged(part.initials(summary, self._counts[i]) for i, part in self._each())

    def partitions(
        self, data: Dataset, n_components: int, draw: Callable[..., Any], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """A point mass takes its own rows and noise the outlying ones; the rest are partitioned."""
        owners = [p for p, n in zip(self._parts, self._counts, strict=True) for _ in range(n)]
        seeded = [k for k, part in enumerate(owners) if not isinstance(part, Known)]
        noise = [k for k, part in enumerate(owners) if isinstance(part, Uniform)]
        rest, kept = _without([p for p in owners if isinstance(p, Constant)], data)
        if not seeded or rest.count_distinct(len(seeded)) < len(seeded):
            return draw(data, n_components)
        base = np.zeros(len(data), np.int32)
        for k, part in enumerate(owners):
            if isinstance(part, Constant):
                base[part.matches(data.x)] = k
        found = []
        for groups in draw(rest, len(seeded)):
            own = rng.permutation(seeded)[groups]
            if noise:
                far = _outlying(rest, groups, data.summary.spread)
                own[far] = rng.choice(noise, len(far))
            found.append(base.copy())
            found[-1][kept] = own
        return found

    def start(self, params: Params, data: Dataset, labels: np.ndarray, fixed: Fixed) -> Params:
        """Each part's, from the rows of its own components."""
        return self._merged(
            part.start(own, data, labels - self._components(i).start, held)
            for i, part, own, held in self._each(params, fixed)
        )

    # After the fit

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """Every part draws for every row, and the row keeps its own component's draw."""
        rows: Any = 0.0
        for i, part, own in self._each(params):
            places = labels - self._components(i).start
            drawn = part.samples(
                jax.random.fold_in(key, i), own, jnp.clip(places, 0, self._counts[i] - 1)
            )
            rows = jnp.where(places[:, None] >= 0, drawn, rows)
        return rows

    def width(self, n_columns: int) -> int:
        """The widest part's."""
        return max(part.width(n_columns) for part in self._parts)

    def flaws_unless_fixed(
        self, params: Params, rows: np.ndarray, data: Dataset, fixed: Fixed
    ) -> dict[int, str]:
        """The parts'. A part's only component can collapse too, since the others take its rows."""
        found: dict[int, str] = {}
        for i, part, own, held in self._each(params, fixed):
            counts, first = rows[self._components(i)], self._components(i).start
            if own and counts.sum() > 0:
                flaws = part.flaws_unless_fixed(own, counts, data, held)
                if len(counts) == 1 and not (held or part.has_prior):
                    flaws = spikes(part, own, counts, data) | flaws
                found |= {first + k: how for k, how in flaws.items()}
        return found

    def categorical_columns(self, names: tuple[str, ...]) -> set[int]:
        """Those that every part treats so."""
        return set.intersection(*(labelled_columns(part, names) for part in self._parts))

    def notes(self, data: Dataset) -> list[str]:
        """The parts'."""
        return list(dict.fromkeys(note for part in self._parts for note in part.notes(data)))

    def describe(self, params: Params) -> dict[str, Any]:
        """Each part's parameters, with the components that they belong to."""
        found: dict[str, Any] = {}
        for i, part, own in self._each(params):
            first, last = self._components(i).start, self._components(i).stop - 1
            where = f"components {first} to {last}" if last > first else f"component {first}"
            described = self.named(i, part.describe(own))
            found |= {f"{name} ({where})": value for name, value in described.items()}
        return found

    def __repr__(self) -> str:
        pairs = zip(self._parts, self._counts, strict=True)
        return self._shown([repr(part if n == 1 else (part, n)) for part, n in pairs])


def _is_continuous(family: Family) -> bool | None:
    """Whether the family has a density rather than masses; None if nothing says."""
    if hasattr(getattr(family, "support", None), "holds"):
        return bool(family.support.holds(np.array([0.5])).all())  # type: ignore[attr-defined]
    if isinstance(family, Gaussian | Known):
        return not isinstance(family, Constant)
    return None


def _without(atoms: list[Constant], data: Dataset) -> tuple[Dataset, Any]:
    """The rows that none of these point masses holds, and their positions."""
    if not atoms:
        return data, slice(None)
    kept = np.flatnonzero(~np.any([atom.matches(data.x) for atom in atoms], axis=0))
    return data.take(kept), kept


def _outlying(data: Dataset, groups: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The rows that lie farthest from the middle of their group."""
    points = np.where(np.isnan(data.x), data.summary.centre[None], data.x) / spread
    for group in np.unique(groups):
        points[groups == group] -= np.median(points[groups == group], axis=0)
    return np.argsort(-(points**2).sum(axis=1))[: int(np.ceil(_SHARE_OF_NOISE * len(points)))]
