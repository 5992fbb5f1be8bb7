"""Kernel density estimation under scikit-learn's names."""

from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.engine.verdict import Status
from jaxem.models.kde import KDE
from jaxem.models.kernels import KERNELS
from jaxem.sklearn.base import Adapter, read_seed, read_weights

_KERNELS = {name: name for name in KERNELS} | {"linear": "triangular"}
_EUCLIDEAN = ("euclidean", "l2", "minkowski", "p")


class KernelDensity(DensityMixin, Adapter):
    """A kernel density estimate, with the interface of `sklearn.neighbors.KernelDensity`.

    Args:
        bandwidth: The kernel's radius, which for a Gaussian is its standard deviation. None learns
            it by leave-one-out likelihood. "scott" and "silverman" are scikit-learn's factors,
            which suit only columns of unit variance.
        kernel: "gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine" or
            "biweight".
        metric, metric_params: Only the Euclidean distance.
        atol, rtol: The sum is exact, which meets any tolerance.
        algorithm, breadth_first, leaf_size: There is no tree, so a change warns of no effect.

    Attributes:
        bandwidth_: The radius in use.
    """

    def __init__(
        self,
        *,
        bandwidth: float | str | None = None,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: str = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.algorithm = algorithm
        self.kernel = kernel
        self.metric = metric
        self.atol = atol
        self.rtol = rtol
        self.breadth_first = breadth_first
        self.leaf_size = leaf_size
        self.metric_params = metric_params

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Put a kernel on each row."""
        self._check_arguments()
        kernel = _KERNELS[one_of("kernel", self.kernel, _KERNELS)]
        X = self._read(X, reset=True, ensure_min_samples=2 if self.bandwidth is None else 1)
        radius, unit = self._radius(*X.shape), KDE.radius(kernel, X.shape[1])
        model = KDE(radius and radius / unit, "spherical", kernel=kernel)
        result = self._fit(model, X, read_weights(sample_weight, len(X)))
        self.bandwidth_ = radius or float(result.params["bandwidth"]) * unit
        self._keep(result, is_unfinished=result.status == Status.MAX_ITER)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row."""
        density, X = self._query(X)
        return density.log_prob(X)

    def score(self, X: Any, y: Any = None) -> float:
        """The total log density."""
        return float(self.score_samples(X).sum(dtype=np.float64))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Rows drawn from the density, for any kernel."""
        return self._density().sample(n_samples, seed=read_seed(random_state))

    def _radius(self, n: int, d: int) -> float | None:
        if isinstance(self.bandwidth, str):
            is_scott = one_of("bandwidth", self.bandwidth, ("scott", "silverman")) == "scott"
            return float((n if is_scott else n * (d + 2) / 4) ** (-1 / (d + 4)))
        return None if self.bandwidth is None else number("bandwidth", self.bandwidth, strict=True)

    def _check_arguments(self) -> None:
        one_of("algorithm", self.algorithm, ("auto", "kd_tree", "ball_tree"))
        number("atol", self.atol)
        number("rtol", self.rtol)
        whole_number("leaf_size", self.leaf_size)
        if self.metric not in _EUCLIDEAN or self.metric_params not in (None, {}, {"p": 2}):
            raise ValueError(
                f"only the Euclidean distance is supported, not metric={self.metric!r} with "
                f"metric_params={self.metric_params!r}; use sklearn.neighbors.KernelDensity"
            )
        self._warn_of_unused(algorithm="auto", breadth_first=True, leaf_size=40)
