"""PCA and factor analysis under scikit-learn's names."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.engine.verdict import Status
from jaxem.fitting.density import Density
from jaxem.fitting.inputs import DEFAULT_MAX_ITER
from jaxem.fitting.result import Fit
from jaxem.models import factor, pca
from jaxem.models.dimension import most_probable_count
from jaxem.models.rotation import arranged
from jaxem.sklearn import layout
from jaxem.sklearn.base import Adapter, Weights, average, edited, read_seed, read_weights

_EXACT_SOLVERS = ("auto", "full", "covariance_eigh")


class _Factors(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Adapter):
    """What follows from x ~ N(μ, WWᵀ + Ψ)."""

    n_components: Any
    components_: np.ndarray
    _allows_nan = True

    def transform(self, X: Any) -> np.ndarray:
        """Each row's coordinates, given its observed cells."""
        density, X = self._query(X)
        return density.transform(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row's observed cells."""
        density, X = self._query(X)
        return self._for_scoring(density).log_prob(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density."""
        return average(self.score_samples(X), sample_weight)[0]

    def get_covariance(self) -> np.ndarray:
        """WWᵀ + Ψ."""
        loadings, noise = self._loadings_and_noise()
        return (loadings @ loadings.T + np.diag(noise)).astype(self.components_.dtype)

    def get_precision(self) -> np.ndarray:
        """The inverse of that, by Woodbury's identity."""
        loadings, noise = self._loadings_and_noise()
        scaled = loadings / noise[:, None]
        inner = np.eye(loadings.shape[1]) + loadings.T @ scaled
        precision = np.diag(1 / noise) - scaled @ np.linalg.solve(inner, scaled.T)
        return precision.astype(self.components_.dtype)

    def _loadings_and_noise(self) -> tuple[np.ndarray, np.ndarray]:
        params = self._for_scoring(self._density()).params
        return params["loadings"], params["noise_variance"] * np.ones_like(params["mean"])

    def _for_scoring(self, density: Density) -> Density:
        return density

    def _rows(self, X: np.ndarray, sample_weight: Any) -> tuple[np.ndarray, Weights, int]:
        """The rows, their weights, and the most components that they can have."""
        if (weights := read_weights(sample_weight, len(X))) is None:
            return X, None, min(X.shape)
        n_rows = int(np.count_nonzero(weights))
        most = min(max(n_rows, int(weights.sum())), X.shape[1])
        if most > n_rows and self.n_components is None:  # The model needs a row for each.
            copies = np.ceil(weights * min(1, 2 * most / weights.sum())).astype(int)
            X, weights = X.repeat(copies, 0), (weights / np.maximum(copies, 1)).repeat(copies)
        return X, weights, most

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)


class PCA(_Factors):
    """Principal components, with the interface of `sklearn.decomposition.PCA`.

    It also takes NaN, as a missing cell, and weights, as counts.

    Args:
        n_components: How many to keep; or the share of the variance to keep; or "mle" for the
            count with the highest evidence; or None for all.
        copy: X is never changed, which either value allows.
        whiten: Whether `transform` gives unit variances. Components beyond the rank give 0.
        svd_solver, iterated_power, n_oversamples, power_iteration_normalizer: jaxem chooses its
            own decomposition, so asking for an approximate one warns of no effect.
        tol: For missing cells, the gain in the mean log-likelihood that EM may leave; 0 is 1e-9.
        random_state: The fit is the same for any value.

    Attributes:
        components_, mean_: The axes and the centre. `transform` follows a change to them.
        explained_variance_, explained_variance_ratio_, singular_values_: One for each component.
        noise_variance_: The mean of the eigenvalues that were left out.
        n_components_, n_samples_: The counts.
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components: directly, or by EM if cells are missing."""
        solver = one_of("svd_solver", self.svd_solver, (*_EXACT_SOLVERS, "arpack", "randomized"))
        self._warn_of_unused(
            svd_solver=solver if solver in _EXACT_SOLVERS else "auto",
            iterated_power="auto",
            n_oversamples=10,
            power_iteration_normalizer="auto",
        )
        X = self._read(X, reset=True, ensure_min_samples=2)
        rows, weights, most = self._rows(X, sample_weight)
        tol, count = number("tol", self.tol) or None, self.n_components
        if isinstance(count, str):
            one_of("n_components", count, ("mle",))
            if most < rows.shape[1]:
                raise ValueError(
                    f"n_components='mle' needs as many rows as columns, but X is {rows.shape}"
                )
            whole = self._fit(pca.PCA(), rows, weights, tol=tol)
            count = most_probable_count(whole.params["explained_variance"], whole.n_observations)
        model = pca.PCA(most if count is None else count, whiten=self.whiten)
        result = self._fit(model, rows, weights, tol=tol)
        self.n_samples_ = len(X)
        self._show(result, most)
        self._keep(result, is_unfinished=result.status == Status.MAX_ITER)
        return self

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The rows that these coordinates stand for."""
        density = self._density()
        z = check_array(X, dtype=[np.float64, np.float32], input_name="X")
        model: Any = density.model
        rows = model.inverse_transform(density.params, z)
        return rows.astype(np.result_type(z, self.components_), copy=False)

    def _show(self, result: Fit, most: int) -> None:
        dtype = result.dtype
        names = ("components", "mean", "explained_variance", "explained_variance_ratio")
        self.components_, self.mean_, self.explained_variance_, self.explained_variance_ratio_ = (
            result.params[name].astype(dtype) for name in names
        )
        (k, d), n = self.components_.shape, result.n_observations
        self.n_components_, divisor = k, n - 1 if n >= 2 else n
        self.singular_values_ = np.sqrt(self.explained_variance_ * divisor)
        # scikit-learn divides by n - 1, and averages over only as many eigenvalues as rows allow.
        self._noise = result.params["noise_variance"] * n / divisor
        self._noise *= (d - k) / (most - k) if k < most else 1
        self.noise_variance_ = dtype.type(self._noise if k < most else 0)

    def _density(self) -> Density:
        return edited(
            super()._density(),
            mean=self.mean_,
            components=self.components_,
            explained_variance=self.explained_variance_,
        )

    def _for_scoring(self, density: Density) -> Density:
        """The density whose variances are those that the attributes show."""
        params, noise = density.params, np.array(self._noise)
        lengths = np.sqrt(np.maximum(params["explained_variance"] - noise, 0))
        shown = {"loadings": params["components"].T * lengths, "noise_variance": noise}
        return dataclasses.replace(density, params=params | shown)


class FactorAnalysis(_Factors):
    """Factor analysis, with the interface of `sklearn.decomposition.FactorAnalysis`.

    It also takes NaN, as a missing cell, and weights, as counts.

    Args:
        n_components: The number of factors. By default as many as there can be.
        tol: The gain in the total log-likelihood that may be left. By default 1e-9 for each row.
        copy: X is never changed, which either value allows.
        max_iter: The most iterations for any one start.
        noise_variance_init: The noise to start from.
        svd_method: Either value gives the exact fit.
        iterated_power: A change warns of no effect.
        rotation: "varimax" or "quartimax", without Kaiser's normalisation; or None.
        random_state: Seeds the restarts.

    Attributes:
        components_, noise_variance_, mean_: The parameters. Predictions follow a change to them.
        loglike_: The log-likelihood after each iteration.
        n_iter_: The iterations of the start that won.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float | None = None,
        copy: bool = True,
        max_iter: int = DEFAULT_MAX_ITER,
        noise_variance_init: Any = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.copy = copy
        self.max_iter = max_iter
        self.noise_variance_init = noise_variance_init
        self.svd_method = svd_method
        self.iterated_power = iterated_power
        self.rotation = rotation
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit by EM."""
        one_of("svd_method", self.svd_method, ("randomized", "lapack"))
        self._warn_of_unused(iterated_power=3)
        if self.rotation is not None:
            one_of("rotation", self.rotation, factor.ROTATIONS)
        X = self._read(X, reset=True, ensure_min_samples=2)
        X, weights, most = self._rows(X, sample_weight)
        options: dict[str, Any] = {"max_iter": whole_number("max_iter", self.max_iter)}
        if self.tol is not None:
            n = len(X) if weights is None else weights.sum()
            options["tol"] = number("tol", self.tol) / n
        if (given := self.noise_variance_init) is not None:
            noise = layout.read_positive("noise_variance_init", given, "diag", X.shape[1:])
            options["init"] = {"noise_variance": noise}
        count = most if self.n_components is None else self.n_components
        model = factor.FactorAnalysis(whole_number("n_components", count))
        result = self._fit(model, X, weights, seed=read_seed(self.random_state), **options)
        mean, loadings, noise = (result.params[k] for k in ("mean", "loadings", "noise_variance"))
        if self.rotation:
            rotated = factor.ROTATIONS[self.rotation](loadings, normalise=False)
            loadings = arranged(np.asarray(rotated), noise)
        self.components_, self.noise_variance_, self.mean_ = (
            value.astype(result.dtype) for value in (loadings.T, noise, mean)
        )
        self.n_iter_ = max(result.n_iter, 1)
        self.loglike_ = result.history[-self.n_iter_ :].tolist()
        self._keep(result, is_unfinished=result.status == Status.MAX_ITER)
        return self

    def _density(self) -> Density:
        return edited(
            super()._density(),
            mean=self.mean_,
            loadings=np.transpose(self.components_),
            noise_variance=self.noise_variance_,
        )
