"""The variational Gaussian mixture under scikit-learn's names."""

from typing import Any

import numpy as np

from jaxem.core.arguments import number, one_of
from jaxem.core.reading import read
from jaxem.families.gaussian import Gaussian
from jaxem.families.prior import Prior
from jaxem.fitting.inputs import DEFAULT_MAX_ITER
from jaxem.fitting.result import Fit
from jaxem.models.bayesian import BayesianGMM
from jaxem.sklearn import layout
from jaxem.sklearn.base import Weights, read_array
from jaxem.sklearn.mixture import BaseMixture

_WEIGHT_PRIORS = ("dirichlet_process", "dirichlet_distribution")


class BayesianGaussianMixture(BaseMixture):
    """A variational mixture, with the interface of `sklearn.mixture.BayesianGaussianMixture`.

    The priors and their defaults are scikit-learn's. The other arguments and attributes are those
    of `GaussianMixture`, except that `lower_bound_` is the whole ELBO.

    Args:
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: Smaller values prune more. By default 1 / K.
        mean_precision_prior: How many rows' worth of pull `mean_prior` has. By default 1.
        mean_prior: By default the data's mean.
        degrees_of_freedom_prior: The Wishart's. By default D.
        covariance_prior: The Wishart's scale, shaped like one component's covariance. By default
            the data's covariance.

    Attributes:
        weight_concentration_, mean_precision_, degrees_of_freedom_: The posterior's parameters.
            Each prior is in an attribute of its own name too.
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
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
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
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.algorithm = algorithm

    def _model(self, X: np.ndarray, weights: Weights, **options: Any) -> BayesianGMM:
        kind, d = self.covariance_type, X.shape[1]
        name = "weight_concentration_prior_type"
        process = one_of(name, getattr(self, name), _WEIGHT_PRIORS) == "dirichlet_process"
        mean = None if self.mean_prior is None else read_array("mean_prior", self.mean_prior, (d,))
        shrinkage = self._number("mean_precision_prior", 1.0)
        dof = self._number("degrees_of_freedom_prior", float(d), above=d - 1)
        return BayesianGMM(
            self.n_components,
            kind,
            concentration=self._number("weight_concentration_prior", 1 / self.n_components),
            process=process,
            prior=Prior(mean, shrinkage, dof, self._scale(X, weights)),
            **options,
        )

    def _number(self, name: str, default: float, above: float = 0.0) -> float:
        value = getattr(self, name)
        return default if value is None else number(name, value, above, strict=True)

    def _scale(self, X: np.ndarray, weights: Weights) -> Any:
        kind, given = self.covariance_type, self.covariance_prior
        if given is None:
            data, family = read(X, weights=weights), Gaussian(kind)
            n = max(data.total_weight, len(data), 2)
            return family.adapt(data.summary, 1).initial(data.summary)[family.key] * n / (n - 1)
        if kind == "spherical":
            return number("covariance_prior", given, strict=True)
        shape = X.shape[1:] * (1 if kind == "diag" else 2)
        return layout.read_positive("covariance_prior", given, kind, shape)

    def _bounds(self, result: Fit) -> np.ndarray:
        return result.history

    def _show(self, result: Fit) -> None:
        super()._show(result)
        model: Any = result.model
        count, prior = result.params["count"], model.family.resolved_prior
        alpha, dofs = model.concentrations(count), model.dofs(count)
        self.weight_concentration_ = tuple(alpha.T) if model.process else alpha
        self.mean_precision_ = model.shrinkages(count)
        self.degrees_of_freedom_ = dofs[0] if model.covariance == "tied" else dofs
        self.weight_concentration_prior_ = model.concentration
        self.mean_precision_prior_, self.mean_prior_ = prior.shrinkage, prior.mean.copy()
        self.degrees_of_freedom_prior_ = prior.dof
        self.covariance_prior_ = (
            prior.scale[0] if model.covariance == "spherical" else prior.scale.copy()
        )
