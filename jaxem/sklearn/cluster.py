"""k-means under scikit-learn's names."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.reading import read
from jaxem.fitting.density import Density
from jaxem.fitting.inputs import DEFAULT_MAX_ITER
from jaxem.fitting.result import Fit
from jaxem.models import kmeans
from jaxem.models.seeding import SEEDINGS
from jaxem.sklearn.base import (
    Adapter,
    Weights,
    average,
    best_of,
    count_groups,
    edited,
    read_array,
    read_n_init,
    read_seed,
    read_weights,
    renumbered,
)


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Adapter):
    """Starts and predictions, which do not depend on how the centres are moved."""

    n_clusters: int
    init: Any
    n_init: int | str
    random_state: Any
    cluster_centers_: np.ndarray
    labels_: np.ndarray
    _n_drawn: int

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and give each row's nearest centre."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and give the distance from each row to each centre."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> np.ndarray:
        """The nearest centre to each row."""
        density, X = self._query(X)
        return density.predict(X)

    def transform(self, X: Any) -> np.ndarray:
        """The distance from each row to each centre."""
        density, X = self._query(X)
        return density.transform(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of these rows."""
        density, X = self._query(X)
        gaps = density.params["mean"][density.predict(X)]
        gaps -= X
        mean, n = average(np.einsum("ij,ij->i", gaps, gaps), sample_weight)
        return -n * mean

    def _search(self, X: np.ndarray, weights: Weights, **options: Any) -> Fit:
        """The best fit from the starts that `init` and `n_init` ask for."""
        k, init, n_init = self.n_clusters, self.init, read_n_init(self.n_init)
        seeding = one_of("init", init, SEEDINGS) if isinstance(init, str) else "varied"
        options["seed"] = read_seed(self.random_state)
        n_held = count_groups("n_clusters", k, X, weights)
        model = kmeans.KMeans(n_held, seeding=seeding)
        if isinstance(init, str) or n_held < k:
            result = self._fit(model, X, weights, n_init=n_init, **options)
            # Numbering by position makes the labels independent of the seed and the row order.
            order = np.lexsort(result.params["mean"].T[::-1])
            return renumbered(result, np.pad(order, (0, k - n_held), "edge"))
        if callable(init):
            rng = np.random.RandomState(options["seed"])
            starts = [init(X, k, random_state=rng) for _ in range(n_init or self._n_drawn)]
        else:
            starts = [init]
            if n_init not in (None, 1):
                message = f"init gives the only start, so n_init={n_init} has no effect"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        starts = [read_array("init", centres, (k, X.shape[1])) for centres in starts]
        return best_of(self._fit(model, X, weights, init=c, **options) for c in starts)

    def _density(self) -> Density:
        return edited(super()._density(), mean=self.cluster_centers_)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


class KMeans(BaseKMeans):
    """k-means, with the arguments, methods and attributes of `sklearn.cluster.KMeans`.

    Args:
        n_clusters: K.
        init: "varied", "k-means++", "random", "hierarchical", K×D centres, or a function of
            `(X, n_clusters, random_state)` that draws them.
        n_init: The number of starts. "auto" adapts to the data and to what the starts find.
        max_iter: The most iterations for any one start.
        tol: The squared movement of the centres at which to stop, as a share of the columns' mean
            variance. By default, and with 0, the fit runs until no label changes.
        verbose: Whether to show progress and print the fit.
        random_state: An integer, a NumPy generator of either kind, or None.
        copy_x: X is never changed, which either value allows.
        algorithm: "lloyd". "elkan" has the same result, and warns that it has no effect.

    Attributes:
        cluster_centers_: K×D. Unless `init` gave them, they are sorted by their coordinates.
        labels_: Each row's nearest centre.
        inertia_: The weighted sum of squared distances to the nearest centre.
        n_iter_: The iterations of the start that won.
    """

    _n_drawn = 10

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "varied",
        n_init: int | str = "auto",
        max_iter: int = DEFAULT_MAX_ITER,
        tol: float | None = None,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres. A weight counts as so many copies of its row."""
        one_of("algorithm", self.algorithm, ("lloyd", "elkan"))
        self._warn_of_unused(algorithm="lloyd")
        max_iter = whole_number("max_iter", self.max_iter)
        X = self._read(X, reset=True)
        weights = read_weights(sample_weight, len(X))
        result = self._search(X, weights, tol=self._tolerance(X, weights), max_iter=max_iter)
        self.cluster_centers_ = result.params["mean"].astype(X.dtype)
        self.labels_, self.inertia_ = result.predict(X), float(result.inertia)
        # scikit-learn counts the iteration that finds nothing left to change.
        self.n_iter_ = min(result.n_iter + 1, max_iter)
        self._keep(result, is_unfinished=False)
        return self

    def _tolerance(self, X: np.ndarray, weights: Weights) -> float | None:
        """Moving the centres by a squared distance d in all gains about d / 2K for each row."""
        if self.tol is None or number("tol", self.tol) == 0:
            return None
        variance = read(X, weights=weights).summary.variance.mean()
        return self.tol * variance / (2 * whole_number("n_clusters", self.n_clusters)) or None
