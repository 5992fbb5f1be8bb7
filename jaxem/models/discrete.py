"""What a mixture and a hidden Markov model share: each row comes from one of K components."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.ascent import Ascent, Climb
from jaxem.core.batch import Batch
from jaxem.core.constraints import check
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments, configured
from jaxem.core.fixed import Fixed, check_fixed, spread_out
from jaxem.core.linalg import squared_distances
from jaxem.core.model import LatentVariableModel, Params, Search, Start, conform
from jaxem.core.posteriors import Assignment, Categorical, PointMass
from jaxem.core.precision import cast_floats, wide
from jaxem.core.summary import Summary, summarise_traced
from jaxem.families.expanded import expanded
from jaxem.models import seeding as seedings


class DiscreteModel(LatentVariableModel):
    """p(X, Z) = p(Z)·Πₙ p(xₙ | θ of component zₙ), for any family. A subclass supplies p(Z).

    The parameters are one dictionary: those of p(Z), called `own_names`, and the family's.
    """

    searches_on_sample = True
    spaces: Sequence[str] = seedings.SPACES
    own_names: tuple[str, ...]

    def __init__(
        self,
        family: Family,
        n_components: int | None = None,
        *,
        temperature: float = 1.0,
        concentration: float = 1.0,
        fixed: Fixed | None = None,
        shared: Sequence[str] | str = (),
        optimizer: Any = None,
        seeding: str = "varied",
    ) -> None:
        self.family = configured(family, shared, optimizer)
        own = None if family.is_exchangeable else vars(family)["n_components"]
        if own and n_components not in (None, own):
            raise ValueError(f"{family!r} has {own} components, not {n_components}")
        if not (own or family.constraints):
            raise ValueError(f"{family!r} has no parameters; put it in a Union with other families")
        self.n_components = whole_number("the number of components", own or n_components)
        self.temperature, self.hard = _temperature(temperature)
        self.concentration = number("concentration", concentration, 1)
        self.fixed = {
            name: value if isinstance(value, jax.core.Tracer) else np.array(value, float)
            for name, value in (fixed or {}).items()
        }
        self.seeding = one_of("seeding", seeding, seedings.SEEDINGS)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, such as the temperature."""
        if "temperature" in changes:
            changes["temperature"], changes["hard"] = _temperature(changes["temperature"])
        return super().replace(**changes)

    # p(Z)

    @abstractmethod
    def own_placeholder(self) -> Params:
        """The parameters of a p(Z) that favours no component."""

    @abstractmethod
    def own_m_step(self, params: Params, stats: Any) -> Params:
        """The parameters of p(Z) that maximise its term of Q."""

    def of_family(self, params: Params) -> Params:
        """The family's share of the parameters."""
        return {name: value for name, value in params.items() if name not in self.own_names}

    @property
    def _fixed_in_family(self) -> Fixed:
        return self.of_family(self.fixed)

    # EM

    def m_step(self, params: Params, stats: Any) -> Params:
        """p(Z) takes its own step, and each θₖ maximises its own weighted likelihood.

        Without a closed form this is one Newton step, which `maximise` checks against the data.
        """
        new = self._family_step(params, stats)
        new = new.unchecked if isinstance(new, Ascent) else new
        return self.own_m_step(params, stats) | new

    def maximise(self, params: Params, stats: Any) -> Params | Search:
        """The M-step, with further passes if it is numerical."""
        fixed = self._fixed_in_family
        if self.family.is_exact(fixed) or type(self).m_step is not DiscreteModel.m_step:
            return self.m_step(params, stats)
        ascent = self._family_step(params, stats)
        assert isinstance(ascent, Ascent)
        return self._climb(params, self.own_m_step(params, stats), ascent)

    def _family_step(self, params: Params, stats: Any) -> Params | Ascent:
        moments = Moments(stats.count, stats.total)
        return self.family.maximise(self.of_family(params), moments, self._fixed_in_family)

    def _climb(self, params: Params, exact: Params, ascent: Ascent) -> Search:
        return Climb(params, exact, ascent)

    # Starts

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The M-step from assigning each row to the nearest of K random ones. It can be traced.

        `fit` uses the seedings instead, unless a subclass overrides this.
        """
        k = self.n_components
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
        model, points = self.adapt(summary), (batch.x - summary.mean[None]) / summary.spread[None]
        q = random_cells(key, jnp.nan_to_num(points), batch.weights, k)
        if not self.family.is_exchangeable:  # Any part may be the only one that suits a row.
            q = Categorical.from_probs(0.9 * q.probs + 0.1 / k)
        params = model.project(cast_floats(model.placeholder(summary), wide()))
        r, fixed = q.probs.T * batch.weights[None], self._fixed_in_family
        params |= model.family.guesses(key, self.of_family(params), batch, r, fixed)
        new = model.maximise(params, model.statistics(params, batch, q))
        return model.loosened(new.params if isinstance(new, Search) else new)

    @property
    def is_seeded(self) -> bool:
        """Whether a fit starts from partitions, as it does unless a subclass has its own `init`."""
        return type(self).init is DiscreteModel.init

    def placeholder(self, summary: Summary) -> Params:
        """Equal components, for an M-step from labels to tell apart."""
        return self.own_placeholder() | self.family.initials(summary, self.n_components)

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """Among varied seedings, the hierarchical one, unless there are too many components."""
        if self.seeding != "varied" or self.n_components > seedings.MOST_HIERARCHICAL:
            return super().first_start(data, rng)
        return self.replace(seeding="hierarchical").first_start(data, rng)

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """Starts from varied partitions of the rows."""
        if not self.is_seeded:
            return super().starts(data, rng, n)
        return self._starts_from(self._partitions(data, rng, n), data, rng)

    def _partitions(self, data: Dataset, rng: np.random.Generator, n: int) -> list[np.ndarray]:
        def draw(rows: Dataset, k: int) -> list[np.ndarray]:
            return seedings.partitions(rows, k, n, rng, self.seeding, self.spaces)

        return self.family.partitions(data, self.n_components, draw, rng)

    def neighbours(
        self, data: Dataset, rng: np.random.Generator, n: int, labels: np.ndarray
    ) -> Sequence[Start]:
        """Starts that each move one component of the best fit so far."""
        if not (self.is_seeded and self.seeding == "varied" and self.family.is_exchangeable):
            return []
        space = str(rng.choice(self.spaces[:2]))
        found = seedings.neighbours(data, labels, self.n_components, n, rng, space)
        return self._starts_from(found, data, rng)

    def _starts_from(self, found: Any, data: Dataset, rng: np.random.Generator) -> list[Start]:
        if self.fixed and self.family.is_exchangeable:
            found = [self._renumbered(labels, data, rng) for labels in found]
        if data.labels is not None and self.family.is_exchangeable:
            found = [seedings.align(labels, data.labels, self.n_components) for labels in found]
        return [self.start_from_labels(labels, data) for labels in found]

    def _renumbered(self, labels: np.ndarray, data: Dataset, rng: np.random.Generator) -> Any:
        """A partition's groups in an order to try, where fixed values tell components apart."""
        return rng.permutation(self.n_components)[labels]

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """The M-step from the labels."""
        params = self.placeholder(data.summary)
        own = self.family.start(self.of_family(params), data, labels, self._fixed_in_family)
        return Start(params | own, labels)

    def loosened(self, params: Params) -> Params:
        """The θ that a hard partition gave, moved off any boundary that EM cannot leave."""
        return params | self.family.loosened(self.of_family(params), self._fixed_in_family)

    def start_from(self, init: Any, data: Dataset) -> Start:
        """Parameters, of which any left out are filled in, or K×D centres."""
        template = self.placeholder(data.summary)
        if isinstance(init, Mapping):
            if unknown := sorted(init.keys() - template.keys()):
                raise ValueError(f"init has {unknown}, but the parameters are {sorted(template)}")
            params = conform(template | dict(init), template)
            check(self.constraints_of(params), params, "init")
            return Start(params)
        centres = conform(init, np.zeros((self.n_components, data.n_columns)))
        if not np.isfinite(centres).all():
            raise ValueError("init must be finite")
        return self.start_from_centres(centres, data)

    def start_from_centres(self, centres: np.ndarray, data: Dataset) -> Start:
        """The M-step from giving each row to its nearest centre."""
        centres, step = centres - data.summary.centre, 1 << 16
        pieces = (data.window(i, i + step) for i in range(0, len(data), step))
        x = (np.nan_to_num(piece.x - data.summary.centre) for piece in pieces)
        labels = np.concatenate([seedings.nearest(rows, centres) for rows in x])
        if not (sizes := np.bincount(labels, minlength=len(centres))).all():
            raise ValueError(
                f"no row is nearest to centre {sizes.argmin()} of init; move it closer"
            )
        return self.start_from_labels(labels, data)

    # What the engine and the fit ask, mostly passed on to the family

    @property
    def shift_invariant(self) -> bool:
        """As the family is."""
        return self.family.shift_invariant

    @property
    def handles_missing(self) -> bool:
        """As the family does."""
        return self.family.handles_missing

    @property
    def scored_apart(self) -> bool:
        """A tempered objective is not the likelihood."""
        return bool(self.temperature != 1)

    def validate(self, data: Dataset) -> None:
        """The rows must lie in the family's support."""
        super().validate(data)
        self.family.validate(data)

    def validate_for_fit(self, data: Dataset) -> None:
        """Fixed and shared values must be valid."""
        if self.fixed or self.family.shared:
            model = self.adapt(data.summary)
            params = model.placeholder(data.summary)
            model.family.check_shared(self.of_family(params), self._fixed_in_family)
            self._check_fixed(params)
            self.family.check_fixed(self.of_family(params), self._fixed_in_family)

    def _check_fixed(self, params: Params) -> None:
        check_fixed(self.fixed, self.constraints_of(params), params)

    def adapt(self, summary: Summary) -> Self:
        """Scale the family to the data."""
        return self.replace(family=self.family.adapt(summary, self.n_components))

    def width(self, params: Params, n_columns: int) -> int:
        """The family's, for each component. Derivatives multiply it."""
        is_exact = self.family.is_exact(self._fixed_in_family)
        return self.n_components * self.family.width(n_columns) * (1 if is_exact else 4)

    def _expanded(self, base: type, params: Params, data: Dataset) -> Self | None:
        """This model with an expanded Gaussian, unless a subclass might read its statistics."""
        steps = ("statistics", "m_step", "own_m_step", "maximise")
        if data.missing or any(getattr(type(self), s) is not getattr(base, s) for s in steps):
            return None
        family = expanded(self.family, params, data.dtype)
        return None if family is None else self.replace(family=family)

    def _flaws(
        self, params: Params, data: Dataset, rows: np.ndarray, is_empty: np.ndarray
    ) -> list[tuple[int, str]]:
        """Each component that is empty, or that the family finds to have collapsed, and how."""
        own, fixed = self.of_family(params), self._fixed_in_family
        found = self.family.flaws_unless_fixed(own, rows, data, fixed)
        return sorted((found | {int(k): "is empty" for k in np.flatnonzero(is_empty)}).items())

    def notes(self, data: Dataset) -> list[str]:
        """The family's."""
        return self.family.notes(data)

    def impute(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """Blend the components' conditionals, by the law of total variance."""
        if (completions := getattr(self.family, "completions", None)) is None:
            name = type(self.family).__name__
            raise NotImplementedError(f"{name} cannot fill in cells; Gaussian can")
        q: Any = self.replace(temperature=1.0).e_step(params, batch)
        r, (means, variances) = q.probs.T[:, None], completions(self.of_family(params), batch)
        mean = (r * means).sum(axis=0)
        return mean.T, (r * (variances + (means - mean[None]) ** 2)).sum(axis=0).T

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([*self._arguments(), *self._options()])})"

    def _arguments(self) -> list[str]:
        return [repr(self.family), str(self.n_components)]

    def _options(self, temperature: float = 1.0) -> list[str]:
        usual = {"temperature": temperature, "concentration": 1.0, "seeding": "varied"}
        shown = [
            f"{k}={v!r}"
            for k in usual
            if isinstance(v := getattr(self, k), float | str) and v != usual[k]
        ]
        shown += [f"shared={self.family.shared}"] * bool(self.family.shared)
        return shown + ([f"fixed={sorted(self.fixed)}"] if self.fixed else [])


def proportions(counts: Float[Array, "... component"], fixed: Any = None) -> Array:
    """Probabilities ∝ the counts along the last axis, sharing whatever the fixed ones leave."""
    if fixed is None:
        return counts / counts.sum(axis=-1, keepdims=True)
    held = spread_out(fixed, counts.shape)
    counts = jnp.where(jnp.isnan(held), counts, 0)
    counts = jnp.where(counts.any(axis=-1, keepdims=True), counts, jnp.isnan(held))
    total = counts.sum(axis=-1, keepdims=True)
    left = jnp.maximum(1 - jnp.nansum(held, axis=-1, keepdims=True), 0)
    return jnp.where(jnp.isnan(held), left * (counts / jnp.where(total > 0, total, 1)), held)


def random_cells(key: PRNGKeyArray, points: Array, weights: Array, n: int) -> Assignment:
    """Give each point to the nearest of `n` that are drawn by weight."""
    distances = squared_distances(points, _distinct_points(key, points, weights, n))
    return PointMass.at_best(-distances.astype(weights.dtype))


def _distinct_points(key: PRNGKeyArray, points: Array, weights: Array, n: int) -> Array:
    """`n` points drawn by weight. Equal ones would leave a component with no rows."""

    def draw(order: Array, _: None) -> tuple[Array, Array]:
        point = points[order.argmin()]
        return jnp.where((points == point[None]).all(axis=1), jnp.inf, order), point

    order = jax.random.exponential(key, weights.shape, weights.dtype) / weights
    return jax.lax.scan(draw, order, length=n)[1]


def _temperature(value: Any) -> tuple[Any, bool]:
    value = number("temperature", value)
    return value, isinstance(value, float) and value == 0
