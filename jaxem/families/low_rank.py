"""A Gaussian whose covariance is a few factors plus independent noise."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.batch import Batch
from jaxem.core.constraints import positive, real, shared
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.fixed import Fixed
from jaxem.core.model import Params
from jaxem.core.posteriors import Assignment
from jaxem.core.summary import Summary
from jaxem.families import degeneracy, factors

NOISES = ("tied", "diag", "spherical")


class LowRankGaussian(Family):
    """N(x | μ, WWᵀ + Ψ): a factor analyser as one component. Its cost is linear in the columns.

    The parameters are "mean", "loadings" (D×q) and "noise_variance". The factors are latent along
    with the component, so an M-step is one step of factor analysis on the weighted rows.

    Args:
        n_factors: q.
        noise: "tied" for one diagonal Ψ in all components, "diag" for one in each, or "spherical"
            for a single variance in each.
        floor: The least noise in each column, as a share of its squared spread.
    """

    shift_invariant = True
    handles_missing = True

    def __init__(
        self, n_factors: int, noise: str = "tied", floor: float = factors.DEFAULT_FLOOR
    ) -> None:
        self.n_factors = whole_number("the number of factors", n_factors)
        self.noise = one_of("noise", noise, NOISES)
        self.floor = number("floor", floor, strict=True)
        self._spread: Any = np.ones(1)
        self._floors: Any = 0.0

    @property
    def constraints(self) -> Any:
        """μ and W are real, on the data's scale, and the noise is positive."""
        return {
            "mean": real(scale=self._spread),
            "loadings": real(scale=self._spread[:, None]),
            "noise_variance": positive(() if self.noise == "spherical" else None),
        }

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log N(x | μ, WWᵀ + Ψ), over the observed cells."""
        one: Any = jnp.ones(1)
        batch = Batch(jnp.asarray(x)[None], jnp.zeros_like(x), one, one, missing=len(x))
        return factors.posterior(params, batch).log_evidence[0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and component."""
        return jax.vmap(lambda one: factors.posterior(one, batch).log_evidence)(params).T

    def moments(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Each component's regression sums, with its responsibilities as the weights."""

        def one(params: Params, weights: Array) -> factors.Sums:
            return factors.sums(params, batch, factors.posterior(params, batch), weights)

        r = q.probs.T * batch.weights[None]
        return Moments(r.sum(axis=1), jax.vmap(one)(params, r))

    def m_steps(self, params: Params, stats: Moments, fixed: Fixed) -> Params:
        """μ and W by regression on the factors, and Ψ from the residuals that share it."""
        new, squares, counts = jax.vmap(factors.regress)(params, stats.total)
        if self.noise != "diag":
            is_tied = self.noise == "tied"
            squares, counts = (
                a.sum(0 if is_tied else 1, keepdims=is_tied) for a in (squares, counts)
            )
        noise = factors.best_noise(squares, counts, params["noise_variance"])
        return jax.vmap(factors.restandardised)(self._floored(new, noise), stats.total)

    def is_closed_form(self, fixed: Fixed) -> bool:
        """Always, since nothing can be fixed."""
        return True

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """x = μ + Wz + ε."""
        return factors.draw(key, params, 1)[0]

    def completions(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """Each component's conditional mean and variance, as components by columns by rows."""
        each = jax.vmap(lambda one: factors.completions(one, factors.posterior(one, batch)))
        mean, variance = each(params)
        return mean.mT, variance.mT

    # Starts and limits

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Take the floor from the data's spread."""
        floors = factors.floors(summary, self.floor, self.noise == "spherical")
        return self.replace(_spread=summary.spread, _floors=floors)

    def initial(self, summary: Summary) -> Params:
        """Arbitrary loadings. M-steps turn them to a group's axes, as power iterations do."""
        directions = np.random.default_rng(0).normal(size=(len(summary.mean), self.n_factors))
        noise = summary.spread**2 / 10
        return {
            "mean": summary.mean,
            "loadings": summary.spread[:, None] * directions,
            "noise_variance": noise.min() if self.noise == "spherical" else noise,
        }

    def loosened(self, params: Params, fixed: Fixed) -> Params:
        """The floor already keeps the noise off its boundary."""
        return params

    def project(self, params: Params, weights: Array, fixed: Fixed) -> Params:
        """θ with its noise tied, if it should be, and at or above the floor."""
        noise = jnp.asarray(params["noise_variance"])
        if self.noise == "tied":
            noise = jnp.broadcast_to(jnp.average(noise, 0, weights), noise.shape)
        return self._floored(params, noise)

    def _floored(self, params: Params, noise: Array) -> Params:
        floors = jnp.broadcast_to(self._floors, noise.shape)
        return params | {"noise_variance": jnp.maximum(noise, floors)}

    def constraints_of(self, params: Params) -> dict[str, Any]:
        """A tied Ψ is one value for all components."""
        tied = {"noise_variance": shared(positive(), len(params["mean"]))}
        return self.constraints | (tied if self.noise == "tied" else {})

    def validate(self, data: Dataset) -> None:
        """There must be a column for each factor."""
        if self.n_factors > data.n_columns:
            raise ValueError(
                f"{self.n_factors} factors need as many columns, but the data has "
                f"{data.n_columns}; ask for fewer"
            )

    def check_fixed(self, params: Params, fixed: Fixed) -> None:
        """The M-step can neither hold nor share a parameter of the user's choice."""
        if names := sorted({*fixed, *self.shared}):
            raise ValueError(f"{self!r} cannot fix or share {names}; noise='tied' shares the noise")

    def width(self, n_columns: int) -> int:
        """A row, its residual and its factors."""
        return factors.width(n_columns, self.n_factors)

    def rounding(self, params: Params, weights: Array, batch: Batch) -> Any:
        """Each component's, by its weight."""
        return (weights * jax.vmap(factors.rounding, (0, None))(params, batch)).sum()

    # After the fit

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """The means, the noise, and the loadings up to a rotation."""
        k, n_columns = np.shape(params["mean"])
        n_noises = n_columns if self.noise == "tied" else np.size(params["noise_variance"])
        return factors.count_parameters(n_columns, self.n_factors, n_noises, k)

    def flaws(self, params: Params, rows: np.ndarray, data: Dataset) -> dict[int, str]:
        """Components that have collapsed onto tied values, or onto a plane of their factors."""
        mean = params["mean"]
        floors = np.broadcast_to(self._floors, mean.shape[1:])
        noise = np.broadcast_to(params["noise_variance"].reshape(len(mean), -1), mean.shape)
        variance = (params["loadings"] ** 2).sum(axis=2) + noise
        code = {"tied": "EEI", "diag": "VVI", "spherical": "VII"}[self.noise]
        found = degeneracy.gaussian_collapses(code, mean, variance, floors, rows, data)
        # Up to q columns may be free of noise in a sound fit. With more, Σ is singular.
        n_exact = ((noise < 1.5 * floors) & (data.summary.variance > 0)).sum(axis=1)
        for k in np.flatnonzero((n_exact > self.n_factors) & (len(mean) > 1)):
            found.setdefault(int(k), f"has collapsed onto {rows[k]:.3g} rows that it fits exactly")
        return found
