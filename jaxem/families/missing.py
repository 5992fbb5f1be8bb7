"""A Gaussian's missing cells, given the observed ones.

With precision P = Σ⁻¹, the missing block m of a row has conditional covariance C = (Pₘₘ)⁻¹ and
conditional mean μₘ - C·Pₘₒ(xₒ - μₒ). Only that block is inverted, so the work grows with the
number of cells missing from a row, and not with the number of columns or of patterns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


class Completion(NamedTuple):
    """Each row as each component would complete it. A row's missing cells fill its slots in order.

    Attributes:
        gaps: x - μ, with the conditional mean at missing cells.
        log_det: log |C|, which is log |Σ| - log |Σₒₒ|.
        covariance: C, with zeros in unused slots.
        columns: The column of each slot.
    """

    gaps: Float[Array, "component column row"]
    log_det: Float[Array, "component row"]
    covariance: Float[Array, "component slot slot row"]
    columns: Int[Array, "slot row"]

    def total_covariance(self, r: Float[Array, "component row"]) -> Array:
        """Σ r·C for each component, with every C at its own columns."""
        n_components, size, _ = self.gaps.shape
        places = self.columns[:, None] * size + self.columns[None]
        terms = (self.covariance * r[:, None, None]).reshape(n_components, -1)
        total = jax.ops.segment_sum(terms.T, places.reshape(-1), size * size)
        return total.T.reshape(n_components, size, size)

    def variances(self) -> Float[Array, "component column row"]:
        """The conditional variance of every cell, which is 0 where it was observed."""
        own = jnp.diagonal(self.covariance, axis1=1, axis2=2).swapaxes(1, 2)
        return _scatter(own, self.columns, self.gaps.shape[1])


def complete(
    precision: Float[Array, "component column column"],
    gaps: Float[Array, "component column row"],
    is_missing: Bool[Array, "column row"],
    n_slots: int,
) -> Completion:
    """Condition on the observed cells. `gaps` is x - μ, with 0 at missing cells."""
    size = len(is_missing)
    slots = jnp.arange(n_slots)
    before = (jnp.cumsum(is_missing, axis=0)[None] <= slots[:, None, None]).sum(axis=1)
    used, columns = before < size, jnp.minimum(before, size - 1)
    both = (used[:, None] & used[None])[None]
    block = precision[:, columns[:, None], columns[None]]
    identity = (slots[:, None] == slots[None])[None, :, :, None]
    covariance, log_det = _invert(jnp.where(both, block, identity.astype(block.dtype)))
    covariance = jnp.where(both, covariance, 0)
    pull = jnp.take_along_axis(precision @ gaps, columns[None], axis=1)
    shift = -(covariance * pull[:, None]).sum(axis=2)
    return Completion(gaps + _scatter(shift, columns, size), -log_det, covariance, columns)


def _scatter(values: Float[Array, "component slot row"], columns: Array, size: int) -> Array:
    here = columns[:, None] == jnp.arange(size)[None, :, None]
    return jnp.where(here[None], values[:, :, None], 0).sum(axis=1)


def _invert(matrices: Float[Array, "component slot slot row"]) -> tuple[Array, Array]:
    """Inverses and log determinants, by the sweep operator, vectorised along the rows."""
    slots = jnp.arange(matrices.shape[1])

    def sweep(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, log_det = state
        is_pivot = (slots == j)[None, :, None]
        pivot = a[:, j, j]
        line = jnp.where(is_pivot, -1, a[:, j])
        rest = jnp.where(is_pivot[:, None] | is_pivot[:, :, None], 0, a)
        swept = rest - line[:, None] * line[:, :, None] / pivot[:, None, None]
        return swept, log_det + jnp.log(pivot)

    zero = jnp.zeros_like(matrices[:, 0, 0])
    swept, log_det = lax.fori_loop(0, len(slots), sweep, (matrices, zero), unroll=len(slots) <= 2)
    return -swept, log_det
