"""The Gaussian mixture."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jaxem.core.batch import Batch, as_batch
from jaxem.core.model import Params
from jaxem.core.posteriors import Categorical
from jaxem.families.gaussian import DEFAULT_FLOOR, Gaussian
from jaxem.families.prior import Prior
from jaxem.models.mixture import Mixture, components


class GMM(Mixture):
    """A mixture of Gaussians. NaN cells are treated as missing at random.

    The parameters are "weights" (K), "mean" (K×D), and either "covariance" (K×D×D) or, where the
    axes are the columns, "variance" (K×D).

    Args:
        n_components: K.
        covariance: "full", "tied", "diag", "spherical", or one of mclust's fourteen codes.
        floor: The least variance in any direction, as a share of the data's squared spread.
        prior: A `Prior`, or True for the default one, to find the posterior mode.
        **options: `temperature`, `concentration`, `fixed` and `seeding`, as for `Mixture`.
    """

    family: Gaussian

    def __init__(
        self,
        n_components: int,
        covariance: str = "full",
        *,
        floor: float = DEFAULT_FLOOR,
        prior: Prior | bool = False,
        **options: Any,
    ) -> None:
        super().__init__(Gaussian(covariance, floor, prior), n_components, **options)

    @property
    def covariance(self) -> str:
        """The covariance family, as it was named."""
        return self.family.covariance

    def impute(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """Blend the components' conditionals, by the law of total variance."""
        r = Categorical(self.log_joint(params, batch)).probs.T[:, None]
        means, variances = self.family.completions(components(params), batch)
        mean = (r * means).sum(axis=0)
        return mean.T, (r * (variances + (means - mean[None]) ** 2)).sum(axis=0).T

    def marginal(self, params: Params, columns: np.ndarray) -> tuple["GMM", Params]:
        """Keep those columns of each μ and Σ."""
        value = params[self.family.key][:, columns]
        value = value if self.family.is_diagonal else value[:, :, columns]
        return self._plain(params["weights"], params["mean"][:, columns], value)

    def conditional(self, params: Params, row: np.ndarray) -> tuple["GMM", Params]:
        """Gaussian mixture regression: each component regresses, and Bayes' rule reweights them."""
        given, rest = np.flatnonzero(~np.isnan(row)), np.flatnonzero(np.isnan(row))
        model, seen = self.marginal(params, given)
        q: Any = model.e_step(seen, as_batch(row[None, given]))
        new = self.marginal(params, rest)[1]
        mean, value = new["mean"], new[self.family.key]
        if not self.family.is_diagonal:
            cross = params["covariance"][:, given][:, :, rest]
            slopes = np.linalg.solve(seen["covariance"], cross)
            mean = mean + np.einsum("kg,kgr->kr", row[given] - seen["mean"], slopes)
            value = value - cross.swapaxes(1, 2) @ slopes
            value = (value + value.swapaxes(1, 2)) / 2
        return self._plain(np.array(q.probs[0]), mean, value)

    def _plain(self, weights: Any, mean: Any, value: Any) -> tuple["GMM", Params]:
        model = GMM(self.n_components, "diag" if self.family.is_diagonal else "full")
        return model, {"weights": weights, "mean": mean, self.family.key: value}

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """Weights, means and standard deviations."""
        value = params[self.family.key]
        variance = value if self.family.is_diagonal else np.diagonal(value, axis1=1, axis2=2)
        return {"weight": params["weights"], "mean": params["mean"], "sd": np.sqrt(variance)}

    def _arguments(self) -> list[str]:
        prior = ["prior=True"] if self.family.has_prior else []
        return [str(self.n_components), f"covariance={self.covariance!r}", *prior]
