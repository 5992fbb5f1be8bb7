"""A fit and its data, reduced to what a picture of them needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axis import Axis

from jaxem.analysis.stepping import Step
from jaxem.core.convert import Names, check_unambiguous
from jaxem.core.data import Dataset
from jaxem.core.names import categories_of, find_columns
from jaxem.core.outline import inspected, opened
from jaxem.families.gaussian import Gaussian
from jaxem.families.low_rank import LowRankGaussian
from jaxem.families.regression import Regression
from jaxem.families.student_t import StudentT
from jaxem.fitting.density import Density
from jaxem.models.hmm import HMM
from jaxem.models.kmeans import KMeans
from jaxem.models.linear import LinearGaussian
from jaxem.models.mixture import Mixture
from jaxem.plot.style import PLAIN, expect

MOST_POINTS = 5000
"""More points than this only hide one another, so a fixed random sample stands for them."""

_MOST_TICKS = 20

Column = int | str


@dataclasses.dataclass(frozen=True)
class Scene:
    """A fit over its data.

    Attributes:
        fit: The model and θ.
        data: All the rows.
        names: What to call each column.
        step: The half-step that is shown, whose q replaces the fit's own posterior.
    """

    fit: Density
    data: Dataset
    names: tuple[str, ...]
    step: Step | None = None

    @functools.cached_property
    def shown(self) -> np.ndarray:
        """The positions of the rows that are drawn as points."""
        if len(self.data) <= MOST_POINTS:
            return np.arange(len(self.data))
        return np.sort(np.random.default_rng(0).choice(len(self.data), MOST_POINTS, replace=False))

    @functools.cached_property
    def sample(self) -> Dataset:
        """Those rows, in memory."""
        return self.data.take(self.shown).loaded()

    @functools.cached_property
    def x(self) -> Float[np.ndarray, "row column"]:
        """Their cells."""
        return np.asarray(self.sample.x, float)

    @property
    def weights(self) -> Float[np.ndarray, " row"]:
        """Their weights."""
        return self.sample.counts

    @functools.cached_property
    def probs(self) -> Float[np.ndarray, "row component"] | None:
        """Their responsibilities, if the model has components."""
        if not self.fit.model.n_components:
            return None
        # A step of a sequence depends on those around it, so the sample cannot stand for it.
        is_whole = self.fit.model.sequential
        rows = self.data.loaded() if is_whole else self.sample
        q = (
            self.fit.posterior(rows.x, lengths=rows.lengths)
            if self.step is None
            else self.step.q_of(rows)
        )
        probs = q if isinstance(q, np.ndarray) else getattr(q, "probs", None)
        return probs[self.shown] if is_whole and probs is not None else probs

    @property
    def is_kmeans(self) -> bool:
        """Whether each component is only a centre."""
        return isinstance(self.fit.model, KMeans)

    @property
    def means(self) -> Float[np.ndarray, "component column"] | None:
        """The centres, if the components are only centres or are elliptical."""
        model = self.fit.model
        kinds = (Gaussian, StudentT, LowRankGaussian)
        if isinstance(model, KMeans | LinearGaussian) or isinstance(self.family, kinds):
            return np.atleast_2d(self.fit.params["mean"])
        return None

    @property
    def family(self) -> Any:
        """The components' distribution, if there is one."""
        return getattr(self.fit.model, "family", None)

    def covariance(self, k: int, basis: Float[np.ndarray, "column 2"]) -> Float[np.ndarray, "2 2"]:
        """BᵀΣₖB, the shape of component k's ellipse in a plane, without forming Σₖ."""
        own = {
            name: value if self.family is None else value[k]
            for name, value in self.fit.params.items()
        }
        if "loadings" in own:
            factor = basis.T @ own["loadings"]
            return factor @ factor.T + basis.T * own["noise_variance"] @ basis
        value = own[self.family.key if isinstance(self.family, Gaussian) else "scale"]
        return (basis.T @ value if value.ndim == 2 else basis.T * value) @ basis

    def categories(self, column: int) -> Sequence[Any]:
        """A categorical column's labels in the order of their codes; none for any other."""
        names = self.data.names
        return categories_of(names).get(names[column], ()) if names else ()

    def mark_categories(self, axis: Axis, column: int) -> None:
        """Tick a categorical column's codes with their labels."""
        if 0 < len(labels := self.categories(column)) <= _MOST_TICKS:
            axis.set_ticks(range(len(labels)), [str(label) for label in labels], **PLAIN)

    def marginal(self, columns: Sequence[int]) -> Density | None:
        """The density of some columns in this order, if the model can give it."""
        fit = self.fit
        if isinstance(fit.model, HMM) and self.probs is not None:
            # Without their order, the steps are a mixture with each state's share of the time.
            shares = np.average(self.probs, axis=0, weights=self.weights)
            model = Mixture(fit.model.family, len(shares))
            params = {"weights": shares, **fit.model.of_family(fit.params)}
            fit = dataclasses.replace(fit, model=model, params=params)
        if fit.model.sequential or isinstance(self.family, Regression):
            return None  # Its log_prob is conditional on other rows or columns.
        try:
            return fit if list(columns) == list(range(fit.n_columns)) else fit.marginal(columns)
        except NotImplementedError:
            return None


def make_scene(
    fit: Any, data: Any, weights: Any, lengths: Any, names: Sequence[str] | None
) -> Scene:
    """The scene of a fit and some data, or of a step and the data that it was taken on."""
    expect("fit", fit, Density | Step, "the result of jaxem.fit, or one of jaxem.steps")
    if isinstance(fit, Step):
        if data is None and weights is None and lengths is None:
            return Scene(_nameless(fit.fit), fit.data, column_names(fit.data, names), fit)
        raise TypeError("a step brings its own data and weights; to draw others, pass step.fit")
    if data is None:
        raise TypeError("a fit does not keep its rows; pass the data to draw it over")

    def names_of(first: Any) -> Names:
        check_unambiguous(first, fit.names)
        return fit.names

    rows = opened(fit.model, data, names_of, lengths, weights=weights)
    if rows.n_columns != fit.n_columns:
        raise ValueError(f"the fit has {fit.n_columns} columns, but this data has {rows.n_columns}")
    rows = inspected(rows, [fit.model])
    return Scene(_nameless(fit), rows, column_names(rows, fit.names if names is None else names))


def _nameless(fit: Density) -> Density:
    """The fit for rows that are read already, in which a category is its code."""
    return Density(fit.model, fit.params, None, fit.dtype, fit.origin)


def column_names(data: Dataset, names: Sequence[str] | None) -> tuple[str, ...]:
    """The names given, or else the frame's, or else the columns' positions."""
    if names is None:
        return data.names or tuple(f"column {j}" for j in range(data.n_columns))
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(names) != data.n_columns:
        raise ValueError(f"names has {len(names)} entries, for {data.n_columns} columns")
    return names


def positions(columns: Sequence[Column] | Column | None, names: Sequence[str]) -> list[int]:
    """Where the chosen columns are; by default, all of them."""
    return list(range(len(names))) if columns is None else find_columns(columns, names, len(names))


def log_density(fit: Density, points: np.ndarray) -> np.ndarray:
    """log p(x) at each point, or -∞ throughout if the model refuses any as outside its support."""
    try:
        values = fit.log_prob(points).astype(float)
    except ValueError:
        return np.full(len(points), -np.inf)
    return np.where(np.isfinite(values), values, -np.inf)
