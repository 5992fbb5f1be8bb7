"""The distribution of one component of a mixture."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core import guess as guessing
from jaxem.core.ascent import Ascent, Newton
from jaxem.core.batch import Batch
from jaxem.core.chart import Chart, Slope
from jaxem.core.collapse import spikes
from jaxem.core.constraints import (
    Constraint,
    count_free,
    positive,
    real,
    shared,
    simplex,
    unit_interval,
)
from jaxem.core.data import Dataset
from jaxem.core.fixed import Fixed, count_fixed, keep_where, overlay, spread_out
from jaxem.core.model import Params
from jaxem.core.module import Module
from jaxem.core.optimiser import Optimiser
from jaxem.core.posteriors import Assignment
from jaxem.core.precision import cast_floats
from jaxem.core.summary import Summary


class Moments(NamedTuple):
    """Sums over rows, each row weighted by a component's responsibility r.

    Attributes:
        count: Σ r.
        total: Σ r·statistics(x).
    """

    count: Any
    total: Any


class Family(Module):
    """A parametric distribution p(x | θ), written for one row and one component.

    A subclass gives `constraints` and `log_prob`. With those alone, the M-step is numerical; add
    `m_step`, and `statistics` unless Σ r·x is enough, for a closed form.

    The methods with plural names act on all components at once, with the component as the first
    axis of every parameter. They default to the singular ones, and exist to be made faster.

    Attributes:
        constraints: A dictionary from each parameter's name to its constraint.
        shift_invariant: Whether the family reads `batch.centred`, so the data may be centred.
        handles_missing: Whether NaN cells are allowed.
        shared: The names of the parameters that have one value for all components.
        optimizer: An optax optimiser for the numerical M-step, or None for Newton's method.
        is_exchangeable: Whether all components have the same form, unlike those of a `Union`.
    """

    constraints: Any
    shift_invariant: Any = False
    handles_missing: Any = False
    shared: tuple[str, ...] = ()
    optimizer: Any = None
    is_exchangeable = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent's fast path must not hide what a subclass has rewritten.
        for singular, plurals in _PLURALS.items():
            for plural in plurals:
                if singular in vars(cls) and plural not in vars(cls):
                    setattr(cls, plural, getattr(Family, plural))

    # One component

    @abstractmethod
    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log p(x | θ)."""

    def statistics(self, params: Params, x: Float[Array, " column"]) -> Any:
        """The sufficient statistics of one row, as a pytree."""
        return x

    def m_step(self, params: Params, stats: Moments) -> Params:
        """The θ that maximises Σ r·log p(x | θ) + log prior."""
        raise NotImplementedError(f"{type(self).__name__} has no closed-form M-step")

    def log_prior(self, params: Params) -> Any:
        """log p(θ), up to a constant."""
        return 0.0

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """One random row."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    def initial(self, summary: Summary) -> Params:
        """A θ for the first M-step to begin from."""
        n_columns = len(summary.centre)
        return {name: c.neutral(n_columns) for name, c in self.constraints.items()}

    # All components

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log p(x | θₖ) for each row and component."""
        each_row = jax.vmap(self.log_prob, (None, 0))
        each = jax.vmap(each_row, (0, None), axis_size=None if params else 1)
        values = each(cast_floats(params, batch.dtype), batch.x)
        if values.ndim != 2:
            raise TypeError(
                f"{type(self).__name__}.log_prob must return one number for a row, not shape "
                f"{values.shape[2:]}; end it with .sum()"
            )
        return values.T.astype(batch.dtype)

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Each component's `Moments` over one batch."""
        r = q.probs.T * batch.weights[None]
        each_row = jax.vmap(self.statistics, (None, 0))
        terms = jax.vmap(each_row, (0, None))(cast_floats(params, batch.dtype), batch.x)
        total = jax.tree.map(lambda t: jnp.einsum("kb,kb...->k...", r, t.astype(r.dtype)), terms)
        return Moments(r.sum(axis=1), total)

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """Each component's M-step. One with no rows keeps its θ."""
        new = jax.vmap(self.m_step)(params, stats)
        new = {name: jnp.reshape(new[name], jnp.shape(old)) for name, old in params.items()}
        return overlay(keep_where(stats.count == 0, params, new), fixed)

    def log_priors(self, params: Params) -> Any:
        """The sum of the components' log priors."""
        return jax.vmap(lambda one: jnp.sum(self.log_prior(one)))(params).sum()

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """One random row from each of the named components."""

        def one(draw: tuple[PRNGKeyArray, Array]) -> Array:
            return jnp.atleast_1d(self.sample(draw[0], jax.tree.map(lambda a: a[draw[1]], params)))

        return jax.lax.map(one, (jax.random.split(key, len(labels)), labels), batch_size=1024)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Whether `m_steps` is exact with these parameters fixed.

        Fixing one parameter changes the best value of another, which `m_step` cannot know. A lone
        parameter with independent entries has no such coupling.
        """
        if type(self).m_step is Family.m_step:
            return False
        kinds = list(self.constraints.values())
        return not fixed or (len(kinds) == 1 and kinds[0].is_elementwise)

    def is_exact(self, fixed: Fixed) -> bool:
        """Whether the M-step is `m_steps`, which knows nothing of shared parameters."""
        return not self.constraints or (not self.shared and self.is_closed_form(fixed))

    def gather(self, params: Params, batch: Batch, q: Assignment, fixed: Fixed) -> Moments:
        """What the M-step needs from one batch: moments, or else the slope of Q."""
        if self.is_exact(fixed):
            return self.moments(params, batch, q)
        r = q.probs.T * batch.weights[None]
        slope = Chart(self, params, fixed).slope(batch, r, second_order=self.optimizer is None)
        return Moments(r.sum(axis=1), slope)

    def maximise(self, params: Params, stats: Moments, fixed: Fixed) -> Params | Ascent:
        """The M-step: exact, or else the beginning of a numerical one."""
        if not isinstance(stats.total, Slope):
            return self.m_steps(params, stats, fixed)
        method = Newton if self.optimizer is None else Optimiser
        return method(Chart(self, params, fixed), stats.count, stats.total)

    # Starts

    def initials(self, summary: Summary, n_components: int) -> Params:
        """Equal components, for an M-step from labels to tell apart."""
        one = self.initial(summary)
        return {name: _as_array(a)[None].repeat(n_components, axis=0) for name, a in one.items()}

    def partitions(
        self, data: Dataset, n_components: int, draw: Callable[..., Any], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Labels to start from, given `draw(data, k)`, which partitions rows by distance."""
        return draw(data, n_components)

    def guess(self, params: Params, batch: Batch, fixed: Fixed) -> Params:
        """One component's θ near the best for a weighted batch, for M-steps to refine."""
        return guessing.guess(self, params, batch, fixed)

    def start(self, params: Params, data: Dataset, labels: np.ndarray, fixed: Fixed) -> Params:
        """The θ from which the M-step from labels begins, given equal components."""
        if self.is_exact(fixed):
            return params
        return self.tied(guessing.guess_from_labels(self, params, data, labels, fixed))

    def guesses(self, key: Any, params: Params, batch: Batch, r: Array, fixed: Fixed) -> Params:
        """The same from weighted responsibilities, in a form that can be traced."""
        if self.is_exact(fixed):
            return params
        return self.tied(guessing.guess_traced(key, self, params, batch, r, fixed))

    def tied(self, params: Params) -> Params:
        """θ with each shared parameter at its average over the components."""
        means = {name: params[name].mean(axis=0, keepdims=True) for name in self.shared}
        return params | {name: a.repeat(len(params[name]), axis=0) for name, a in means.items()}

    def loosened(self, params: Params, fixed: Fixed) -> Params:
        """θ moved off any boundary on which a hard partition left it, and which EM cannot leave."""
        kinds = {name: kind for name, kind in self.constraints.items() if name not in fixed}
        return params | {name: guessing.inside(kind, params[name]) for name, kind in kinds.items()}

    # As in LatentVariableModel, for all components

    def constraints_of(self, params: Params) -> dict[str, Any]:
        """The constraints on all components together, which show what they share."""
        return {
            name: shared(kind, len(params[name])) if name in self.shared else kind
            for name, kind in self.constraints.items()
        }

    def validate(self, data: Dataset) -> None:
        """Raise a ValueError for rows outside the support."""

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """Raise a ValueError for fixed values that the M-step cannot honour."""

    def check_shared(self, params: Params, fixed: Fixed) -> None:
        """Raise a ValueError if the numerical M-step cannot share these parameters."""
        if both := sorted(fixed.keys() & set(self.shared)):
            raise ValueError(f"{both} cannot be both fixed and shared; fix one value for all")
        if self.shared and self.replace(shared=())._has_ties(params):
            raise ValueError(
                f"{self!r} already ties its parameters together, so it cannot share "
                f"{list(self.shared)} too; choose a form in which each component is free"
            )

    def _has_ties(self, params: Params) -> bool:
        """Whether there are fewer parameters than the constraints show, as in a tied Σ."""
        first = {name: value[:1] for name, value in params.items()}
        if all(kind.is_elementwise for kind in self.constraints.values()):
            return self.n_params(params, {}) != Family.n_params(self, params, {})
        return self.n_params(params, {}) < len(params[min(params)]) * self.n_params(first, {})

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """The family with its floors and priors scaled to the data."""
        return self

    def widened(self, peers: Sequence["Family"]) -> Self:
        """This family in a form that shares one compiled program with peers like it."""
        return self

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """Move a given θ into the set that the M-step searches."""
        return overlay(params, fixed)

    def without_floors(self, params: Params) -> Params:
        """θ with each probability or rate that is at the M-step's floor in every component at 0."""

        def one(kind: Constraint, value: Array) -> Array:
            eps = jnp.finfo(jnp.result_type(value)).eps
            if isinstance(kind, unit_interval):
                value = jnp.where((value >= 1 - 2 * eps).all(axis=0, keepdims=True), 1, value)
            if isinstance(kind, unit_interval | simplex | positive):
                value = jnp.where((abs(value - eps) < eps / 1e3).all(0, keepdims=True), 0, value)
            return value

        return {name: one(self.constraints[name], jnp.asarray(a)) for name, a in params.items()}

    def width(self, n_columns: int) -> int:
        """About how many numbers a pass holds for each row and component."""
        return n_columns

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The error in one row's evidence that ill-conditioning adds to ordinary rounding."""
        return 0.0

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The number of free parameters."""
        return sum(
            c.n_free(np.shape(params[name])) - count_fixed(c, params[name], fixed.get(name))
            for name, c in self.constraints_of(params).items()
        )

    def n_free(self, params: Params, fixed: Fixed) -> int:
        """`n_params` with each shared parameter counted once, even if a subclass overrides that."""
        plain = self.replace(shared=())
        repeats = count_free(plain.constraints_of(params), dict(params))
        repeats -= count_free(self.constraints_of(params), dict(params))
        return plain.n_params(params, fixed) - repeats

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """How each degenerate component has collapsed, given the number of rows in each."""
        return spikes(self, params, rows, data)

    def flaws_unless_fixed(
        self, params: Params, rows: np.ndarray, data: Dataset, fixed: Fixed
    ) -> dict[int, str]:
        """`flaws`, except in a component of which the user has left only locations free."""
        scales = [name for name, kind in self.constraints.items() if not isinstance(kind, real)]
        is_held = np.full(len(rows), bool(scales) and fixed.keys() >= set(scales))
        for name in scales if is_held.any() else ():
            is_free = np.isnan(spread_out(fixed[name], params[name].shape))
            is_held &= ~is_free.reshape(len(rows), -1).any(axis=1)
        return {k: how for k, how in self.flaws(params, rows, data).items() if not is_held[k]}

    def describe(self, params: Params) -> dict[str, Any]:
        """The parameters worth printing, in the order of the constraints."""
        return {name: params[name] for name in self.constraints}

    def notes(self, data: Dataset) -> list[str]:
        """What a user should know about the data, as this family sees it."""
        return []

    @property
    def has_prior(self) -> bool:
        """Whether there is a prior, which an unused component would still pay."""
        return type(self).log_prior is not Family.log_prior

    def __repr__(self) -> str:
        shown = (k for k in vars(self) if k[0] != "_" and k not in ("shared", "optimizer"))
        return f"{type(self).__name__}({', '.join(f'{k}={vars(self)[k]!r}' for k in shown)})"


def configured(family: Any, shared: Sequence[str] | str, optimizer: Any) -> Family:
    """A user's family with a model's options, or an error that says what is wrong with them."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be an instance of a Family, such as Gaussian(): {family!r}")
    kinds = getattr(family, "constraints", None)
    is_valid = isinstance(kinds, Mapping) and all(isinstance(c, Constraint) for c in kinds.values())
    if not is_valid or {"weights", "gate"} & family.constraints.keys():
        raise TypeError(
            f"{type(family).__name__}.constraints must be a dictionary from each parameter's "
            "name (other than 'weights' and 'gate') to its constraint, such as positive()"
        )
    if optimizer is not None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(f"optimizer must be one of optax's, such as adam(0.1): {optimizer!r}")
        family = family.replace(optimizer=optimizer)
    names = {n for a in (shared, family.shared) for n in ([a] if isinstance(a, str) else a)}
    if unknown := sorted(names - family.constraints.keys()):
        raise ValueError(f"cannot share {unknown}: the parameters are {sorted(family.constraints)}")
    return family.replace(shared=tuple(sorted(names))) if names else family


def _as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value, float)


_PLURALS = {
    "log_prob": ("log_probs",),
    "statistics": ("moments",),
    "m_step": ("m_steps",),
    "sample": ("samples",),
}
