"""A mixture as the distribution of one component, such as a hidden state's Gaussian mixture."""

import zlib
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core.ascent import Ascent, together
from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.constraints import simplex
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments, configured
from jaxem.core.fixed import Fixed, overlay, spread_out
from jaxem.core.model import Params, random_key
from jaxem.core.module import Module
from jaxem.core.posteriors import Assignment, Categorical
from jaxem.core.precision import cast_floats, wide
from jaxem.core.summary import Summary, summarise_traced
from jaxem.models.chain_params import best_rows, count_free_entries
from jaxem.models.discrete import proportions, random_cells
from jaxem.models.mixture import Mixture

_ROWS_FOR_START = 2048


class Nested(Family):
    """p(x | θ) = Σₘ cₘ p(x | θₘ), with the weights c called "mixing".

    Every parameter has the outer component as its first axis and m as its second. The inner family
    sees them as K·M components in a row, so whatever it ties or shares is common to them all.
    """

    def __init__(self, mixture: Mixture) -> None:
        steps = ("log_weights", "log_joint", "e_step", "statistics", "m_step", "maximise")
        is_plain = all(getattr(type(mixture), s) is getattr(Mixture, s) for s in steps)
        family = mixture.family
        if not is_plain or not family.is_exchangeable or "mixing" in family.constraints:
            raise TypeError(
                f"{mixture!r} cannot be a state's distribution; use GMM(m) or Mixture(family, m), "
                "with a family that is neither a Union nor a mixture"
            )
        if mixture.fixed or mixture.temperature != 1 or mixture.concentration != 1:
            raise ValueError(
                f"give fixed, temperature and concentration to the outer model, not to {mixture!r}"
            )
        self.family, self.n_inner = family, mixture.n_components

    @property
    def inner(self) -> Family:
        """The inner family, with the outer model's options."""
        return configured(self.family, self.shared, self.optimizer)

    def flat(self, params: Params) -> Params:
        """The inner family's parameters, as K·M components."""
        return {n: a.reshape(-1, *a.shape[2:]) for n, a in params.items() if n != "mixing"}

    def stacked(self, params: Params) -> Params:
        """The inverse of `flat`."""
        return {name: a.reshape(-1, self.n_inner, *a.shape[1:]) for name, a in params.items()}

    def _both(self, params: Params, fixed: Fixed) -> tuple[Params, Fixed]:
        full = {name: spread_out(value, np.shape(params[name])) for name, value in fixed.items()}
        return self.flat(params), self.flat(full)

    # The density

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log Σₘ cₘ p(x | θₘ)."""
        own = {name: value for name, value in params.items() if name != "mixing"}
        each = jax.vmap(self.inner.log_prob, (0, None))(own, x)
        return jax.nn.logsumexp(jnp.log(params["mixing"]) + each)

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and outer component."""
        return jax.nn.logsumexp(self._log_joint(params, batch), axis=1).T

    def _log_joint(self, params: Params, batch: Batch) -> Float[Array, "component inner row"]:
        each = self.inner.log_probs(self.flat(params), batch).T
        log_mixing = jnp.log(params["mixing"]).astype(each.dtype)
        return log_mixing[:, :, None] + each.reshape(*log_mixing.shape, -1)

    def divided(self, params: Params, batch: Batch, r: Responsibilities) -> Responsibilities:
        """Each outer component's responsibilities, divided among its own by Bayes' rule."""
        log_joint = self._log_joint(params, batch)
        within = jax.nn.softmax(jnp.maximum(log_joint, jnp.finfo(log_joint.dtype).min), axis=1)
        return (r[:, None] * within).reshape(-1, r.shape[1])

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """An inner component for each row, then a row from it."""
        first, second = jax.random.split(key)
        within = jax.random.categorical(first, jnp.log(params["mixing"])[labels])
        labels = labels * self.n_inner + within.astype(labels.dtype)
        return self.inner.samples(second, self.flat(params), labels)

    # The M-step, in which m is one more latent variable

    def is_exact(self, fixed: Fixed) -> bool:
        """As the inner family's is."""
        return self.inner.is_exact({name: a for name, a in fixed.items() if name != "mixing"})

    def gather(self, params: Params, batch: Batch, q: Assignment, fixed: Fixed) -> Moments:
        """The inner family's statistics."""
        own, held = self._both(params, fixed)
        q = Categorical.from_probs(self.divided(params, batch, q.probs.T).T)
        stats = self.inner.gather(own, batch, q, held)
        return Moments(stats.count.reshape(-1, self.n_inner).sum(axis=1), stats)

    def maximise(self, params: Params, stats: Moments, fixed: Fixed) -> Params | Ascent:
        """cₘ ∝ nₘ, and the inner family's M-step."""
        own, held = self._both(params, fixed)
        counts = stats.total.count.reshape(-1, self.n_inner)
        mixing = {"mixing": best_rows(counts, params["mixing"], fixed.get("mixing"))}
        step = self.inner.maximise(own, stats.total, held)
        return together(_Inside(self, params), [step, mixing])

    def log_priors(self, params: Params) -> Any:
        """The inner family's."""
        return self.inner.log_priors(self.flat(params))

    # Starts

    def initials(self, summary: Summary, n_components: int) -> Params:
        """Equal components with equal weights."""
        own = self.stacked(self.inner.initials(summary, n_components * self.n_inner))
        return {"mixing": np.full((n_components, self.n_inner), 1 / self.n_inner), **own}

    def start(self, params: Params, data: Dataset, labels: np.ndarray, fixed: Fixed) -> Params:
        """`guesses`, from a sample in which every group has an equal part."""
        rng, k = np.random.default_rng(zlib.crc32(labels.tobytes())), len(params["mixing"])
        groups = [np.flatnonzero(labels == group) for group in range(k)]
        size = max(_ROWS_FOR_START // k, 16 * self.n_inner)
        chosen = [np.resize(rng.permutation(g if len(g) else len(labels)), size) for g in groups]
        rows = np.concatenate(chosen)
        parts: Any = (data.x[rows].astype(wide()), np.zeros(data.n_columns), np.ones(len(rows)))
        batch = Batch(*parts, rows).replace(missing=data.missing)  # type: ignore[call-arg]
        r = np.eye(k).repeat(size, axis=1) * data.counts[rows]
        return jax.device_get(_guesses(self, random_key(rng), params, batch, r, fixed))

    def guesses(self, key: Any, params: Params, batch: Batch, r: Array, fixed: Fixed) -> Params:
        """Equal inner components would stay equal, so each takes its own cell of the rows."""
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
        points = jnp.nan_to_num((batch.x - summary.mean[None]) / summary.spread[None])

        def cells(key: PRNGKeyArray, weights: Array) -> Array:
            nearest = random_cells(key, points, weights, self.n_inner).probs.T
            return weights[None] * (0.99 * nearest + 0.01 / self.n_inner)

        r = jax.vmap(cells)(jax.random.split(key, len(r)), r).reshape(-1, r.shape[1])
        own, held = self._both(params, fixed)
        own = self.inner.guesses(key, own, batch, r, held)
        if self.inner.is_exact(held):
            rows = batch.replace(weights=jnp.ones_like(batch.weights))
            stats = self.inner.gather(own, rows, Categorical.from_probs(r.T), held)
            own = self.inner.maximise(own, stats, held)
        return params | self.stacked(own)

    def tied(self, params: Params) -> Params:
        """The inner family's."""
        return params | self.stacked(self.inner.tied(self.flat(params)))

    def loosened(self, params: Params, fixed: Fixed) -> Params:
        """The inner family's."""
        return params | self.stacked(self.inner.loosened(*self._both(params, fixed)))

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """Weights that sum to 1, and the inner family's projection."""
        own, held = self._both(params, fixed)
        mixing = proportions(jnp.asarray(overlay(params, fixed)["mixing"]))
        own = self.inner.project(own, (weights[:, None] * mixing).ravel(), held)
        return {"mixing": mixing, **self.stacked(own)}

    # What the model asks

    @property
    def constraints(self) -> Any:
        """The weights lie on the simplex."""
        return {"mixing": simplex(self.n_inner), **self.family.constraints}

    def constraints_of(self, params: Params) -> dict[str, Any]:
        """The same: `tied` sees to what is shared."""
        return self.constraints

    @property
    def shift_invariant(self) -> bool:
        """As the inner family is."""
        return self.family.shift_invariant

    @property
    def handles_missing(self) -> bool:
        """As the inner family does."""
        return self.family.handles_missing

    @property
    def has_prior(self) -> bool:
        """As the inner family has."""
        return self.family.has_prior

    def validate(self, data: Dataset) -> None:
        """The inner family's."""
        self.inner.validate(data)

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """The inner family's."""
        self.inner.check_fixed(*self._both(params, fixed))

    def check_shared(self, params: Params, fixed: Fixed) -> None:
        """The inner family's."""
        self.inner.check_shared(self.flat(params), fixed)

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Scale the inner family to the data."""
        return self.replace(family=self.family.adapt(summary, n_components * self.n_inner))

    def width(self, n_columns: int) -> int:
        """The inner family's, for each inner component."""
        return self.n_inner * self.family.width(n_columns)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The inner family's."""
        weights = (weights[:, None] * params["mixing"]).ravel()
        return self.inner.rounding(self.flat(params), weights, batch)

    def n_free(self, params: Params, fixed: Fixed) -> int:
        """M - 1 weights for each outer component, and the inner family's parameters."""
        n_weights = count_free_entries(params["mixing"], fixed.get("mixing"))
        return n_weights + self.inner.n_free(*self._both(params, fixed))

    def flaws_unless_fixed(
        self, params: Params, rows: np.ndarray, data: Dataset, fixed: Fixed
    ) -> dict[int, str]:
        """A collapse of any inner component."""
        own, held = self._both(params, fixed)
        rows = (rows[:, None] * params["mixing"]).ravel()
        found = self.inner.flaws_unless_fixed(own, rows, data, held).items()
        return {k // self.n_inner: f"has a component that {how}" for k, how in found}

    def describe(self, params: Params) -> dict[str, Any]:
        """The weights, and the inner family's parameters."""
        return {"mixing": params["mixing"], **self.stacked(self.inner.describe(self.flat(params)))}

    def columns_of(self, parameter: str, names: Any) -> None:
        """A parameter's second axis is the inner component, so a summary gives it no names."""

    def notes(self, data: Dataset) -> list[str]:
        """The inner family's."""
        return self.inner.notes(data)

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, {self.n_inner})"


class _Inside(Module):
    """The inner family's term of Q and the weights', with m's posterior held at the old θ."""

    def __init__(self, family: Nested, old: Params) -> None:
        self.family, self.old = family, old

    def view(self, i: int, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        return batch, self.family.divided(self.old, batch, r)

    def named(self, i: int, values: Mapping[str, Any]) -> Params:
        return values if i else self.family.stacked(values)


@jax.jit
def _guesses(family: Nested, *arguments: Any) -> Params:
    with jax.default_matmul_precision("highest"):
        return family.guesses(*arguments)
