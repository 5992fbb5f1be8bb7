"""The mixture of factor analysers."""

from typing import Any

from jaxem.core.data import Dataset
from jaxem.core.model import Params
from jaxem.families.factors import DEFAULT_FLOOR, check_size
from jaxem.families.low_rank import LowRankGaussian
from jaxem.models.gmm import GMM
from jaxem.models.mixture import Mixture
from jaxem.models.rotation import unrotated


class MixtureOfFactorAnalysers(Mixture):
    """p(x) = Σₖ πₖ N(x | μₖ, WₖWₖᵀ + Ψ) (Ghahramani and Hinton, 1996). NaN cells may be missing.

    The parameters are "weights" (K), "mean" (K×D), "loadings" (K×D×q) and "noise_variance" (K×D,
    or K if it is spherical).

    Args:
        n_components: K.
        n_factors: q, the number of factors in each component.
        noise: "tied" for one diagonal Ψ, "diag" for one in each component, or "spherical" for a
            mixture of PPCAs.
        floor: The least noise in each column, as a share of its squared spread.
        **options: `temperature`, `concentration` and `seeding`, as for `Mixture`.
    """

    family: LowRankGaussian

    def __init__(
        self,
        n_components: int,
        n_factors: int,
        noise: str = "tied",
        *,
        floor: float = DEFAULT_FLOOR,
        **options: Any,
    ) -> None:
        super().__init__(LowRankGaussian(n_factors, noise, floor), n_components, **options)

    impute: Any = GMM.impute

    def validate_for_fit(self, data: Dataset) -> None:
        """A mixture's checks, and that the statistics can be held."""
        super().validate_for_fit(data)
        check_size(data, self.family.n_factors)

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """θ with each component's loadings in the form that `FactorAnalysis` gives."""
        loadings = params["loadings"]
        each = [unrotated(*one) for one in zip(loadings, params["noise_variance"], strict=True)]
        return params | {"loadings": loadings.__array_namespace__().stack(each)}

    def _arguments(self) -> list[str]:
        return [str(self.n_components), str(self.family.n_factors), f"noise={self.family.noise!r}"]
