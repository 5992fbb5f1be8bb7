"""Free coordinates around a family's current θ, and each component's Qₖ along them.

With q held at the old θ, Q splits into one term per component, Qₖ = Σ r·log p(x | θₖ). Its value
and derivatives add across batches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.constraints import from_free, to_free
from jaxem.core.fixed import Fixed, overlay, spread_out
from jaxem.core.model import Params
from jaxem.core.module import Module
from jaxem.core.precision import cast_floats
from jaxem.core.separable import is_separable

Responsibilities = Float[Array, "component row"]
Change = Float[Array, "component free"]


class Slope(NamedTuple):
    """Each component's Qₖ near the current θ.

    Attributes:
        value: Qₖ.
        magnitude: Σ r·|log p|, which sets the rounding in Qₖ.
        rounding: One unit of that rounding.
        gradient: Σ r·s, where s is a row's score.
        information: Σ r·s², for each coordinate.
        hessian: The second derivatives, if the M-step uses them.
    """

    value: Float[Array, " component"]
    magnitude: Float[Array, " component"]
    rounding: Float[Array, " component"]
    gradient: Change
    information: Change
    hessian: Any


class Chart(Module):
    """θ as a function of a change in each component's free coordinates.

    Components that are optimised together form a group. Each is its own group, unless a parameter
    is shared: then all form one, in which that parameter's coordinates appear once.
    """

    def __init__(self, family: Any, origin: Params, fixed: Fixed) -> None:
        self.family, self.origin = family, jax.tree.map(jnp.asarray, dict(origin))
        self.fixed = {name: spread_out(a, jnp.shape(origin[name])) for name, a in fixed.items()}

    @property
    def zero(self) -> Change:
        """No change."""
        leaves = jax.tree.leaves(self.origin)
        return jnp.zeros((len(leaves[0]), len(self.names)), jnp.result_type(*leaves))

    @property
    def names(self) -> np.ndarray:
        """The parameter to which each of a component's coordinates belongs."""
        kinds, names = self.family.constraints, sorted(self.origin)
        return np.repeat(names, [kinds[n].n_free(self.origin[n].shape[1:]) for n in names])

    def at(self, change: Change) -> Params:
        """θ after this change."""
        return jax.vmap(self._move)(self.origin, self.fixed, change)

    def _move(self, one: Params, fixed: Fixed, change: Array) -> Params:
        kinds = dict(self.family.constraints)
        free, unravel = ravel_pytree(to_free(kinds, one))
        return overlay(from_free(kinds, unravel((free + change).astype(free.dtype)), one), fixed)

    # Groups

    def _places(self) -> np.ndarray:
        """Where each component's coordinates lie among those of the one group."""
        places = np.arange(self.zero.size).reshape(self.zero.shape)
        places = np.where(np.isin(self.names, self.family.shared), places[:1], places)
        return np.unique(places, return_inverse=True)[1].reshape(places.shape)

    def pool(self, values: Array) -> Array:
        """Each group's sum of the components' numbers, gradients or Hessians."""
        if not self.family.shared:
            return values
        if values.ndim == 1:
            return values.sum(keepdims=True)
        at = self._places()
        index = (at,) if values.ndim == 2 else (at[:, :, None], at[:, None, :])
        return jnp.zeros((at.max() + 1,) * len(index), values.dtype).at[index].add(values)[None]

    def spread(self, change: Float[Array, "group free"]) -> Change:
        """Each component's share of the groups' change."""
        return change[0][self._places()] if self.family.shared else change

    def is_finite(self, params: Params) -> Array:
        """Whether each group's θ is finite."""
        bad = sum((~jnp.isfinite(a)).reshape(len(a), -1).sum(axis=1) for a in params.values())
        return self.pool(jnp.asarray(bad)) == 0

    # Q and the prior

    def terms(self, params: Params, batch: Batch, r: Responsibilities) -> Responsibilities:
        """r·log p(x | θₖ). A row with r = 0 adds 0."""
        return r * jnp.where(r > 0, self.family.log_probs(params, batch).T, 0)

    def log_priors(self, params: Params) -> Float[Array, " component"]:
        """Each component's log prior."""
        each = jax.vmap(lambda one: self.family.log_priors(_alone(one)))(params)
        return jnp.asarray(each, self.zero.dtype)

    def slope(self, batch: Batch, r: Responsibilities, second_order: bool) -> Slope:
        """One batch's share of each Qₖ and its derivatives, with no change."""
        terms = self.terms(self.origin, batch, r)
        magnitude = jnp.abs(terms).sum(axis=1)
        rule = _second_order if second_order else _first_order
        one = {name: value[0] for name, value in self.origin.items()}
        if second_order and is_separable(self.family, one, batch.x[0]):
            derivatives = self._by_cell(batch, r)
        else:
            derivatives = self._each(rule, self.zero, batch, r)
        return Slope(
            terms.sum(axis=1), magnitude, jnp.finfo(batch.dtype).eps * magnitude, *derivatives
        )

    def gradient(self, change: Change, batch: Batch, r: Responsibilities) -> Change:
        """One batch's share of each Qₖ's gradient after a change."""

        def rule(log_probs: Any, change: Array, batch: Batch, r: Array) -> Array:
            return jax.grad(lambda c: (r * log_probs(c, batch)).sum())(change)

        return self._each(rule, change, batch, r)

    def prior_gradient(self, change: Change) -> Change:
        """The gradient of each component's log prior."""
        return jax.grad(lambda c: self.log_priors(self.at(c)).sum())(change)

    def prior_hessian(self) -> Float[Array, "component free free"]:
        """Components do not interact, so one product gives the same column of every Hessian."""
        zero = self.zero

        def column(unit: Array) -> Array:
            return jax.jvp(self.prior_gradient, (zero,), (jnp.broadcast_to(unit, zero.shape),))[1]

        return jax.vmap(column, out_axes=1)(jnp.eye(zero.shape[1], dtype=zero.dtype))

    def _each(self, rule: Callable[..., Any], change: Change, batch: Batch, r: Array) -> Any:
        """Differentiate each component on its own rows.

        A row with r = 0 may have an infinite score, and 0·∞ is NaN, so a row that counts stands in.
        """

        def one(origin: Params, fixed: Fixed, change: Array, r: Array) -> Any:
            def log_probs(change: Array, rows: Batch) -> Array:
                return self.family.log_probs(_alone(self._move(origin, fixed, change)), rows)[:, 0]

            x = jnp.where((r > 0)[:, None], batch.centred, batch.centred[jnp.argmax(r)][None])
            found = rule(log_probs, change, batch.replace(centred=x), r)
            return jax.tree.map(lambda a: jnp.where(r.sum() > 0, a, 0), found)

        return jax.vmap(one)(self.origin, self.fixed, change, r)

    def _by_cell(self, batch: Batch, r: Responsibilities) -> tuple[Array, Array, Array]:
        """The same derivatives for a separable density: one product moves every column at once."""
        names, n_columns = sorted(self.origin), batch.centred.shape[1]
        zero = jnp.zeros((len(names), n_columns), self.zero.dtype)

        def one(origin: Params, fixed: Fixed, r: Array) -> tuple[Array, Array, Array]:
            def log_prob(change: list[Array], x: Array) -> Array:
                params = self._move(origin, fixed, jnp.concatenate(change))
                return self.family.log_prob(cast_floats(params, batch.dtype), x)

            def scores(change: Array) -> list[Array]:
                return jax.vmap(jax.grad(log_prob), (None, 1), 1)(list(change), batch.x.T)

            def total(terms: list[Array]) -> Array:
                return jnp.stack([jnp.where(r[None] > 0, t, 0) @ r.astype(t.dtype) for t in terms])

            found, along = jax.linearize(scores, zero)
            blocks = jnp.stack([total(along(zero.at[i].set(1))) for i in range(len(names))])
            hessian = jnp.einsum("abi,ij->aibj", blocks, jnp.eye(n_columns, dtype=zero.dtype))
            information = total([score**2 for score in found])
            return total(found).ravel(), information.ravel(), hessian.reshape(zero.size, -1)

        return jax.vmap(one)(self.origin, self.fixed, r)


def _second_order(log_probs: Any, change: Array, batch: Batch, r: Array) -> tuple[Array, ...]:
    def value(change: Array) -> tuple[Array, Array]:
        values = log_probs(change, batch)
        return (r * values).sum(), values

    (gradient, _), along = jax.linearize(jax.grad(value, has_aux=True), change)

    def column(unit: Array) -> tuple[Array, Array]:
        curvatures, scores = along(unit)
        return (r * scores**2).sum(), curvatures

    units = jnp.eye(len(change), dtype=change.dtype)
    if len(units) <= 16:
        return gradient, *jax.vmap(column)(units)
    return gradient, *jax.lax.map(column, units)


def _first_order(log_probs: Any, change: Array, batch: Batch, r: Array) -> tuple[Any, ...]:
    def score(x: Array) -> Array:
        row = Batch(x[None], batch.origin, r[:1], batch.index[:1], missing=batch.missing)
        return jax.grad(lambda c: log_probs(c, row)[0])(change)

    scores = jax.vmap(score)(batch.centred)
    return r.astype(scores.dtype) @ scores, r.astype(scores.dtype) @ scores**2, None


def _alone(one: Params) -> Params:
    return jax.tree.map(lambda a: a[None], one)
