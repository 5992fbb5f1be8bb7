"""The Gaussian as an exponential family, in which each half of EM is one matrix product.

With T(x) = (1, x, xxᵀ), log N(x | μ, Σ) = η·T(x), and the statistics are Σ r·T(x). That halves the
work, but cancels digits where a component is thin or far from the others. So a fit takes this form
only for those steps at which θ shows the loss to be small.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxem.core.batch import Batch
from jaxem.core.family import Family, Moments
from jaxem.core.linalg import diagonal
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.families.gaussian import LOG_2PI, Gaussian

_MOST_COLUMNS = 128
_COLUMNS_PER_COMPONENT = 4


class Expanded(Gaussian):
    """A `Gaussian` whose rows are expanded about one point, for complete data."""

    _about: Float[Array, " column"]
    _cancelled: float

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """η·T(x). What rounding takes from η is given back at the component's own E[T(x)]."""
        mean, whitener = params["mean"] - self._about[None], self._factors(params)[1]
        precision = whitener**2 if self.is_diagonal else whitener.mT @ whitener
        pull = precision * mean if self.is_diagonal else jnp.einsum("kij,kj->ki", precision, mean)
        i, j = self._pairs(mean.shape[1])
        quadratic = self._entries(precision) * np.where(i == j, -0.5, -1)[None]
        exact = jnp.hstack([-0.5 * (pull * mean).sum(axis=1, keepdims=True), pull, quadratic])
        natural = exact.astype(batch.dtype)
        second = self._entries(params[self.key] + self.square(mean))
        expected = jnp.hstack([jnp.ones_like(mean[:, :1]), mean, second])
        pivots = whitener if self.is_diagonal else diagonal(whitener)
        rest = (jnp.log(pivots) - LOG_2PI / 2).sum(axis=1) + ((exact - natural) * expected).sum(1)
        return (natural @ self._terms(batch) + rest.astype(batch.dtype)[:, None]).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r·T(x), whose first entry is the count."""
        total = (q.probs.T * batch.weights[None]) @ self._terms(batch).T
        return Moments(total[:, 0], total)

    def sample_moments(self, params: Params, stats: Moments) -> tuple[Array, Array]:
        """x̄ - μ, and E[xxᵀ] - x̄x̄ᵀ."""
        n_columns, is_used = len(self._about), stats.count[:, None] > 0
        means = stats.total / jnp.where(is_used, stats.count[:, None], 1)
        first, second = means[:, 1 : 1 + n_columns], means[:, 1 + n_columns :]
        if not self.is_diagonal:
            place, (i, j) = np.zeros((n_columns, n_columns), int), self._pairs(n_columns)
            place[i, j] = place[j, i] = np.arange(len(i))
            second = second[:, place]
        shift = jnp.where(is_used, first - (params["mean"] - self._about[None]), 0)
        return shift, second - self.square(first)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The sum η·T(x) is only as exact as its largest terms."""
        return (
            super().rounding(params, weights, batch) + jnp.finfo(batch.dtype).eps * self._cancelled
        )

    def _terms(self, batch: Batch) -> Float[Array, "term row"]:
        x = batch.centred.T - batch.shift(self._about)[:, None]
        if self.is_diagonal:
            return jnp.vstack([jnp.ones_like(x[:1]), x, x * x])
        # With a leading 1, every term is a product of two entries.
        x, (i, j) = jnp.vstack([jnp.ones_like(x[:1]), x]), self._pairs(len(x) + 1)
        return x[i] * x[j]

    def _pairs(self, n: int) -> Any:
        return (np.arange(n),) * 2 if self.is_diagonal else np.triu_indices(n)

    def _entries(self, matrices: Array) -> Array:
        return matrices if self.is_diagonal else matrices[:, *self._pairs(matrices.shape[1])]


def expanded(family: Family, params: Params, dtype: np.dtype) -> Expanded | None:
    """The family in expanded form, if it is a plain Gaussian, and that is faster and safe at θ."""
    if type(family) is not Gaussian:
        return None
    mean, value = params["mean"], params[family.key]
    n_components, n_columns = mean.shape
    most = min(_MOST_COLUMNS, _COLUMNS_PER_COMPONENT * n_components)
    if not family.is_diagonal and n_columns > most:
        return None
    # A point that the rows' own precision holds exactly.
    about = mean.mean(axis=0).astype(dtype).astype(mean.dtype)
    with np.errstate(all="ignore"):
        variance = value if family.is_diagonal else value.diagonal(axis1=1, axis2=2)
        reach = np.abs(mean - about) + np.sqrt(variance)
        try:
            precision = 1 / value if family.is_diagonal else np.abs(np.linalg.inv(value))
        except np.linalg.LinAlgError:
            return None
        # The terms of η·T(x), in size, at a typical row of the worst component.
        pull = precision * reach if family.is_diagonal else (precision @ reach[..., None])[..., 0]
        cancelled = float((pull * reach).sum(axis=1).max())
    if not cancelled <= (256 + 16 * n_columns) * (1 if dtype == np.float32 else 16):
        return None
    twin = object.__new__(Expanded)
    vars(twin).update(vars(family))
    return twin.replace(_about=about, _cancelled=cancelled)
