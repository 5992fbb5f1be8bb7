"""What regressions share. The response is a row's last cell, and its covariates come before it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import Values, real
from jaxem.core.convert import to_matrix
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.fixed import Fixed, spread_out
from jaxem.core.linalg import eigh
from jaxem.core.model import Params, random_key
from jaxem.core.names import Names, pick
from jaxem.core.precision import allow_float64, cast_floats, wide
from jaxem.core.summary import Summary
from jaxem.families.columnwise import as_stack, resolution
from jaxem.families.support import Support

Responses = Float[Array, "#component row"]

_PLANES_TRIED = 6


class whitened(real):
    """Coefficients whose free coordinates are those of centred and whitened covariates.

    Newton's method and SQUAREM then see the same problem at any scale, offset or correlation.

    Attributes:
        centre: What is subtracted from a row of the design matrix; 0 for the intercept.
        basis: Turns free coordinates into coefficients of the centred design.
        inverse: Its inverse.
        n_aliased: The number of directions in which the design does not vary.
    """

    def __init__(self, summary: Summary, intercept: bool, unit: Any) -> None:
        is_traced = isinstance(summary.residuals, jax.Array)
        xp: Any = jnp if is_traced else np
        mean, rows = summary.mean[:-1], summary.residuals[:, :-1]
        if is_traced:
            mean, rows = jax.lax.stop_gradient((mean, rows))
        if intercept:
            self.centre = xp.pad(mean, (1, 0))
            rows = xp.vstack([xp.eye(1, len(mean) + 1), xp.pad(rows, ((0, 0), (1, 0)))])
        else:
            self.centre, rows = 0 * mean, xp.vstack([mean[None], rows])
        scale = xp.sqrt((rows**2).sum(axis=0))
        scale = xp.where(scale > 0, scale, 1)[None]
        values, vectors = (eigh if is_traced else np.linalg.eigh)((rows / scale).T @ (rows / scale))
        is_aliased = values < 16 * resolution() * len(values)
        # Stretching an aliased direction would only magnify rounding.
        roots = xp.sqrt(xp.where(is_aliased, 1, values))[None]
        self.basis = (vectors / roots) @ vectors.T / scale.T * unit
        self.inverse = (vectors * roots) @ vectors.T * scale / unit
        self.n_aliased = xp.asarray(is_aliased.sum(), values.dtype)
        self.shape = (len(values),)

    def to_free(self, value: Values) -> Values:
        return self._moved(value, 1) @ jnp.asarray(self.inverse.T, value.dtype)

    def from_free(self, free: Values) -> Values:
        return self._moved(free @ jnp.asarray(self.basis.T, free.dtype), -1)

    def _moved(self, value: Values, sign: int) -> Values:
        return value.at[..., 0].add(sign * (value @ jnp.asarray(self.centre, value.dtype)))


class Regression(Family):
    """p(y | η), where η = β₀ + β·x. "coefficients" holds β₀ and then β.

    A subclass describes the response. A row whose response is NaN says nothing about θ.

    Args:
        intercept: Whether there is a β₀.
    """

    shift_invariant = True
    handles_missing = True
    support: Support

    def __init__(self, intercept: bool = True) -> None:
        if not isinstance(intercept, bool):
            raise TypeError(f"intercept must be True or False, not {intercept!r}")
        self.intercept = intercept
        self._frame: Any = None

    @property
    def constraints(self) -> Any:
        """The coefficients are real."""
        return {"coefficients": self._frame or real()}

    @abstractmethod
    def log_density(self, params: Params, eta: Responses, y: Responses) -> Responses:
        """log p(y | η)."""

    @abstractmethod
    def mean(self, eta: Responses) -> Responses:
        """E[y | η]."""

    @abstractmethod
    def draw(self, key: PRNGKeyArray, params: Params, eta: Responses) -> Responses:
        """A random y for each η."""

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        """log p(y | x)."""
        return Regression.log_probs(self, *as_stack(params, x, missing=True))[0, 0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The same for each row and component."""
        y, seen = self.responses(batch)
        values = self.log_density(cast_floats(params, wide()), self.predictors(params, batch), y)
        return (jnp.where(seen, values, 0) if batch.missing else values).astype(batch.dtype).T

    def design(self, batch: Batch, centre: Any = None) -> Float[Array, "coefficient row"]:
        """A 1 for the intercept and then the covariates, less `centre` or else the origin."""
        x = batch.centred[:, :-1].T.astype(wide())
        x = jnp.concatenate([jnp.ones((int(self.intercept), x.shape[1]), x.dtype), x])
        return x if centre is None else x + (self._origin(batch) - centre)[:, None]

    def predictors(self, params: Params, batch: Batch) -> Responses:
        """η for each component and row."""
        coefficients = jnp.asarray(params["coefficients"], wide())
        return coefficients @ self.design(batch) + (coefficients @ self._origin(batch))[:, None]

    def responses(self, batch: Batch) -> tuple[Responses, Array]:
        """y, with its missing cells filled, and which cells were observed."""
        y = batch.centred[None, :, -1].astype(wide()) + jnp.asarray(batch.origin[-1], wide())
        return jnp.where(jnp.isnan(y), self.support.member, y), ~jnp.isnan(y)

    def _origin(self, batch: Batch) -> Array:
        return jnp.pad(jnp.asarray(batch.origin[:-1], wide()), (int(self.intercept), 0))

    def slip(self, params: Params, batch: Batch) -> Float[Array, " component"]:
        """The error in η from rounding terms that cancel, as an intercept and an offset do."""
        reach = jnp.abs(self._origin(batch)) + jnp.abs(self.design(batch)).mean(axis=1)
        return resolution() * (jnp.abs(params["coefficients"]) @ reach)

    def adapt(self, summary: Summary, n_components: int) -> Self:
        """Whiten the covariates."""
        return self.replace(_frame=whitened(summary, self.intercept, 1.0))

    def link(self, y: np.ndarray) -> np.ndarray:
        """Responses on a scale on which a component's lie near a plane."""
        return y

    def partitions(
        self, data: Dataset, k: int, draw: Callable[..., list[np.ndarray]], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Half by clusters and half by planes, since lines that cross are not clusters."""
        found, summary = draw(data, k), data.summary
        x = np.asarray(data.x, np.float64)
        u = (x[:, :-1] - self.intercept * summary.centre[:-1]) / summary.spread[:-1]
        u, y = np.hstack([np.ones((len(u), int(self.intercept))), u]), self.link(x[:, -1])
        found[1::2] = [_by_planes(u, y, data.counts, k, rng) for _ in found[1::2]]
        return found

    def flat(self, summary: Summary, level: Any) -> Params:
        """Coefficients with no slope, and with `level` as the intercept if there is one."""
        size = len(summary.centre) - 1 + self.intercept
        return {"coefficients": np.eye(1, size)[0] * self.intercept * level}

    def sample(self, key: PRNGKeyArray, params: Params) -> Float[Array, " column"]:
        """Refuse, as there is no distribution for the covariates."""
        raise NotImplementedError(
            f"{type(self).__name__} does not model its covariates; use "
            "jaxem.families.sample_responses(fit, covariates)"
        )

    def n_params(self, params: Params, fixed: Fixed) -> int:
        """Aliased coefficients do not count."""
        held = np.asarray(fixed.get("coefficients", np.nan))
        n_free = int(np.isnan(spread_out(held, np.shape(params["coefficients"]))).all(axis=1).sum())
        return super().n_params(params, fixed) - n_free * self._n_aliased

    def notes(self, data: Dataset) -> list[str]:
        """Whether the covariates are collinear."""
        note = "the covariates are constant or collinear, so other coefficients fit equally well"
        return [note] if self._n_aliased else []

    def columns_of(self, parameter: str, names: Names) -> Names:
        """The coefficients belong to the intercept and the covariates."""
        return names and ("intercept",) * self.intercept + names[:-1]

    @property
    def _n_aliased(self) -> int:
        return 0 if self._frame is None else int(self._frame.n_aliased)

    def validate(self, data: Dataset) -> None:
        """Covariates must be complete, and responses in the support."""
        name, is_response = type(self).__name__, np.arange(data.n_columns) == data.n_columns - 1
        if data.n_columns == 1 and not self.intercept:
            raise ValueError(
                f"{name} has no intercept and the data has only a response; put covariates in "
                "the columns before it"
            )
        if data.missing and (cell := data.locate(lambda x: np.isnan(x) & ~is_response)):
            raise ValueError(
                f"{cell[0]} is NaN in row {cell[1]}, and {name} needs every covariate; drop the "
                "row or fill the cell"
            )
        self.support.check(self, data, is_response)


def _by_planes(
    u: np.ndarray, y: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Each group but the last takes the rows nearest to the best of a few random planes."""
    labels, left = np.full(len(y), k - 1, np.int32), np.flatnonzero(~np.isnan(y))
    for group in range(min(k, len(left)) - 1):
        size = max(1, int(len(left) * rng.uniform(0.3, 1) / (k - group)))
        chances = weights[left] / weights[left].sum()
        through = rng.choice(left, (_PLANES_TRIED, u.shape[1]), p=chances)
        planes = np.linalg.pinv(u[through]) @ y[through][..., None]
        gaps = abs(y[left] - planes[..., 0] @ u[left].T)
        order = np.argsort(gaps[np.partition(gaps, size, axis=1)[:, size].argmin()])
        labels[left[order[:size]]], left = group, left[order[size:]]
    return labels


def predict_responses(fit: Any, covariates: Any) -> np.ndarray:
    """E[y | x] under a fitted mixture of regressions, for each row of covariates."""
    with allow_float64():
        family, chances, eta = _given(fit, covariates)
        return np.where(chances > 0, chances * np.asarray(family.mean(eta)), 0).sum(axis=0)


def sample_responses(fit: Any, covariates: Any, *, seed: Any = None) -> np.ndarray:
    """A random y from a fitted mixture of regressions, for each row of covariates."""
    with allow_float64():
        family, chances, eta = _given(fit, covariates)
        first, second = jax.random.split(random_key(np.random.default_rng(seed)))
        labels = jax.random.categorical(first, jnp.log(chances), axis=0)
        return np.asarray(family.draw(second, fit.params, eta))[labels, np.arange(len(labels))]


def _given(fit: Any, covariates: Any) -> tuple[Regression, np.ndarray, Array]:
    """The family, and each component's chance and η in each row."""
    family = getattr(getattr(fit, "model", None), "family", None)
    if not isinstance(family, Regression):
        what = getattr(fit, "model", type(fit).__name__)
        raise TypeError(f"fit must be a fitted mixture of regressions, not {what}")
    x = to_matrix(covariates, pick(fit.names, range(fit.n_columns - 1)))[0]
    if x.shape[1] != fit.n_columns - 1:
        raise ValueError(
            f"the fit has {fit.n_columns - 1} covariates, but {x.shape[1]} columns were given; "
            "pass rows of covariates without the response"
        )
    rows: Any = np.column_stack([x, np.full(len(x), np.nan)])
    # With the response missing, the posterior is the mixing weights, even if they depend on x.
    chances = fit.posterior(rows).T
    batch = Batch(rows, 0 * fit.origin, rows[:, 0], rows[:, 0])
    return family, chances, family.predictors(fit.params, batch)
