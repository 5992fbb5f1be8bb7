"""The variational Bayesian Gaussian mixture (Bishop, 2006, section 10.2)."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln
from jaxtyping import Array, Float

from jaxem.core.arguments import number, one_of
from jaxem.core.batch import Batch
from jaxem.core.constraints import positive
from jaxem.core.data import Dataset
from jaxem.core.family import Moments
from jaxem.core.linalg import diagonal, factorise
from jaxem.core.model import Params, Start
from jaxem.core.posteriors import Categorical
from jaxem.core.summary import Summary
from jaxem.families.covariance import ALIASES
from jaxem.families.prior import Prior
from jaxem.models.gmm import GMM
from jaxem.models.mixture import components
from jaxem.models.seeding import partitions

PerComponent = Float[Array, " component"]


class BayesianGMM(GMM):
    """A Gaussian mixture with a posterior over its parameters, which empties unneeded components.

    θ here describes q(π, μ, Σ), a Dirichlet times normal-inverse-Wisharts, and the checked
    objective is the ELBO. "count" holds each component's rows nₖ, from which the posterior's
    concentration, shrinkage and degrees of freedom are the prior's plus nₖ. "weights" is E[π],
    "mean" is E[μ], and "covariance" or "variance" is E[Σ⁻¹]⁻¹. Densities and samples plug those
    three in.

    A diagonal covariance has a one-dimensional Wishart for each column. A precision that is shared,
    by K tied components or by a sphere's D columns, pools their scales and degrees of freedom, the
    prior's included.

    Args:
        n_components: The most components to use.
        covariance: "full", "tied", "diag" or "spherical".
        concentration: The α of the prior on the weights. Smaller values prune more.
        process: Whether that prior is a Dirichlet process and not a symmetric Dirichlet: each
            component in turn takes a share vₖ ~ Beta(1, α) of the weight that is left.
        prior: The prior on each mean and covariance.
        min_variance: The least variance in any direction, in the data's units.
        seeding: As for `Mixture`.
    """

    process = False

    def __init__(
        self,
        n_components: int,
        covariance: str = "full",
        *,
        concentration: float = 1e-3,
        process: bool = False,
        prior: Prior | None = None,
        min_variance: float = 0.0,
        seeding: str = "varied",
    ) -> None:
        super().__init__(
            n_components,
            one_of("covariance", covariance, ALIASES),
            min_variance=min_variance,
            prior=prior or True,
            seeding=seeding,
        )
        self.concentration = number("concentration", concentration, strict=True)
        self.process = bool(process)

    @property
    def scored_apart(self) -> bool:
        """The ELBO is not the likelihood."""
        return True

    # q(π, μ, Σ) from the counts. These three take NumPy arrays as well as JAX's.

    def concentrations(self, count: Any) -> Any:
        """The parameters of q(π): K for a Dirichlet, or K×2 for the Betas of a process."""
        if not self.process:
            return self.concentration + count
        xp = count.__array_namespace__()
        later = xp.append(count[:0:-1].cumsum()[::-1], xp.zeros(1, count.dtype))
        return xp.stack([1 + count, self.concentration + later], axis=1)

    def shrinkages(self, count: Any) -> Any:
        """The βₖ in q(μₖ | Σₖ) = N(mₖ, Σₖ / βₖ)."""
        return self.family.resolved_prior.shrinkage + count

    def dofs(self, count: Any) -> Any:
        """Each component's share νₖ of its Wishart's degrees of freedom."""
        own = 0 * count + count.mean() if self.covariance == "tied" else count
        return self.family.resolved_prior.dof + own

    # EM

    def log_weights(self, params: Params) -> PerComponent:
        """E[log πₖ], plus what E[log N(x | μ, Σ)] adds to the plug-in Gaussian's log density."""
        count, n_columns = jnp.asarray(params["count"]), params["mean"].shape[1]
        log_weights = _expected_logs(self.concentrations(count))
        if self.process:
            log_weights = _break_sticks(log_weights)
        halves, n_sharing = self._halves(self.dofs(count), n_columns)
        log_det = digamma(halves).sum(axis=1) + n_columns * jnp.log(
            2 / n_sharing / self.dofs(count)
        )
        return log_weights + (log_det - n_columns / self.shrinkages(count)) / 2

    def m_step(self, params: Params, stats: Moments) -> Params:
        """The conjugate update of q(π, μ, Σ).

        The bound depends on E[Σ⁻¹]⁻¹ as the likelihood of ν rows depends on Σ, so the Gaussian's
        own step pools and floors it exactly.
        """
        count, own = jnp.asarray(stats.count), components(params)
        shift, scatter, _ = self.family.with_prior(own, stats)
        alpha, nu = self.concentrations(count), self.dofs(count)
        weights = alpha / alpha.sum(axis=-1, keepdims=True)
        if self.process:
            weights = jax.nn.softmax(_break_sticks(jnp.log(weights)))
        sample = jax.vmap(jnp.divide)(scatter, nu)
        return {
            "weights": weights,
            "count": count,
            "mean": params["mean"] + shift,
            self.family.key: self.family.best_covariances(own, sample, nu, {}),
        }

    def log_prior(self, params: Params) -> Any:
        """-KL(q(π, μ, Σ) ‖ prior), which makes the objective the ELBO."""
        count, prior = jnp.asarray(params["count"]), self.family.resolved_prior
        alpha, prior_alpha = self.concentrations(count), self.concentrations(0 * count)
        dirichlet = (_log_beta(prior_alpha) - _log_beta(alpha)).sum()
        dirichlet += ((alpha - prior_alpha) * _expected_logs(alpha)).sum()

        nu, ratio = self.dofs(count), prior.shrinkage / self.shrinkages(count)
        n_columns, (trace, log_det) = params["mean"].shape[1], self._against_prior(params)
        halves, n_sharing = self._halves(nu, n_columns)
        prior_halves = self._halves(self.dofs(0 * count), n_columns)[0]
        gaussians = (
            n_columns * (ratio - 1 - jnp.log(ratio) - nu)
            + trace
            + prior.dof * (n_columns * jnp.log(nu) + log_det)
            + (nu - prior.dof) * digamma(halves).sum(axis=1)
            + 2 * (gammaln(prior_halves) - gammaln(halves)).sum(axis=1) / n_sharing
        ) / 2
        return -(dirichlet + gaussians.sum())

    def _against_prior(self, params: Params) -> tuple[PerComponent, PerComponent]:
        """tr Σ⁻¹(S₀ + β₀(m - m₀)(m - m₀)ᵀ), and log |Σ| - log |S₀|."""
        prior, value = self.family.resolved_prior, params[self.family.key]
        apart = self.family.square(params["mean"] - prior.mean[None])
        scatter = prior.scale[None] + prior.shrinkage * apart
        if self.family.is_diagonal:
            return (scatter / value).sum(axis=1), jnp.log(value / prior.scale[None]).sum(axis=1)
        whitener = factorise(value)[1]
        pivots = diagonal(whitener) * diagonal(factorise(prior.scale)[0])[None]
        return ((whitener @ scatter) * whitener).sum(axis=(1, 2)), -2 * jnp.log(pivots).sum(axis=1)

    def _halves(self, nu: Array, n_columns: int) -> tuple[Float[Array, "component column"], int]:
        """The arguments (ν - j) / 2 of the multivariate gamma, and how many pool their ν in it."""
        n_sharing = {"tied": len(nu), "spherical": n_columns}.get(self.covariance, 1)
        j = jnp.arange(n_columns, dtype=nu.dtype) * (0 if self.family.is_diagonal else 1)
        return (n_sharing * nu[:, None] - j[None]) / 2, n_sharing

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The density of the mixture at its posterior means."""
        log_probs = self.family.log_probs(components(params), batch)
        log_weights = jnp.log(params["weights"]).astype(batch.dtype)
        return Categorical(log_probs + log_weights[None]).log_evidence

    # Starts

    def validate_for_fit(self, data: Dataset) -> None:
        """Any number of rows will do, since components may stay empty."""

    def adapt(self, summary: Summary) -> Self:
        """A sphere's prior has one scale for all columns."""
        model = super().adapt(summary)
        if self.covariance != "spherical":
            return model
        prior = model.family.resolved_prior
        prior = prior.replace(scale=0 * prior.scale + prior.scale.mean())
        return model.replace(family=model.family.replace(_prior=prior))

    def placeholder(self, summary: Summary) -> Params:
        """Equal components, with equal shares of the rows."""
        params = super().placeholder(summary)
        return params | {"count": params["weights"] * summary.weight}

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> list[Start]:
        """Starts that use all the components, and starts that use fewer, since merging is slow."""
        most = min(self.n_components, data.count_distinct(enough=self.n_components))
        sizes = [most] if n == 1 else rng.integers(1, most + 1, n)
        found = [partitions(data, int(k), 1, rng, self.seeding, self.spaces)[0] for k in sizes]
        return self._starts_from(found, data, rng)

    def _starts_from(self, found: Any, data: Dataset, rng: np.random.Generator) -> list[Start]:
        if self.process:  # It favours large components first, and EM cannot reorder them.
            sizes = (np.bincount(labels, data.counts) for labels in found)
            found = [(-n).argsort().argsort()[z] for n, z in zip(sizes, found, strict=True)]
        return super()._starts_from(found, data, rng)

    def project(self, params: Params) -> Params:
        """Any counts and means describe some q, but the covariances must be in their family."""
        return params | self.family.project(components(params), jnp.asarray(params["weights"]), {})

    # What the engine and the fit ask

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

    def _arguments(self) -> list[str]:
        covariance = [f"covariance={self.covariance!r}"] * (self.covariance != "full")
        return [str(self.n_components), *covariance, *["process=True"] * self.process]


def _expected_logs(alpha: Array) -> Array:
    """E[log p] under Dirichlets along the last axis."""
    return digamma(alpha) - digamma(alpha.sum(axis=-1, keepdims=True))


def _log_beta(alpha: Array) -> Array:
    """The log of a Dirichlet's normalising constant."""
    return gammaln(alpha).sum(axis=-1) - gammaln(alpha.sum(axis=-1))


def _break_sticks(logs: Float[Array, "component 2"]) -> PerComponent:
    """log πₖ = log vₖ + Σⱼ log(1 - vⱼ) over j < k, from log v and log(1 - v)."""
    return logs[:, 0] + jnp.pad(jnp.cumsum(logs[:-1, 1]), (1, 0))
