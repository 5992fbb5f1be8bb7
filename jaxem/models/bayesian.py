"""The variational Bayesian Gaussian mixture (Bishop, 2006, section 10.2)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float

from jaxem.core.arguments import number
from jaxem.core.batch import Batch
from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.family import Moments
from jaxem.core.linalg import diagonal, factorise, outer
from jaxem.core.model import Params, Start
from jaxem.core.posteriors import Categorical
from jaxem.core.summary import Summary
from jaxem.families.prior import Prior
from jaxem.models import seeding
from jaxem.models.gmm import GMM
from jaxem.models.mixture import components


class BayesianGMM(GMM):
    """A Gaussian mixture with a posterior over its parameters, which empties unneeded components.

    θ here describes q(π, μ, Σ), a Dirichlet times normal-inverse-Wisharts, and the checked
    objective is the ELBO. "count" holds each component's rows nₖ, from which the posterior's
    concentration, shrinkage and degrees of freedom are the prior's plus nₖ. "weights" is E[π],
    "mean" is E[μ], and "covariance" is E[Σ⁻¹]⁻¹. Densities and samples plug those three in.

    Args:
        n_components: The most components to use.
        concentration: The Dirichlet prior on the weights. Smaller values prune more.
        prior: The prior on each mean and covariance.
    """

    def __init__(
        self, n_components: int, *, concentration: float = 1e-3, prior: Prior | None = None
    ) -> None:
        super().__init__(n_components, prior=prior or True)
        self.concentration = number("concentration", concentration, strict=True)

    @property
    def scored_apart(self) -> bool:
        """The ELBO is not the likelihood."""
        return True

    def log_weights(self, params: Params) -> Float[Array, " component"]:
        """E[log πₖ], plus what E[log N(x | μ, Σ)] adds to the plug-in Gaussian's log density."""
        alpha, beta, nu = self._posterior(params)
        n_columns = params["mean"].shape[1]
        log_det = digamma(_halves(nu, n_columns)).sum(axis=1) + n_columns * jnp.log(2 / nu)
        return digamma(alpha) - digamma(alpha.sum()) + (log_det - n_columns / beta) / 2

    def m_step(self, params: Params, stats: Moments) -> Params:
        """The conjugate update of q(π, μ, Σ)."""
        shift, scatter, _ = self.family.with_prior(components(params), stats)
        alpha, _, nu = self._posterior({"count": stats.count})
        return {
            "weights": alpha / alpha.sum(),
            "count": stats.count,
            "mean": params["mean"] + shift,
            "covariance": scatter / nu[:, None, None],
        }

    def log_prior(self, params: Params) -> Any:
        """-KL(q(π, μ, Σ) ‖ prior), which makes the objective the ELBO."""
        alpha, beta, nu = self._posterior(params)
        prior, (k, n_columns) = self.family.resolved_prior, params["mean"].shape
        dirichlet = (
            gammaln(alpha.sum())
            - gammaln(k * self.concentration)
            + (gammaln(self.concentration) - gammaln(alpha)).sum()
            + (params["count"] * (digamma(alpha) - digamma(alpha.sum()))).sum()
        )
        whitener = factorise(params["covariance"])[1]
        scatter = prior.scale[None] + prior.shrinkage * outer(params["mean"] - prior.mean[None])
        log_ratio = n_columns * jnp.log(nu) - 2 * jnp.log(
            diagonal(whitener) * diagonal(factorise(prior.scale)[0])[None]
        ).sum(axis=1)
        halves, prior_halves = _halves(nu, n_columns), _halves(prior.dof + 0 * nu, n_columns)
        gaussians = (
            n_columns * (prior.shrinkage / beta - 1 - jnp.log(prior.shrinkage / beta) - nu)
            + ((whitener @ scatter) * whitener).sum(axis=(1, 2))
            + prior.dof * log_ratio
            + params["count"] * digamma(halves).sum(axis=1)
            + 2 * (gammaln(prior_halves) - gammaln(halves)).sum(axis=1)
        ) / 2
        return -(dirichlet + gaussians.sum())

    def _posterior(self, params: Params) -> tuple[Array, Array, Array]:
        prior, count = self.family.resolved_prior, jnp.asarray(params["count"])
        return self.concentration + count, prior.shrinkage + count, prior.dof + count

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The density of the mixture at its posterior means."""
        log_probs = self.family.log_probs(components(params), batch)
        log_weights = jnp.log(params["weights"]).astype(batch.dtype)
        return Categorical(log_probs + log_weights[None]).log_evidence

    def placeholder(self, summary: Summary) -> Params:
        """Equal components, with equal shares of the rows."""
        params = super().placeholder(summary)
        return params | {"count": params["weights"] * summary.weight}

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> list[Start]:
        """Starts that use all the components, and starts that use fewer, since merging is slow."""
        sizes = [self.n_components] if n == 1 else rng.integers(1, self.n_components + 1, n)
        found = [
            seeding.partitions(data, int(k), 1, rng, self.seeding, self.spaces)[0] for k in sizes
        ]
        return self._starts_from(found, data, rng)

    def project(self, params: Params) -> Params:
        """Any θ describes some q, so none needs moving."""
        return params

    def constraints_of(self, params: Params) -> Any:
        """A count is positive too."""
        return super().constraints_of(params) | {"count": positive()}

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """None: the prior prevents a collapse, and an empty component is the point."""
        return []

    def active(self, params: Params) -> np.ndarray:
        """Which components were not pruned."""
        count = np.asarray(params["count"])
        return count > min(0.5, 1e-3 * count.sum())

    def n_params(self, params: Params) -> int:
        """Those of a plain mixture of the active components."""
        active = self.active(params)
        used = jax.tree.map(lambda a: a[active], components(params))
        return int(active.sum()) - 1 + self.family.n_params(used, {})

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """As for a GMM, with each component's count."""
        return {
            "rows": np.where(self.active(params), params["count"], 0),
            **super().describe(params),
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_components}, concentration={self.concentration})"


def _halves(nu: Array, n_columns: int) -> Array:
    """The arguments (ν - j) / 2 of the multivariate gamma function."""
    return (nu[:, None] - jnp.arange(n_columns, dtype=nu.dtype)[None]) / 2
