"""Linear regression with Gaussian noise."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.family import Moments
from jaxem.core.fixed import Fixed, keep_where, overlay
from jaxem.core.linalg import eigh
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment, PointMass
from jaxem.core.summary import Summary
from jaxem.families.columnwise import as_stack, resolution, responsibilities
from jaxem.families.degeneracy import collapses
from jaxem.families.regression import Regression, Responses, whitened
from jaxem.families.support import REAL


class LinearRegression(Regression):
    """y ~ N(η, σ²), with the parameters "coefficients" and "sigma"."""

    support = REAL
    _floor: Any = 0.0

    @property
    def constraints(self) -> Any:
        """σ is positive."""
        return super().constraints | {"sigma": positive(())}

    def log_density(self, params: Params, eta: Responses, y: Responses) -> Responses:
        """log N(y | η, σ²)."""
        return norm.logpdf(y, eta, params["sigma"][:, None])

    def mean(self, eta: Responses) -> Responses:
        """η itself."""
        return eta

    def draw(self, key: PRNGKeyArray, params: Params, eta: Responses) -> Responses:
        """η + σz for a standard normal z."""
        return eta + params["sigma"][:, None] * jax.random.normal(key, eta.shape, eta.dtype)

    def statistics(self, params: Params, x: Float[Array, " column"]) -> Any:
        """One row's terms of `moments`."""
        stack, batch = as_stack(params, x, missing=True)
        q = PointMass(jnp.zeros(1, jnp.int32), batch.weights, 1)
        return jax.tree.map(lambda a: a[0], LinearRegression.moments(self, stack, batch, q).total)

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Σ r·(1, uuᵀ, ue, e²), for whitened covariates u and residuals e, so no digits cancel."""
        (y, seen), r = self.responses(batch), responsibilities(batch, q)
        if self._frame is None:
            u = self.design(batch, 0.0)
        else:
            u = self._frame.basis.T @ self.design(batch, self._frame.centre)
        count, r, e = r.sum(axis=1), jnp.where(seen, r, 0), y - self.predictors(params, batch)
        gram = (r[:, None] * u[None]) @ u.T
        return Moments(count, (r.sum(axis=1), gram, (r * e) @ u.T, (r * e * e).sum(axis=1)))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """Weighted least squares, and σ² = Σ r·e² / Σ r."""
        params, stats = jax.tree.map(lambda a: jnp.asarray(a)[None], (params, stats))
        return jax.tree.map(lambda a: a[0], LinearRegression.m_steps(self, params, stats, {}))

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """The same for each component. Directions that its rows do not span keep their value."""
        seen, gram, cross, squares = stats.total
        values, vectors = eigh(gram)
        is_spanned = values > 64 * resolution() * values[:, -1:]
        along = jnp.einsum("kij,ki->kj", vectors, cross) / jnp.where(is_spanned, values, jnp.inf)
        change = jnp.einsum("kij,kj->ki", vectors, along)
        # Where the new line fits far better than the old, this difference is only rounding.
        left = jnp.maximum(squares - (change * cross).sum(axis=1), 16 * resolution() * squares)
        n = seen
        if "sigma" in self.shared:
            left, n = (jnp.broadcast_to(a.sum(), a.shape) for a in (left, seen))
        sigma = jnp.sqrt(jnp.maximum(left / jnp.where(n > 0, n, 1), self._floor**2))
        change = change if self._frame is None else self._frame.from_free(change)
        new = {"coefficients": params["coefficients"] + change, "sigma": sigma}
        return overlay(keep_where(n == 0, params, new), fixed)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """The best line does not depend on σ."""
        return "coefficients" not in fixed

    def is_exact(self, fixed: Fixed) -> bool:
        """A shared σ pools the components' residuals."""
        return set(self.shared) <= {"sigma"} and self.is_closed_form(fixed)

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Take the floor on σ from the response's spread and size."""
        spread, size = summary.spread[-1], abs(summary.centre[-1])
        floor = max(1e-7, 100 * resolution()) * spread + 4 * resolution() * size
        return self.replace(_frame=whitened(summary, self.intercept, spread), _floor=floor)

    def initial(self, summary: Summary) -> Params:
        """The response's own mean and standard deviation."""
        sigma = summary.variance[-1] ** 0.5 + self._floor
        return self.flat(summary, summary.mean[-1]) | {"sigma": sigma + np.zeros(())}

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """σ is at least the floor."""
        return overlay(params | {"sigma": jnp.maximum(params["sigma"], self._floor)}, fixed)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """An error in η matters in proportion to 1 / σ."""
        error = self.slip(params, batch) / params["sigma"]
        return 4 * (weights * error * (1 + error)).sum()

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Lines through a few rows, or through rows that rounding has put exactly in line."""
        sigma, fewest = params["sigma"][:, None], params["coefficients"].shape[1] + 1
        is_exact = sigma[:, 0] < max(1.5 * self._floor, data.summary.step[-1] / 5)
        # If every line is exact, it is the data that has no noise.
        is_exact &= ~is_exact.all()
        how = "has collapsed onto rows that its line fits exactly"
        return {int(k): how for k in np.flatnonzero(is_exact)} | collapses(sigma, rows, fewest)
