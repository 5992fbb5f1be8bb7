"""Any jaxem model as a scikit-learn estimator."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from jaxem.core.batch import as_batch
from jaxem.core.frames import is_frame, is_series
from jaxem.core.model import LatentVariableModel
from jaxem.core.precision import allow_float64
from jaxem.engine.loop import check_model_type
from jaxem.engine.verdict import Status
from jaxem.fitting.inputs import DEFAULT_MAX_ITER
from jaxem.sklearn.base import Adapter, average, read_n_init, read_seed, read_weights


def _has_components(estimator: "EMEstimator") -> bool:
    return bool(getattr(estimator.model, "n_components", None))


class EMEstimator(ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin, Adapter):
    """Any model, a user's own included, for pipelines and searches.

    To search over models, give a grid such as `{"model": [GMM(2), GMM(3)]}`. A data frame reaches
    the model as it is, so categorical columns and columns chosen by name work.

    Args:
        model: A `LatentVariableModel`.
        init, n_init, tol, max_iter, algorithm: As for `jaxem.fit`. `n_init` may also be "auto".
        random_state: An integer, a NumPy generator of either kind, or None.
        verbose: Whether to show progress and print the fit.

    Attributes:
        params_: θ.
        converged_, n_iter_: How the start that won ended.
    """

    def __init__(
        self,
        model: LatentVariableModel,
        *,
        init: Any = None,
        n_init: int | str = "auto",
        tol: float | None = None,
        max_iter: int = DEFAULT_MAX_ITER,
        algorithm: str = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.model = model
        self.init = init
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.algorithm = algorithm
        self.random_state = random_state
        self.verbose = verbose

    @property
    def _allows_nan(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.model, "handles_missing", False))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        """Fit by EM. `y` is unused, and `options`, such as `labels`, go to `jaxem.fit`."""
        check_model_type(self.model)
        X = self._read(X, reset=True, ensure_min_samples=2)
        weights = sample_weight if self.model.sequential else read_weights(sample_weight, len(X))
        options |= {name: getattr(self, name) for name in ("init", "tol", "max_iter", "algorithm")}
        n_init, seed = read_n_init(self.n_init), read_seed(self.random_state)
        result = self._fit(self.model, X, weights, n_init=n_init, seed=seed, **options)
        self.params_, self.converged_ = result.params, result.converged
        self.n_iter_ = min(max(result.n_iter, 1), self.max_iter)
        self._keep(result, is_unfinished=result.status == Status.MAX_ITER)
        return self

    @available_if(_has_components)
    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        """Fit, and give each row's most probable component."""
        return self.fit(X, **options).predict(X, **_about_rows(options))

    @available_if(_has_components)
    def predict(self, X: Any, **options: Any) -> np.ndarray:
        """Each row's most probable component."""
        density, X = self._query(X)
        return density.predict(X, **options)

    @available_if(_has_components)
    def predict_proba(self, X: Any, **options: Any) -> np.ndarray:
        """The probability of each component for each row."""
        density, X = self._query(X)
        return density.posterior(X, **options)

    def score_samples(self, X: Any, **options: Any) -> np.ndarray:
        """The log density of each row."""
        density, X = self._query(X)
        return density.log_prob(X, **options)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> float:
        """The mean log density of a row. A model of sequences takes a weight for each of them."""
        scores = self.score_samples(X, **options)
        if self.fit_.model.sequential and sample_weight is not None:
            lengths = options.get("lengths", [len(scores)])
            sample_weight = np.repeat(np.array(read_weights(sample_weight, len(lengths))), lengths)
        return average(scores, sample_weight)[0]

    def transform(self, X: Any, **options: Any) -> np.ndarray:
        """The model's own coordinates; failing those `predict_proba`, or else the log density."""
        density, X = self._query(X)
        if _has_coordinates(density.model):
            return density.transform(X, **options)
        if density.model.n_components:
            return density.posterior(X, **options)
        return density.log_prob(X, **options)[:, None]

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        """Fit, and transform the same rows."""
        return self.fit(X, **options).transform(X, **_about_rows(options))

    def sample(self, n_samples: int = 1) -> np.ndarray:
        """Rows drawn from the fit. `random_state` seeds them."""
        return self._density().sample(n_samples, seed=read_seed(self.random_state))

    def _read(self, X: Any, *, reset: bool, **options: Any) -> Any:
        if is_frame(X) and not is_series(X):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return super()._read(X, reset=reset, **options)

    @property
    def _n_features_out(self) -> int:
        model, params = self.fit_.model, self.fit_.params
        if not _has_coordinates(model):
            return model.n_components or 1
        with allow_float64():
            row = as_batch(self.fit_.origin[None])
            return jax.eval_shape(model.transform, params, row).shape[1]


def _has_coordinates(model: LatentVariableModel) -> bool:
    return type(model).transform is not LatentVariableModel.transform


def _about_rows(options: dict[str, Any]) -> dict[str, Any]:
    """Those arguments of a fit that a prediction on the same rows needs too."""
    return {name: value for name, value in options.items() if name == "lengths"}
