"""The Gaussian mixture under scikit-learn's names."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxem.core.arguments import one_of
from jaxem.core.constraints import check, simplex
from jaxem.core.model import Params
from jaxem.families.covariance import ALIASES
from jaxem.fitting.density import Density
from jaxem.fitting.inputs import DEFAULT_MAX_ITER
from jaxem.fitting.result import Fit
from jaxem.models.gmm import GMM
from jaxem.sklearn import layout
from jaxem.sklearn.base import Weights, average, edited, read_array, renumbered
from jaxem.sklearn.mixture import BaseMixture


class GaussianMixture(BaseMixture):
    """A Gaussian mixture, with the interface of `sklearn.mixture.GaussianMixture`.

    Args:
        n_components: K.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: The gain in the mean log-likelihood that may be left. By default 1e-9.
        reg_covar: A floor under every eigenvalue of every covariance; nothing is added to them.
            jaxem's own floor, which scales with the data, holds too.
        max_iter: The most iterations for any one start.
        n_init: The number of starts. "auto" adapts to the data and to what the starts find.
        init_params: "varied", "hierarchical", "kmeans", "k-means++", "random" or
            "random_from_data".
        weights_init: The weights to start from.
        means_init: The means to start from.
        precisions_init: The inverse covariances to start from, shaped like `precisions_`.
        random_state: An integer, a NumPy generator of either kind, or None.
        warm_start: Whether each fit after the first goes on from the one before.
        verbose: Whether to show progress and print the fit.
        verbose_interval: How many iterations apart the printed bounds are.
        algorithm: "em", "squarem", or "auto", which is SQUAREM wherever EM is slow.

    Attributes:
        weights_, means_, covariances_: The parameters. Predictions follow a change to them.
        precisions_, precisions_cholesky_: The inverse covariances, and their upper factors.
        lower_bound_, lower_bounds_: The mean log-likelihood at the end, and after each iteration.
        converged_, n_iter_: How the start that won ended.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 0.0,
        max_iter: int = DEFAULT_MAX_ITER,
        n_init: int | str = "auto",
        init_params: str = "varied",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        algorithm: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.algorithm = algorithm

    def __sklearn_is_fitted__(self) -> bool:
        return all(hasattr(self, name) for name in ("weights_", "means_", "covariances_"))

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """2p - 2·log L on these rows. Lower is better."""
        mean, n = average(self.score_samples(X), sample_weight)
        return 2 * self._n_parameters() - 2 * n * mean

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """p·log N - 2·log L on these rows. Lower is better."""
        mean, n = average(self.score_samples(X), sample_weight)
        return float(np.log(n)) * self._n_parameters() - 2 * n * mean

    def _n_parameters(self) -> int:
        density = self._density()
        return int(density.model.n_params(density.params))

    def _model(self, X: np.ndarray, weights: Weights, **options: Any) -> GMM:
        return GMM(self.n_components, self.covariance_type, **options)

    def _fit_to_few(self, model: GMM, X: Any, weights: Weights, n_rows: int, **options: Any) -> Fit:
        result = self._search(model.replace(n_components=n_rows), X, weights, **options)
        spare = (0, self.n_components - n_rows)
        padded = renumbered(result, np.pad(np.arange(n_rows), spare, "edge"))
        return edited(padded, weights=np.pad(result.params["weights"], spare))

    def _start(self, model: GMM, X: np.ndarray, weights: Weights) -> Params | None:
        kind, shape, given = self.covariance_type, (self.n_components, X.shape[1]), {}
        if self.weights_init is not None:
            given["weights"] = read_array("weights_init", self.weights_init, shape[:1])
            check(simplex(), given["weights"], "weights_init")
        if self.precisions_init is not None:
            precisions = layout.read_stack("precisions_init", self.precisions_init, kind, *shape)
            given[layout.key(kind)] = layout.inverse(kind, precisions)[0]
        if self.means_init is not None:
            return given | {"mean": read_array("means_init", self.means_init, shape)}
        return self._search(model, X, weights, max_iter=0).params | given if given else None

    def _density(self) -> Density:
        check_is_fitted(self)
        if hasattr(self, "fit_"):
            return super()._density()
        # A mixture is often put together from stored attributes, with no call to `fit`.
        kind = one_of("covariance_type", self.covariance_type, ALIASES)
        means = np.array(self.means_, np.float64, ndmin=2)
        params = {
            "weights": read_array("weights_", self.weights_, means.shape[:1]),
            "mean": means,
            layout.key(kind): layout.read_stack(
                "covariances_", self.covariances_, kind, *means.shape
            ),
        }
        return Density(GMM(len(means), kind), params, None, means.dtype, means.mean(axis=0))
