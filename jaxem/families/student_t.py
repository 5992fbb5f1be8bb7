"""The multivariate Student-t distribution, as a Gaussian with a latent precision."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed, count_fixed, overlay
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment, Categorical
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families.columnwise import as_stack
from jaxem.families.gaussian import DEFAULT_FLOOR, Gaussian
from jaxem.families.special import gamma_shape

FEWEST_DF, MOST_DF = 0.5, 200.0


class StudentT(Family):
    """x | u ~ N(μ, Σ / u), where u ~ Gamma(ν / 2, ν / 2).

    The parameters are "mean" (μ), "scale" (Σ, or its diagonal where the covariance is diagonal or
    spherical) and "df" (ν), which is learned between 0.5 and 200.

    Args:
        covariance: The structure of Σ, as for `Gaussian`.
        floor: As for `Gaussian`.
    """

    shift_invariant = True
    handles_missing = True

    def __init__(self, covariance: str = "full", floor: float = DEFAULT_FLOOR) -> None:
        self._normal = Gaussian(covariance, floor)
        self.covariance = covariance

    @property
    def constraints(self) -> Any:
        """The Gaussian's, and ν is positive."""
        return self._from_normal(self._normal.constraints, positive(()))

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log t(x | μ, Σ, ν)."""
        return StudentT.log_probs(self, *as_stack(params, x, missing=True))[0, 0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log Γ(h + d/2) / Γ(h)·h^(d/2) - log |2πΣ| / 2 - (h + d/2)·log(1 + ‖z‖² / ν).

        Here h = ν / 2, and d counts the row's observed cells.
        """
        z, log_norm, _ = self._normal.whiten(self._to_normal(params), batch)
        df, d, ratio = self._by_size(
            params, batch, lambda h, a: gammaln(h + a) - gammaln(h) - a * jnp.log(h)
        )
        return (ratio + log_norm - (df + d) / 2 * jnp.log1p((z * z).sum(axis=1) / df)).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """The Gaussian's with weights r·E[u], and Σ r·(E[u] - E[log u] - 1) for ν."""
        normal = self._to_normal(params)
        squares = (self._normal.whiten(normal, batch).z ** 2).sum(axis=1)
        df, d, bias = self._by_size(params, batch, lambda h, a: jnp.log(h + a) - digamma(h + a))
        r, u = q.probs.T, (df + d) / (df + squares)
        weighted = self._normal.moments(normal, batch, Categorical.from_probs((r * u).T))
        if batch.missing:
            # A missing cell's variance is Σ / u, so its share of the scatter has weight r. At
            # x = μ, that share is all that the Gaussian's moments hold.
            at_mean = batch.replace(centred=0 * batch.centred, origin=0 * batch.origin)
            rest = self._normal.moments(
                normal | {"mean": 0 * params["mean"]},
                at_mean,
                Categorical.from_probs((r - r * u).T),
            )
            weighted = weighted._replace(total=jax.tree.map(jnp.add, weighted.total, rest.total))
        gap = (r * (u - 1 - jnp.log(u) + bias)) @ batch.weights
        return Moments(r @ batch.weights, (weighted, gap))

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """μ = Σ r·u·x / Σ r·u, Σ is the weighted scatter over Σ r, and log h - ψ(h) = the gap."""
        gaussian, normal, held = self._normal, self._to_normal(params), self._to_normal(fixed)
        (weighted, gap), count = stats.total, jnp.where(stats.count > 0, stats.count, 1)
        shift, sample = gaussian.sample_moments(normal, weighted)
        mean = best = params["mean"] + shift
        if "mean" in fixed:
            mean = gaussian.nearest_mean(normal, best, held)
            sample += gaussian.square(mean - best)
        sample = jax.vmap(jnp.multiply)(weighted.count / count, sample)
        scale = gaussian.best_covariances(normal, sample, stats.count, held)
        n = stats.count
        if "df" in self.shared:
            gap, n = (jnp.broadcast_to(a.sum(), a.shape) for a in (gap, n))
        half = gamma_shape(gap / jnp.where(n > 0, n, 1), FEWEST_DF / 2, MOST_DF / 2)
        df = jnp.where(n > 0, 2 * half, params["df"])
        return overlay({"mean": mean, "scale": scale, "df": df}, fixed)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always: `m_steps` honours fixed parameters itself."""
        return True

    def is_exact(self, fixed: Fixed) -> bool:
        """A shared ν pools the components' statistics."""
        return set(self.shared) <= {"df"}

    def samples(
        self, key: PRNGKeyArray, params: Params, labels: Int[Array, " row"]
    ) -> Float[Array, "row column"]:
        """x = μ + Lz / √u."""
        first, second = jax.random.split(key)
        mean, half = jnp.asarray(params["mean"]), jnp.asarray(params["df"])[labels] / 2
        noise = self._normal.samples(first, self._to_normal(params) | {"mean": 0 * mean}, labels)
        u = jax.random.gamma(second, half, dtype=half.dtype) / half
        return mean[labels] + noise * jax.lax.rsqrt(u)[:, None]

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Take the floor from the data's spread."""
        return self.replace(_normal=self._normal.adapt(summary, n_components))

    def initial(self, summary: Summary) -> Params:
        """The data's own mean and covariance, with moderate tails."""
        return self._from_normal(self._normal.initial(summary), np.array(10.0))

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """The Gaussian's projection, with ν in its range unless it is fixed."""
        normal = self._normal.project(self._to_normal(params), weights, self._to_normal(fixed))
        return overlay(self._from_normal(normal, jnp.clip(params["df"], FEWEST_DF, MOST_DF)), fixed)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """The Gaussian's, and that of log Γ(h)."""
        own = 8 * jnp.finfo(wide()).eps * weights @ (params["df"] * jnp.log1p(params["df"]))
        return own + self._normal.rounding(self._to_normal(params), weights, batch)

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The Gaussian's, and each free ν."""
        n_df = len(params["df"]) - count_fixed(positive(), params["df"], fixed.get("df"))
        return n_df + self._normal.n_params(self._to_normal(params), self._to_normal(fixed))

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """As for the Gaussian."""
        self._normal.check_fixed(self._to_normal(params), self._to_normal(fixed))

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """As for the Gaussian."""
        return self._normal.flaws(self._to_normal(params), rows, data)

    def notes(self, data: Dataset) -> list[str]:
        """As for the Gaussian."""
        return self._normal.notes(data)

    def _to_normal(self, params: Params) -> Params:
        names = {"mean": "mean", "scale": self._normal.key}
        return {theirs: params[ours] for ours, theirs in names.items() if ours in params}

    def _from_normal(self, params: Params, df: Any) -> Params:
        return {"mean": params["mean"], "scale": params[self._normal.key], "df": df}

    def _by_size(self, params: Params, batch: Batch, function: Any) -> tuple[Array, Array, Array]:
        """ν, each row's d, and function(ν / 2, d / 2), from a table of the d that can occur."""
        df, n = jnp.asarray(params["df"], wide())[:, None], batch.centred.shape[1]
        halves = (n - jnp.arange(batch.missing + 1, dtype=df.dtype))[None] / 2
        lost = (~batch.observed).sum(axis=1) if batch.missing else np.zeros(1, int)
        d = jnp.asarray(n - lost[None], batch.dtype)
        return df.astype(batch.dtype), d, function(df / 2, halves).astype(batch.dtype)[:, lost]
