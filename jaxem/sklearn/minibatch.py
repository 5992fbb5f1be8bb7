"""Mini-batch k-means under scikit-learn's names."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np

from jaxem.core.arguments import number, whole_number
from jaxem.core.data import Dataset
from jaxem.core.reading import read
from jaxem.fitting import batches, subsample
from jaxem.fitting.online import Online
from jaxem.fitting.result import Fit
from jaxem.models.kmeans import KMeans
from jaxem.sklearn.base import Weights, read_seed, read_weights
from jaxem.sklearn.cluster import BaseKMeans


class MiniBatchKMeans(BaseKMeans):
    """k-means by online EM, with the interface of `sklearn.cluster.MiniBatchKMeans`.

    The arguments and attributes are those of `KMeans`, except these.

    Args:
        max_iter: The most passes over the data.
        batch_size: The rows in each step. By default it suits the data's size. Data that fits in
            one batch gets plain k-means.
        compute_labels: Whether to set `labels_`.
        tol: The share of the inertia that a pass must gain for another to follow. 0 is 0.005.
        max_no_improvement: 10 stands for that rule. None, with `tol=0`, makes all the passes.
        init_size: How many rows the starts are compared on. By default it suits the data's size.
        reassignment_ratio: Small clusters are never moved, so only 0 is honoured. scikit-learn's
            default, 0.01, warns of no effect.

    Attributes:
        n_steps_: The number of batches so far.
        n_iter_: The number of passes that `fit` made.
    """

    _n_drawn = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "varied",
        max_iter: int = 100,
        batch_size: int | None = None,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.0,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centres, in passes over batches that each resemble the whole data."""
        self._check_arguments()
        X = self._read(X, reset=True)
        weights = read_weights(sample_weight, len(X))
        n_rows = len(X) if weights is None else int(np.count_nonzero(weights))
        size = self.batch_size or self._default_size(X, n_rows)
        options: dict[str, Any] = {"max_iter": self.max_iter}
        if n_rows > size:
            tol = self.tol or (None if self.max_no_improvement else 0.0)
            options |= {"algorithm": "online", "batch_size": size, "tol": tol}
        result = self._begin(X, weights, **options)
        if n_rows > size:  # The first step is on the start's sample.
            self.n_steps_ = result.n_iter - 1
            self.n_iter_ = self.n_steps_ // -(-n_rows // size)
        else:
            self.n_steps_ = self.n_iter_ = min(result.n_iter + 1, self.max_iter)
        self._show(result, X, weights)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one batch. The first gets a whole fit; then each centre is a running mean."""
        self._check_arguments()
        is_first = not hasattr(self, "fit_")
        X = self._read(X, reset=is_first)
        weights = read_weights(sample_weight, len(X))
        if is_first:
            self._show(self._begin(X, weights, max_iter=self.max_iter), X, weights)
        elif (stream := self._resumed()) is not None:
            result = stream.update(X, weights=weights).result(X, weights=weights)
            self._show(dataclasses.replace(result, names=self.fit_.names), X, weights, stream)
        else:  # Some centre has no row yet. Begin again, with the others in place of their rows.
            rows = np.vstack([self.cluster_centers_.astype(X.dtype), X])
            counts = np.r_[self._sizes, np.ones(len(X)) if weights is None else weights]
            self._show(self._search(rows, counts, max_iter=self.max_iter), rows, counts)
            if self.compute_labels:
                self.labels_ = self.labels_[-len(X) :]
        self.n_steps_ = 1 if is_first else self.n_steps_ + 1
        return self

    def _default_size(self, X: np.ndarray, n_rows: int) -> int:
        """All the rows, where online EM's start would be fitted to all of them anyway."""
        if n_rows <= batches.sample_rows(KMeans(self.n_clusters), Dataset(X, X.dtype)):
            return n_rows
        return batches.default_size(n_rows, X.shape[1])

    def _begin(self, X: np.ndarray, weights: Weights, **options: Any) -> Fit:
        """The fit from `init`, whose starts compete on `init_size` rows if that is given."""
        is_drawn = isinstance(self.init, str) or callable(self.init)
        if self.init_size is None or not is_drawn:
            return self._search(X, weights, **options)
        rng, data = np.random.default_rng(read_seed(self.random_state)), read(X, weights=weights)
        sample = subsample.uniform(data, min(self.init_size, len(data)), rng)
        if sample.count_distinct(enough=self.n_clusters) < self.n_clusters:
            message = f"init_size={self.init_size} gives too few distinct rows, so all are used"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return self._search(X, weights, **options)
        start = self._search(sample.x, sample.weights)
        return self._fit(start.model, X, weights, init=start, seed=rng, **options)

    def _resumed(self) -> Online | None:
        """The stream so far, or a new one whose first batch is the centres, weighted by size."""
        density = self._density()
        if self._stream is not None and density is self.fit_:
            return self._stream
        centres = density.params["mean"]
        if len(np.unique(centres[self._sizes > 0], axis=0)) < len(centres):
            return None
        options: Any = {"decay": 1.0, "warm_up": 0, "dtype": density.dtype}
        stream = Online(KMeans(len(centres)), init=centres, **options)
        return stream.update(centres, weights=self._sizes)

    def _show(self, result: Fit, X: Any, weights: Weights, stream: Online | None = None) -> None:
        """Set the attributes, and keep what the next `partial_fit` goes on from."""
        k, dtype = result.model.n_components, self.cluster_centers_.dtype if stream else X.dtype
        sizes = np.full(k, result.n_observations / k)
        if self.compute_labels:
            self.labels_ = result.predict(X)
            sizes = np.bincount(self.labels_, weights, k).astype(np.float64)
        elif hasattr(self, "labels_"):
            del self.labels_
        self._sizes: np.ndarray = self._sizes + sizes if stream else sizes
        self._stream = stream
        self.cluster_centers_, self.inertia_ = result.params["mean"].astype(dtype), result.inertia
        self._keep(result, is_unfinished=False)

    def _check_arguments(self) -> None:
        whole_number("n_clusters", self.n_clusters)
        whole_number("max_iter", self.max_iter)
        number("tol", self.tol)
        for name in ("batch_size", "init_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.max_no_improvement not in (10, None):
            raise ValueError(
                f"max_no_improvement={self.max_no_improvement!r} cannot be honoured, as the fit "
                "stops only between passes; leave it out and set tol"
            )
        if self.reassignment_ratio not in (0, 0.01):
            raise ValueError(
                f"reassignment_ratio={self.reassignment_ratio!r} cannot be honoured, as small "
                "clusters are never moved; leave it out"
            )
        self._warn_of_unused(reassignment_ratio=0)
