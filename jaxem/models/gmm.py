"""The Gaussian mixture."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxem.core.arguments import number
from jaxem.core.batch import as_batch
from jaxem.core.data import Dataset
from jaxem.core.model import Params, Start
from jaxem.core.summary import Summary
from jaxem.families.gaussian import DEFAULT_FLOOR, Gaussian
from jaxem.families.prior import Prior
from jaxem.models.mixture import Mixture
from jaxem.models.seeding import nearest

_ROWS_FOR_A_START = 8192


class GMM(Mixture):
    """A mixture of Gaussians. NaN cells are treated as missing at random.

    The parameters are "weights" (K), "mean" (K×D), and either "covariance" (K×D×D) or, where the
    axes are the columns, "variance" (K×D).

    Args:
        n_components: K.
        covariance: "full", "tied", "diag", "spherical", or one of mclust's fourteen codes.
        floor: The least variance in any direction, as a share of the data's squared spread.
        min_variance: A further floor, in the data's units. Resting on it is no flaw.
        prior: A `Prior`, or True for the default one, to find the posterior mode.
        **options: `temperature`, `concentration`, `fixed` and `seeding`, as for `Mixture`.
    """

    family: Gaussian
    min_variance: Any = 0.0

    def __init__(
        self,
        n_components: int,
        covariance: str = "full",
        *,
        floor: float = DEFAULT_FLOOR,
        min_variance: float = 0.0,
        prior: Prior | bool = False,
        **options: Any,
    ) -> None:
        super().__init__(Gaussian(covariance, floor, prior), n_components, **options)
        self.min_variance = number("min_variance", min_variance)

    @property
    def covariance(self) -> str:
        """The covariance family, as it was named."""
        return self.family.covariance

    def adapt(self, summary: Summary) -> Self:
        """Scale the floor to the data, and raise it to `min_variance`."""
        model, least = super().adapt(summary), self.min_variance
        floors = model.family.floors(None)
        # A maximum that serves NumPy arrays and tracers alike.
        floors = floors * (floors >= least) + least * (floors < least)
        return model.replace(family=model.family.replace(_floors=floors))

    def start_from(self, init: Any, data: Dataset) -> Start:
        """Means without covariances get the rows' pooled scatter about the nearest of them.

        The covariance of all the data would draw the means together in the first M-step.
        """
        start, key = super().start_from(init, data), self.family.key
        if not isinstance(init, Mapping) or "mean" not in init or key in init:
            return start
        rows = data.take(np.arange(0, len(data), len(data) // _ROWS_FOR_A_START + 1))
        points, means = rows.x - data.summary.centre, start.params["mean"] - data.summary.centre
        gaps = np.nan_to_num(points - means[nearest(np.nan_to_num(points), means)])
        gaps *= np.sqrt(rows.counts / rows.total_weight)[:, None]
        pooled = (gaps**2).sum(axis=0) if self.family.is_diagonal else gaps.T @ gaps
        # A trace of the data's own covariance keeps it positive definite.
        return Start(start.params | {key: pooled + 1e-6 * start.params[key]})

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """Collapses, judged against the data's own floor."""
        model = self.replace(min_variance=0.0).adapt(data.summary) if self.min_variance else self
        return super(GMM, model).flaws(params, data, rows)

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

    def _options(self, temperature: float = 1.0) -> list[str]:
        is_floored = isinstance(self.min_variance, float) and self.min_variance > 0
        return [f"min_variance={self.min_variance}"] * is_floored + super()._options(temperature)
