"""The hidden Markov model: a mixture whose weights are a chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxem.core.arguments import whole_number
from jaxem.core.ascent import Ascent, Climb
from jaxem.core.batch import Batch
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.fixed import check_fixed
from jaxem.core.gaps import with_stand_ins
from jaxem.core.model import LatentVariableModel, Params, Search, Start, random_key
from jaxem.core.names import Names, seen_by
from jaxem.core.posteriors import Assignment, Categorical
from jaxem.core.precision import allow_float64
from jaxem.core.summary import Summary
from jaxem.models import chain_params, hmm_seeding
from jaxem.models.chain import Chain, Trellis, count_moves, expect_moves, viterbi, walk
from jaxem.models.discrete import DiscreteModel, proportions
from jaxem.models.hmm_rows import map_tiles, seen_rows, sum_tiles
from jaxem.models.mixture import Mixture
from jaxem.models.nested import Nested


class Counts(NamedTuple):
    """Baum-Welch's statistics: the family's `Moments`, then the expected starts and moves."""

    count: Any
    total: Any
    initial: Float[Array, " state"]
    transitions: Float[Array, "state state"]


class HMM(DiscreteModel):
    """p(x, z) = π[z₁]·Πₜ A[zₜ₋₁, zₜ]·Πₜ p(xₜ | θ of state zₜ), for each sequence.

    The parameters are one dictionary: "initial" (π), "transitions" (A, from row to column), and
    the family's own, each with the state as its first axis. A row of only NaN is a missing step.
    A probability of 0 in `fixed`, or in a fit's `init`, is a structural zero.

    Args:
        family: A state's distribution: any `Family`, or a mixture such as `GMM(2)`.
        n_states: K. A `Union` knows its own.
        allowed: A K×K mask of the moves that can happen. The others are fixed at 0.
        **options: As for `Mixture`. A `temperature` of 0 is Viterbi training, and `concentration`
            is a Dirichlet prior on π and on each row of A.
    """

    sequential = True
    handles_missing = True
    own_names = ("initial", "transitions")

    def __init__(
        self,
        family: Family | Mixture,
        n_states: int | None = None,
        *,
        allowed: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(
            Nested(family) if isinstance(family, Mixture) else family, n_states, **options
        )
        if clash := sorted(self.family.constraints.keys() & set(self.own_names)):
            raise TypeError(f"{clash} name the chain's parameters; rename those of {family!r}")
        for name, value in self.own_placeholder().items():
            if isinstance(given := self.fixed.get(name), np.ndarray):
                self.fixed[name] = chain_params.read_fixed_rows(name, given, value.shape)
        if allowed is not None:
            self.fixed["transitions"] = chain_params.read_allowed(
                allowed, self.n_states, self.fixed
            )
        self._centre: Any = None

    @property
    def n_states(self) -> int:
        """K."""
        return self.n_components

    # EM

    def log_emissions(self, params: Params, batch: Batch) -> Float[Array, "row state"]:
        """log p(xₜ | zₜ), which is 0 at a missing step."""
        (rows, is_seen), own = self._seen(batch), self.of_family(params)
        values = map_tiles(lambda tile: self.family.log_probs(own, tile), rows, self._width(batch))
        return jnp.where(is_seen[None], values.T, 0).T if batch.missing else values

    def log_potentials(self, params: Params, batch: Batch) -> Float[Array, "row state"]:
        """The same, plus log π in a sequence's first row."""
        values = self.log_emissions(params, batch).T
        initial = self._logs(params, "initial").astype(values.dtype)[:, None]
        return (values + jnp.where(_is_first(batch)[None], initial, 0)).T

    def trellis(self, params: Params, batch: Batch, labels: Any = None) -> Trellis:
        """All that chain inference sees. A known label rules out the row's other states."""
        values = self.log_potentials(params, batch).T
        if labels is not None:
            is_open = (labels < 0) | (
                jnp.arange(len(values), dtype=labels.dtype)[:, None] == labels
            )
            values = jnp.where(is_open, values, -jnp.inf)
        return Trellis(values.T, self._logs(params, "transitions"), _is_first(batch), batch.lanes)

    def e_step(self, params: Params, batch: Batch) -> Assignment:
        """Forward-backward at the model's temperature, or Viterbi at 0."""
        return self._posterior(self.trellis(params, batch), batch)

    def infer(self, params: Params, batch: Batch) -> Assignment:
        """The E-step given any labels, which inform the rows around them too."""
        if batch.labels is None:
            return self.e_step(params, batch)
        q = self._posterior(self.trellis(params, batch, batch.labels), batch)
        return q.given(batch.labels)  # Even a partition that no path can follow is a start.

    def _posterior(self, trellis: Trellis, batch: Batch) -> Assignment:
        q = viterbi(trellis) if self.hard else Chain(trellis, batch.weights, self.temperature)
        return q.replace(log_evidence=_unless_padding(q.log_evidence, batch))

    def statistics(self, params: Params, batch: Batch, q: Assignment) -> Counts:
        """The family's statistics, and how often each state is expected to begin and to follow."""
        own, fixed, is_first = self.of_family(params), self._fixed_in_family, _is_first(batch)

        def gather(tile: Batch, probs: Array) -> Any:
            return self.family.gather(own, tile, Categorical.from_probs(probs.T), fixed)

        moments = self.over_emissions(gather, batch, q)
        return Counts(
            count=moments.count,
            total=moments.total,
            initial=(q.probs.T * jnp.where(is_first, batch.weights, 0)[None]).sum(axis=1),
            transitions=count_moves(q, batch.weights, is_first),
        )

    def over_emissions(self, function: Any, batch: Batch, q: Assignment) -> Any:
        """The sum of `function(rows, their probabilities by state)` over the observed steps."""
        rows, is_seen = self._seen(batch)
        probs = jnp.where(is_seen[None], q.probs.T, 0) if batch.missing else q.probs.T
        return sum_tiles(function, rows, probs, self._width(batch))

    def own_m_step(self, params: Params, stats: Counts) -> Params:
        """π and each row of A are in proportion to their counts."""
        return {
            name: chain_params.best_rows(
                getattr(stats, name) + (self.concentration - 1), params[name], self.fixed.get(name)
            )
            for name in self.own_names
        }

    def _climb(self, params: Params, exact: Params, ascent: Ascent) -> Search:
        return _ChainClimb(params, exact, ascent)

    def expected_log_joint(
        self, params: Params, batch: Batch, q: Assignment
    ) -> Float[Array, " row"]:
        """E_q[log p(xₜ, zₜ | zₜ₋₁)]. With the entropy, it sums to each sequence's evidence."""
        moves = expect_moves(q, self._logs(params, "transitions"), _is_first(batch))
        return _unless_padding(q.expect(self.log_potentials(params, batch)) + moves, batch)

    def log_prior(self, params: Params) -> Any:
        """The Dirichlets on the probabilities that are not 0, and the family's own prior."""
        probs = jnp.concatenate([jnp.ravel(params[name]) for name in self.own_names])
        dirichlet = xlogy(self.concentration - 1, jnp.where(probs == 0, 1, probs)).sum()
        return dirichlet + self.family.log_priors(self.of_family(params))

    def _logs(self, params: Params, name: str) -> Array:
        return chain_params.logarithms(jnp.asarray(params[name]), self.fixed.get(name))

    def _seen(self, batch: Batch) -> tuple[Batch, Array]:
        return with_stand_ins(batch, self._centre, self.family.handles_missing)

    def _width(self, batch: Batch) -> int:
        return self.width(None, batch.centred.shape[1])

    # Starts

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """A mixture's random start, with a chain that favours no state. It can be traced."""
        rows, is_seen = self._seen(batch)
        rows = rows.replace(weights=rows.weights * is_seen, is_first=None, lanes=1)
        mixture = Mixture(self.family, self.n_states).replace(fixed=self._fixed_in_family)
        own = mixture.of_family(mixture.init(key, rows))
        return own | self._valid_chain(self.own_placeholder())

    @property
    def is_seeded(self) -> bool:
        """Unless a subclass has its own `init`."""
        return type(self).init is HMM.init

    @property
    def searches_on_sample(self) -> bool:  # type: ignore[override]
        """A sample holds runs from within long sequences, so any state must be able to begin."""
        is_one_way = not hmm_seeding.reachable(self._allowed).all()
        return not is_one_way and bool(np.all(self.fixed.get("initial", 1) != 0))

    def own_placeholder(self) -> Params:
        """Equal chances."""
        k = self.n_states
        return {"initial": np.full(k, 1 / k), "transitions": np.full((k, k), 1 / k)}

    def _partitions(self, data: Dataset, rng: np.random.Generator, n: int) -> list[np.ndarray]:
        """Half of the varied ones use the order of the rows, and all if few rows differ."""
        (rows, kept), k = seen_rows(data), self.n_states
        n_ordered = n // 2 if self.seeding == "varied" and self.family.is_exchangeable else 0
        n_ordered = n if rows.count_distinct(enough=k) < k else n_ordered
        found = super()._partitions(rows, rng, n - n_ordered) if n > n_ordered else []
        progress = hmm_seeding.progress_of(data)[kept]
        found += hmm_seeding.in_order(rows, progress, self._allowed, n_ordered, rng)
        latest = np.maximum(kept.searchsorted(np.arange(len(data)), "right") - 1, 0)
        return [labels[latest] for labels in found]

    def _renumbered(self, labels: np.ndarray, data: Dataset, rng: np.random.Generator) -> Any:
        if self._allowed.all() or (self._fixed_in_family and rng.random() < 0.5):
            return super()._renumbered(labels, data, rng)
        return hmm_seeding.arranged(labels, hmm_seeding.progress_of(data), self._allowed, rng)

    @property
    def _allowed(self) -> np.ndarray:
        return np.asarray(self.fixed.get("transitions", np.ones((self.n_states,) * 2))) != 0

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """The M-step from the labels."""
        rows, kept = seen_rows(data)
        return super().start_from_labels(labels[kept], rows)._replace(labels=labels)

    def loosened(self, params: Params) -> Params:
        """A partition is no reason to rule out a move, and says least about where chains begin."""
        shares = {"initial": 1 / 2, "transitions": 1 / 20}
        return super().loosened(params) | {
            name: chain_params.loosened_rows(params[name], self.fixed.get(name), share)
            for name, share in shares.items()
        }

    def project(self, params: Params) -> Params:
        """θ with its fixed values set, and inside the family."""
        own = self.family.tied(self.of_family(params))
        weights = jnp.full(self.n_states, 1 / self.n_states, jnp.result_type(params["initial"]))
        return self._valid_chain(params) | self.family.project(own, weights, self._fixed_in_family)

    def _valid_chain(self, params: Params) -> Params:
        return {n: proportions(jnp.asarray(params[n]), self.fixed.get(n)) for n in self.own_names}

    # What the engine and the fit ask

    def validate(self, data: Dataset) -> None:
        """A whole step may be missing under any family, but single cells only if it allows."""
        has_gaps = data.missing == data.n_columns
        for rows in (seen_rows(piece)[0] for piece in data.pieces()) if has_gaps else [data]:
            if len(rows):
                self._validate_rows(rows)

    def _validate_rows(self, rows: Dataset) -> None:
        if rows.missing and not self.family.handles_missing and (cell := rows.locate(np.isnan)):
            raise ValueError(
                f"{cell[0]} is NaN in row {cell[1]}, and {type(self.family).__name__} needs all of "
                "a step's cells or none; fill the cell, or set the whole row to NaN"
            )
        self.family.validate(rows)

    def validate_for_fit(self, data: Dataset) -> None:
        """Every state needs a step. Order can tell apart more states than there are symbols."""
        k, n = self.n_states, len(data) - data.n_missing // data.n_columns
        if n < k:
            raise ValueError(
                f"{k} states need {k} observed steps, but there are {n}; ask for fewer"
            )
        super().validate_for_fit(data)

    def _check_fixed(self, params: Params) -> None:
        check_fixed(self._fixed_in_family, self.constraints_of(params), params)

    def adapt(self, summary: Summary) -> Self:
        """Scale the family to the data."""
        return super().adapt(summary).replace(_centre=summary.centre)

    def constraints_of(self, params: Params) -> Any:
        """π and each row of A lie on the simplex."""
        chain = {name: chain_params.rooted_simplex(params[name]) for name in self.own_names}
        return chain | self.family.constraints_of(self.of_family(params))

    def specialised(self, params: Params, data: Dataset) -> Self | None:
        """A Gaussian in expanded form."""
        return self._expanded(HMM, params, data)

    def rounding(self, params: Params, batch: Batch) -> Any:
        """The family's in its worst state, and a row of A sums to 1 only to within rounding."""
        weights = jnp.ones_like(params["initial"])
        own = self.family.rounding(self.of_family(params), weights, self._seen(batch)[0])
        return own + self.n_states * (jnp.finfo(batch.dtype).eps + chain_params.LEAST_PROBABILITY)

    def n_params(self, params: Params) -> int:
        """The probabilities that are neither fixed nor 0, less one a row, and the family's."""
        each = (
            chain_params.count_free_entries(params[n], self.fixed.get(n)) for n in self.own_names
        )
        return sum(each) + self.family.n_free(self.of_family(params), self._fixed_in_family)

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """States that are never visited, or that the family finds to have collapsed."""
        lengths = np.diff(data.ends, prepend=0)
        share = chain_params.occupancy(params["initial"], params["transitions"], lengths)
        share *= max(data.total_weight, len(data))
        share *= 1 - data.n_missing / (data.n_columns * len(data))
        found = self._flaws(params, data, share if rows is None else rows, share < 1e-3)
        return [f"state {k} {how}" for k, how in found]

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """π, the family's parameters, and the chance of moving to each state."""
        own = self.family.describe(self.of_family(params))
        chain = {name: np.round(params[name], 12) for name in self.own_names}
        return {"initial": chain["initial"], **own, "to": chain["transitions"]}

    def columns_of(self, parameter: str, names: Names) -> Names:
        """The transitions lead to states, so a summary must not name them after columns."""
        return (
            None if parameter in ("to", *self.own_names) else seen_by(self.family, parameter, names)
        )

    # After the fit

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """log p(xₜ | x before t), whatever the temperature. A sequence's sum is its log density."""
        return _unless_padding(
            Chain(self.trellis(params, batch), batch.weights).log_evidence, batch
        )

    def filter(self, params: Params, batch: Batch) -> Float[Array, "row state"]:
        """p(zₜ | x up to t), which is NaN in a row that has probability 0."""
        q = Chain(self.trellis(params, batch), batch.weights)
        is_impossible = jnp.isneginf(q.log_evidence) | self._is_novel(params, batch)
        return jnp.where(is_impossible[:, None], jnp.nan, q.filtered)

    def assign(self, params: Params, batch: Batch) -> Assignment:
        """The E-step, in which a symbol that the fit never saw has its true probability, 0."""
        q = self.e_step(params, batch)
        evidence = jnp.where(self._is_novel(params, batch), -jnp.inf, q.log_evidence)
        return q.replace(log_evidence=evidence)

    def _is_novel(self, params: Params, batch: Batch) -> Bool[Array, " row"]:
        """The rows that owe all their probability to a floor, so that no path explains them."""
        own = self.family.without_floors(self.of_family(params))
        return jnp.isneginf(self.log_emissions(own, batch)).all(axis=1)

    def forecast(
        self, params: Params, filtered: Any, steps: int
    ) -> tuple[LatentVariableModel, Sequence[Params]]:
        """Each later step is a mixture of the states, with the weights p(zₜ | x up to t)·Aʰ."""
        weights, own, found = np.asarray(filtered, np.float64), self.of_family(params), []
        for _ in range(steps):
            weights = weights @ np.asarray(params["transitions"])
            found.append({"weights": weights / weights.sum(), **own})
        return Mixture(self.family, self.n_states), found

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """One sequence of `n` steps."""
        return _simulate(self, key, params, n)[0]

    def simulate(
        self, params: Params, n: int, *, seed: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """One sequence of `n` steps, and its states."""
        with allow_float64():
            key, n = random_key(np.random.default_rng(seed)), whole_number("n", n)
            params = {name: np.asarray(value, float) for name, value in params.items()}
            return jax.device_get(jax.jit(_simulate, static_argnums=3)(self, key, params, n))


class _ChainClimb(Climb):
    """A numerical M-step that sees only the observed steps."""

    def statistics(self, model: HMM, batch: Batch) -> Any:
        def terms(tile: Batch, probs: Array) -> Any:
            return self.ascent.statistics(tile, probs * tile.weights[None])

        return model.over_emissions(terms, batch, model.infer(self.old, batch))


def _simulate(
    model: HMM, key: PRNGKeyArray, params: Params, n: int
) -> tuple[Float[Array, "row column"], Int[Array, " row"]]:
    first, second = jax.random.split(key)
    states = walk(first, jnp.asarray(params["initial"]), jnp.asarray(params["transitions"]), n)
    return model.family.samples(second, model.of_family(params), states), states


def _is_first(batch: Batch) -> Bool[Array, " row"]:
    return jnp.arange(len(batch.weights)) == 0 if batch.is_first is None else batch.is_first


def _unless_padding(terms: Float[Array, " row"], batch: Batch) -> Float[Array, " row"]:
    """A row that pads a batch may be one with which no sequence can begin, and 0 × -∞ is NaN."""
    return jnp.where((batch.weights == 0) & jnp.isneginf(terms), 0, terms)
