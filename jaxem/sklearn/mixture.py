"""What the two Gaussian mixtures share."""

from abc import ABCMeta, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.model import Params
from jaxem.core.reading import read
from jaxem.engine.loop import DEFAULT_TOL
from jaxem.families.covariance import ALIASES
from jaxem.fitting.density import Density
from jaxem.fitting.result import Fit
from jaxem.models.gmm import GMM
from jaxem.models.kmeans import KMeans
from jaxem.models.seeding import embed
from jaxem.sklearn import layout
from jaxem.sklearn.base import (
    Adapter,
    Weights,
    average,
    best_of,
    count_groups,
    edited,
    read_n_init,
    read_seed,
    read_weights,
    renumbered,
)

# jaxem's seeding for each `init_params`. None marks one whose partitions are drawn here.
_SEEDINGS = {
    "varied": "varied",
    "hierarchical": "hierarchical",
    "k-means++": "k-means++",
    "random_from_data": "random",
    "kmeans": None,
    "random": None,
}


class BaseMixture(DensityMixin, Adapter, metaclass=ABCMeta):
    """The fit, the predictions and the attributes. `GaussianMixture` describes the arguments."""

    n_components: int
    covariance_type: str
    tol: float | None
    reg_covar: float
    max_iter: int
    n_init: int | str
    init_params: str
    random_state: Any
    warm_start: bool
    verbose: int
    verbose_interval: int
    algorithm: str
    _allows_nan = True

    @abstractmethod
    def _model(self, X: np.ndarray, weights: Weights, **options: Any) -> GMM:
        """The model that the arguments describe."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit by EM. NaN is a missing cell, and a weight counts as so many copies of its row."""
        one_of("covariance_type", self.covariance_type, ALIASES)
        seeding = _SEEDINGS[one_of("init_params", self.init_params, _SEEDINGS)]
        one_of("algorithm", self.algorithm, ("auto", "em", "squarem"))
        whole_number("verbose_interval", self.verbose_interval)
        read_n_init(self.n_init)
        is_warm = self.warm_start and hasattr(self, "fit_")
        X = self._read(X, reset=not is_warm, ensure_min_samples=2)
        weights = read_weights(sample_weight, len(X))
        n_held = count_groups("n_components", self.n_components, X, weights)
        floor = number("reg_covar", self.reg_covar)
        model = self._model(X, weights, min_variance=floor, seeding=seeding or "varied")
        options = {"tol": self.tol, "max_iter": self.max_iter, "algorithm": self.algorithm}
        if n_held < self.n_components:
            result = self._fit_to_few(model, X, weights, n_held, **options)
        elif (start := self._warm() if is_warm else self._start(model, X, weights)) is not None:
            result = self._fit(model, X, weights, init=start, **options)
        else:
            result = self._search(model, X, weights, **options)
        self._show(result)
        self._keep(result, is_unfinished=not self.converged_ and self.max_iter > 0)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and give each row's most probable component."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component."""
        density, X = self._query(X)
        return density.predict(X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each component for each row."""
        density, X = self._query(X)
        return density.posterior(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row's observed cells."""
        density, X = self._query(X)
        return density.log_prob(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density."""
        return average(self.score_samples(X), sample_weight)[0]

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their components, grouped by component. `random_state` seeds them."""
        density = self._density()
        rng, shares = np.random.default_rng(read_seed(self.random_state)), density.params["weights"]
        sizes = rng.multinomial(whole_number("n_samples", n_samples), shares / shares.sum())
        parts = (renumbered(density, np.array([k])) for k in np.flatnonzero(sizes))
        rows = [
            edited(part, weights=np.ones(1)).sample(n, seed=rng)
            for part, n in zip(parts, sizes[sizes > 0], strict=True)
        ]
        return np.concatenate(rows), np.repeat(np.arange(len(sizes)), sizes)

    def _start(self, model: GMM, X: np.ndarray, weights: Weights) -> Params | None:
        """The start that the arguments give, if they give one."""
        return None

    def _fit_to_few(self, model: GMM, X: Any, weights: Weights, n_rows: int, **options: Any) -> Fit:
        """The fit to fewer distinct rows than there are components."""
        return self._fit(model, X, weights, seed=read_seed(self.random_state), **options)

    def _warm(self) -> Params:
        before: Any = self.fit_.model
        if (before.n_components, before.covariance) != (self.n_components, self.covariance_type):
            raise ValueError(
                f"warm_start continues {before!r}, so n_components and covariance_type cannot "
                "change; set warm_start=False"
            )
        return self._density().params

    def _search(self, model: GMM, X: np.ndarray, weights: Weights, **options: Any) -> Fit:
        """The best fit from the starts that `init_params` and `n_init` ask for."""
        n_init, seed = read_n_init(self.n_init), read_seed(self.random_state)
        if _SEEDINGS[self.init_params]:
            return self._fit(model, X, weights, n_init=n_init, seed=seed, **options)
        starts = self._partitions(X, weights, model.n_components, n_init or 1, seed)
        return best_of(self._fit(model, X, weights, init=labels, **options) for labels in starts)

    def _partitions(
        self, X: np.ndarray, weights: Weights, k: int, n: int, seed: int
    ) -> Iterator[np.ndarray]:
        """Labels from k-means or at random, which leave no component without a row that counts."""
        data, rng = read(X, weights=weights), np.random.default_rng(seed)
        points = embed(data, "raw") if data.missing and self.init_params == "kmeans" else data.x
        for _ in range(n):
            if self.init_params == "random":
                yield data.expand(rng.permutation(len(data)) % k)
            else:
                model = KMeans(k, seeding="k-means++")
                result = self._fit(model, points, data.weights, n_init=1, seed=rng, max_iter=100)
                yield data.expand(result.predict(points))

    def _bounds(self, result: Fit) -> np.ndarray:
        """The objective along the way, on the scale of `lower_bound_`."""
        return result.history / result.n_observations

    def _show(self, result: Fit) -> None:
        """Set the fitted attributes."""
        kind, params, dtype = self.covariance_type, result.params, result.dtype
        self.weights_, self.means_ = params["weights"].astype(dtype), params["mean"].astype(dtype)
        stack = params[layout.key(kind)]
        self.covariances_, self.precisions_, self.precisions_cholesky_ = (
            layout.compact(kind, value).astype(dtype)
            for value in (stack, *layout.inverse(kind, stack))
        )
        # A start that is already the optimum takes scikit-learn one iteration to confirm.
        self.n_iter_ = min(max(result.n_iter, 1), self.max_iter)
        bounds = self._bounds(result).tolist()
        self.lower_bound_, self.lower_bounds_ = bounds[-1], bounds[len(bounds) - self.n_iter_ :]
        # jaxem needs a few small gains in a row, which a short warm start never has room for.
        gains = np.abs(np.diff(result.history[-2:])) / result.n_observations
        tol = DEFAULT_TOL if self.tol is None else self.tol
        self.converged_ = bool(result.converged or (gains < tol).any())
        if self.verbose:
            for i in range(self.verbose_interval, len(bounds), self.verbose_interval):
                print(f"Iteration {i}: lower bound {bounds[i]:.8g}")

    def _density(self) -> Density:
        check_is_fitted(self)
        # The arguments may have been set anew since the fit.
        kind = getattr(self.fit_.model, "covariance", self.covariance_type)
        stack = layout.expanded(kind, self.covariances_, *self.fit_.params["mean"].shape)
        return edited(
            self.fit_, weights=self.weights_, mean=self.means_, **{layout.key(kind): stack}
        )
