"""A finite mixture: weights, a family and an assignment rule."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.ascent import Ascent, Climb
from jaxem.core.batch import Batch
from jaxem.core.constraints import check, simplex
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments, configured
from jaxem.core.fixed import Fixed, check_fixed, count_fixed, spread_out
from jaxem.core.linalg import squared_distances
from jaxem.core.model import LatentVariableModel, Params, Search, Start, conform
from jaxem.core.posteriors import Assignment, Categorical, PointMass
from jaxem.core.precision import cast_floats, wide
from jaxem.core.summary import Summary, summarise_traced
from jaxem.models import seeding as seedings


class Mixture(LatentVariableModel):
    """p(x) = Σₖ πₖ p(x | θₖ).

    The parameters are one dictionary: "weights" (π), and the family's own, each with the component
    as its first axis.

    Args:
        family: The distribution of a component.
        n_components: K. A `Union` knows its own.
        temperature: T in q ∝ p(x, z)^(1/T). 1 is EM and 0 is hard EM.
        concentration: A symmetric Dirichlet prior on the weights; 1 is flat.
        fixed: Parameters to hold at given values, by name. NaN leaves an entry free.
        shared: The names of the parameters that have one value for all components.
        optimizer: An optax optimiser for an M-step with no closed form; by default, Newton steps.
        seeding: "varied", or only one of "k-means++", "random" and "hierarchical".
    """

    searches_on_sample = True
    spaces: Sequence[str] = seedings.SPACES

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

    # EM

    def log_weights(self, params: Params) -> Float[Array, " component"]:
        """log πₖ."""
        return jnp.log(params["weights"])

    def log_joint(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log p(x, z = k) = log πₖ + log p(x | θₖ)."""
        log_probs = self.family.log_probs(components(params), batch).T
        return (log_probs + self.log_weights(params).astype(log_probs.dtype)[:, None]).T

    def e_step(self, params: Params, batch: Batch) -> Assignment:
        """The responsibilities, by Bayes' rule at the model's temperature."""
        log_joint = self.log_joint(params, batch)
        return (
            PointMass.at_best(log_joint) if self.hard else Categorical(log_joint, self.temperature)
        )

    def statistics(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Each component's count, and its family's statistics."""
        return self.family.gather(components(params), batch, q, self._fixed_in_family)

    def m_step(self, params: Params, stats: Moments) -> Params:
        """πₖ ∝ nₖ, and each θₖ maximises its own weighted likelihood.

        Without a closed form this is one Newton step, which `maximise` checks against the data.
        """
        new = self.family.maximise(components(params), stats, self._fixed_in_family)
        new = new.unchecked if isinstance(new, Ascent) else new
        return {"weights": self._weights(params, stats.count + (self.concentration - 1)), **new}

    def maximise(self, params: Params, stats: Moments) -> Params | Search:
        """The M-step, with further passes if it is numerical."""
        fixed = self._fixed_in_family
        if self.family.is_exact(fixed) or type(self).m_step is not Mixture.m_step:
            return self.m_step(params, stats)
        weights = self._weights(params, stats.count + (self.concentration - 1))
        ascent = self.family.maximise(components(params), stats, fixed)
        assert isinstance(ascent, Ascent)
        return Climb(params, {"weights": weights}, ascent)

    def expected_log_joint(
        self, params: Params, batch: Batch, q: Assignment
    ) -> Float[Array, " row"]:
        """Σₖ q(z = k)·log p(x, z = k)."""
        return q.expect(self.log_joint(params, batch))

    def log_prior(self, params: Params) -> Any:
        """The Dirichlet on the weights and the family's own prior, up to a constant."""
        dirichlet = xlogy(self.concentration - 1, jnp.asarray(params["weights"])).sum()
        return dirichlet + self.family.log_priors(components(params))

    def _weights(self, params: Params, counts: Array) -> Array:
        if "weights" not in self.fixed:
            return counts / counts.sum()
        held = spread_out(self.fixed["weights"], counts.shape)
        counts = jnp.where(jnp.isnan(held), counts + jnp.finfo(counts.dtype).tiny, 0)
        return jnp.where(jnp.isnan(held), (1 - jnp.nansum(held)) * (counts / counts.sum()), held)

    @property
    def _fixed_in_family(self) -> Fixed:
        return components(self.fixed)

    # Starts

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """The M-step from assigning each row to the nearest of K random ones. It can be traced.

        `fit` uses the seedings instead, unless a subclass overrides this.
        """
        k = self.n_components
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
        model, points = (
            self.adapt(summary),
            jnp.nan_to_num((batch.x - summary.mean) / summary.spread),
        )
        distances = squared_distances(points, _distinct_points(key, points, batch.weights, k))
        q: Assignment = PointMass.at_best(-distances.astype(batch.dtype))
        if not self.family.is_exchangeable:  # Any part may be the only one that suits a row.
            q = Categorical.from_probs(0.9 * q.probs + 0.1 / k)
        params = model.project(cast_floats(model.placeholder(summary), wide()))
        r, fixed = q.probs.T * batch.weights[None], self._fixed_in_family
        if not model.family.is_exact(fixed):
            params |= model.family.guesses(key, components(params), batch, r, fixed)
        new = model.maximise(params, model.statistics(params, batch, q))
        return model.loosened(new.params if isinstance(new, Search) else new)

    def placeholder(self, summary: Summary) -> Params:
        """Equal components, for an M-step from labels to tell apart."""
        k = self.n_components
        return {"weights": np.full(k, 1 / k), **self.family.initials(summary, k)}

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """Among varied seedings, the hierarchical one, unless there are too many components."""
        if self.seeding != "varied" or self.n_components > seedings.MOST_HIERARCHICAL:
            return super().first_start(data, rng)
        return self.replace(seeding="hierarchical").first_start(data, rng)

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """Starts from varied partitions of the rows."""
        if type(self).init is not Mixture.init:
            return super().starts(data, rng, n)

        def draw(rows: Dataset, k: int) -> list[np.ndarray]:
            return seedings.partitions(rows, k, n, rng, self.seeding, self.spaces)

        found = self.family.partitions(data, self.n_components, draw, rng)
        return self._starts_from(found, data, rng)

    def neighbours(
        self, data: Dataset, rng: np.random.Generator, n: int, labels: np.ndarray
    ) -> Sequence[Start]:
        """Starts that each move one component of the best fit so far."""
        is_seeded = type(self).init is Mixture.init and self.seeding == "varied"
        if not (is_seeded and self.family.is_exchangeable):
            return []
        space = str(rng.choice(self.spaces[:2]))
        found = seedings.neighbours(data, labels, self.n_components, n, rng, space)
        return self._starts_from(found, data, rng)

    def _starts_from(self, found: Any, data: Dataset, rng: np.random.Generator) -> list[Start]:
        if self.fixed and self.family.is_exchangeable:  # Components are then not interchangeable.
            found = [rng.permutation(self.n_components)[labels] for labels in found]
        if data.labels is not None and self.family.is_exchangeable:
            found = [seedings.align(labels, data.labels, self.n_components) for labels in found]
        return [self.start_from_labels(labels, data) for labels in found]

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """The M-step from the labels."""
        params = self.placeholder(data.summary)
        own = self.family.start(components(params), data, labels, self._fixed_in_family)
        return Start(params | own, labels)

    def loosened(self, params: Params) -> Params:
        """The θ that a hard partition gave, moved off any boundary that EM cannot leave."""
        return params | self.family.loosened(components(params), self._fixed_in_family)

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

    def project(self, params: Params) -> Params:
        """θ with its fixed values set, and inside the family."""
        weights = self._weights(params, jnp.asarray(params["weights"]))
        own = self.family.tied(components(params))
        return {"weights": weights, **self.family.project(own, weights, self._fixed_in_family)}

    def widened(self, peers: Sequence[LatentVariableModel]) -> Self | None:
        """Unused components have weight 0, which only a prior or a fixed value would notice."""
        if self.fixed or self.scored_apart or self.family.has_prior or self.concentration != 1:
            return None
        if not (self.family.is_exact({}) and self.family.is_exchangeable):
            return None
        alike = [peer for peer in peers if isinstance(peer, type(self))]
        family = self.family.widened([peer.family for peer in alike])
        return self.replace(family=family, n_components=max(peer.n_components for peer in alike))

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
        """Every component needs a row of its own, and fixed values must be valid."""
        k = self.n_components
        if (n := data.count_distinct(enough=k)) < k:
            raise ValueError(
                f"{k} components need at least {k} distinct rows, but the data has only {n}; "
                "ask for fewer"
            )
        if self.fixed or self.family.shared:
            model = self.adapt(data.summary)
            params = model.placeholder(data.summary)
            model.family.check_shared(components(params), self._fixed_in_family)
            check_fixed(self.fixed, self.constraints_of(params), params)
            self.family.check_fixed(components(params), self._fixed_in_family)

    def adapt(self, summary: Summary) -> Self:
        """Scale the family to the data."""
        return self.replace(family=self.family.adapt(summary, self.n_components))

    def constraints_of(self, params: Params) -> Any:
        """The weights lie on the simplex."""
        return {"weights": simplex(), **self.family.constraints_of(components(params))}

    def width(self, params: Params, n_columns: int) -> int:
        """The family's, for each component. Derivatives multiply it."""
        is_exact = self.family.is_exact(self._fixed_in_family)
        return self.n_components * self.family.width(n_columns) * (1 if is_exact else 4)

    def rounding(self, params: Params, batch: Batch) -> Any:
        """The family's."""
        return self.family.rounding(components(params), params["weights"], batch)

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """log Σₖ πₖ p(x | θₖ), whatever the temperature."""
        return Categorical(self.log_joint(params, batch)).log_evidence

    def n_params(self, params: Params) -> int:
        """K - 1 weights and the family's parameters, less those that are fixed."""
        n_held = count_fixed(simplex(), params["weights"], self.fixed.get("weights"))
        in_family = self.family.n_free(components(params), self._fixed_in_family)
        return self.n_components - 1 - n_held + in_family

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """Components that are empty, or that the family finds to have collapsed."""
        share = np.asarray(params["weights"]) * max(data.total_weight, len(data))
        rows = share if rows is None else rows[: len(share)]
        fixed = self._fixed_in_family
        found = self.family.flaws_unless_fixed(components(params), rows, data, fixed)
        is_wanted = np.isnan(spread_out(self.fixed.get("weights", np.array(np.nan)), share.shape))
        found |= {int(k): "is empty" for k in np.flatnonzero((share < 1e-3) & is_wanted)}
        return [f"component {k} {how}" for k, how in sorted(found.items())]

    def notes(self, data: Dataset) -> list[str]:
        """The family's."""
        return self.family.notes(data)

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The weights, then the family's parameters in the order of its constraints."""
        return {"weights": params["weights"], **self.family.describe(components(params))}

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """A component for each row, then a row from it."""
        first, second = jax.random.split(key)
        labels = jax.random.choice(first, self.n_components, (n,), p=params["weights"])
        return self.family.samples(second, components(params), labels)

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


def components(params: Params) -> Params:
    """The family's share of a mixture's parameters."""
    return {name: value for name, value in params.items() if name not in ("weights", "gate")}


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
