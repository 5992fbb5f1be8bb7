"""A mixture of experts: mixing weights that depend on covariates."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.ascent import Ascent, Climb, together
from jaxem.core.batch import Batch
from jaxem.core.chart import Responsibilities
from jaxem.core.constraints import Constraint, Shape, Values, held, real
from jaxem.core.data import Dataset
from jaxem.core.family import Family, Moments
from jaxem.core.model import LatentVariableModel, Params, Search
from jaxem.core.module import Module
from jaxem.core.names import Names, choice, has_names, labelled_columns, positions, seen_by
from jaxem.core.posteriors import Assignment, Categorical
from jaxem.core.precision import wide
from jaxem.core.summary import Summary
from jaxem.families.product import Product, check_range
from jaxem.families.regression import Regression, whitened
from jaxem.models.mixture import Mixture, components


class MixtureOfExperts(Mixture):
    """p(y | u) = Σₖ πₖ(u) p(y | θₖ), with π(u) = softmax(γ₀ + γ·u).

    "gate" holds each component's γ₀ and then γ; component 0's are zero. "weights" is not free: it
    reports each component's share of the rows.

    Args:
        family: The distribution of a component.
        n_components: K.
        covariates: The columns of u, by position or by name. For a regression, by default all
            columns but the last.
        columns: The columns that the family sees. By default a regression sees whole rows, and
            any other family the columns that are not covariates.
        **options: As for `Mixture`, except that the weights take no prior and no fixed value.
    """

    def __init__(
        self,
        family: Family,
        n_components: int | None = None,
        *,
        covariates: Sequence[int | str] | int | str | None = None,
        columns: Sequence[int | str] | int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(family, n_components, **options)
        if self.concentration != 1 or self.fixed.keys() & {"weights", "gate"}:
            raise ValueError("the gate sets the weights, so they take no prior and no fixed value")
        if covariates is None and not isinstance(family, Regression):
            raise TypeError(
                f"say which columns the weights depend on, as covariates=[0]. "
                f"{type(family).__name__} then sees the others, or those given as columns="
            )
        self.covariates = None if covariates is None else choice("covariates", covariates)
        self.columns = None if columns is None else choice("columns", columns)
        if columns is not None or not isinstance(family, Regression):
            if not family.is_exchangeable:
                raise TypeError("a Union cannot be the family of a MixtureOfExperts")
            self.family = _Beside(self.family, self.columns, self.covariates)
        self._gate = _Gate(real())
        self._found: Any = None

    def _among(self, names: Names) -> Self:
        """This model with its named columns found. An array keeps the places that a frame had."""
        if not (names and has_names((*(self.covariates or ()), *(self.columns or ())))):
            return self
        at, columns = (c and positions(c, names) for c in (self.covariates, self.columns))
        family = self.family
        if isinstance(family, _Beside):
            family = family.replace(_wanted=columns, _covariates=at)
        return self.replace(family=family, _found=at)

    def categorical_columns(self, names: tuple[str, ...]) -> set[int]:
        """The family's, unless they are covariates."""
        own = self._among(names)
        return labelled_columns(own.family, names) - set(own._positions(len(names)))

    def columns_of(self, parameter: str, names: Names) -> Names:
        """The gate has an intercept, and a slope for each covariate."""
        if parameter == "gate":
            return names and ("intercept", *(names[j] for j in self._positions(len(names))))
        return names and seen_by(self.family, parameter, names)

    # EM

    def log_gates(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log πₖ(u) for each row."""
        return _log_softmax(jnp.asarray(params["gate"]), self._covariates(batch)).T

    def log_joint(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log πₖ(u) + log p(y | θₖ)."""
        log_probs = self.family.log_probs(components(params), batch).T
        return (log_probs + self.log_gates(params, batch).T.astype(log_probs.dtype)).T

    def statistics(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """The family's statistics, and the slope of the gate's term of Q."""
        own = super().statistics(params, batch, q)
        rows, r = self.gate_rows(batch, q.probs.T * batch.weights[None])
        one = Categorical.from_probs(jnp.ones_like(r).T)
        gate = self._gate.gather(_stacked(params), rows, one, {}) if self.n_components > 1 else ()
        return Moments(own.count, (own, gate))

    def m_step(self, params: Params, stats: Moments) -> Params:
        """The family's M-step and one Newton step for the gate, with no check."""
        new = self.maximise(params, stats)
        return new.exact | new.ascent.unchecked if isinstance(new, Climb) else new

    def maximise(self, params: Params, stats: Moments) -> Params | Search:
        """The gate is a weighted multinomial logistic regression of the responsibilities on u."""
        (own, gate), shares = stats.total, {"weights": stats.count / stats.count.sum()}
        steps = [self.family.maximise(components(params), own, self._fixed_in_family)]
        steps.append(self._gate.maximise(_stacked(params), gate, {}) if gate else _stacked(params))
        new = together(_Halves(self), steps)
        return Climb(params, shares, new) if isinstance(new, Ascent) else shares | new

    def gate_rows(self, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        """The gate's data: each row's covariates and then its responsibilities, and its weight."""
        weights = r.sum(axis=0, keepdims=True).astype(wide())
        x = jnp.concatenate([self._covariates(batch), r / jnp.where(weights > 0, weights, 1)]).T
        return Batch(x, jnp.zeros(x.shape[1], x.dtype), weights[0], batch.index), weights

    def _covariates(self, batch: Batch) -> Float[Array, "covariate row"]:
        at = np.array(self._positions(batch.centred.shape[1]), int)
        return batch.centred.T[at].astype(wide()) + batch.origin[at][:, None].astype(wide())

    def _positions(self, n_columns: int) -> tuple[int, ...]:
        return self._found or positions(self.covariates or range(n_columns - 1), None)

    # What the engine and the fit ask

    def placeholder(self, summary: Summary) -> Params:
        """Equal weights everywhere."""
        size = 1 + len(self._positions(len(summary.centre)))
        return super().placeholder(summary) | {"gate": np.zeros((self.n_components, size))}

    def project(self, params: Params) -> Params:
        """Adding the same to every γ changes nothing, so component 0's are made zero."""
        return super().project(params) | {"gate": params["gate"] - params["gate"][:1]}

    def adapt(self, summary: Summary) -> Self:
        """Whiten the covariates."""
        # `whitened` leaves out the last column, as a response.
        model = self._among(summary.names)
        at = np.array([*model._positions(len(summary.centre)), 0])
        own = summary._replace(mean=summary.mean[at], residuals=summary.residuals[:, at])
        return (
            super(MixtureOfExperts, model)
            .adapt(summary)
            .replace(_gate=_Gate(whitened(own, True, 1.0)))
        )

    def validate(self, data: Dataset) -> None:
        """The covariates must be complete."""
        model = self._among(data.names)
        at, wanted = model._positions(data.n_columns), getattr(model.family, "_wanted", None)
        check_range((0, *at, *positions(wanted or (), None)), data.n_columns)
        is_covariate = np.isin(np.arange(data.n_columns), at)
        if data.missing and (cell := data.locate(lambda x: np.isnan(x) & is_covariate)):
            raise ValueError(
                f"{cell[0]} is NaN in row {cell[1]}, and the weights need every covariate; drop "
                "the row or fill the cell"
            )
        super(MixtureOfExperts, model).validate(data)

    def constraints_of(self, params: Params) -> Any:
        """The weights follow from the gate."""
        return super().constraints_of(params) | {"weights": held(()), **self._gate.constraints}

    def width(self, params: Params, n_columns: int) -> int:
        """The gate's Hessian adds to the family's."""
        return super().width(params, n_columns) + self.n_components * np.size(params["gate"])

    def rounding(self, params: Params, batch: Batch) -> Any:
        """An intercept and an offset in u cancel."""
        reach = jnp.abs(params["gate"][:, 1:]) @ jnp.abs(self._covariates(batch))
        return super().rounding(params, batch) + 4 * jnp.finfo(wide()).eps * reach.mean()

    def n_params(self, params: Params) -> int:
        """K - 1 intercepts stand for the weights, and each has a slope for every covariate."""
        n_aliased = int(getattr(self._gate.frame, "n_aliased", 0))
        n_slopes = np.shape(params["gate"])[1] - 1 - n_aliased
        return super().n_params(params) + (self.n_components - 1) * n_slopes

    def widened(self, peers: Sequence[LatentVariableModel]) -> None:
        """No gate keeps a component idle."""

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The shares, the family's parameters and the gate."""
        return super().describe(params) | {"gate": params["gate"]}

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """Refuse, as there is no distribution for the covariates."""
        raise NotImplementedError(
            "MixtureOfExperts does not model its covariates; for a regression, use "
            "jaxem.families.sample_responses(fit, covariates)"
        )

    def _arguments(self) -> list[str]:
        given = {"covariates": self.covariates, "columns": self.columns}
        return [*super()._arguments(), *(f"{k}={list(v)}" for k, v in given.items() if v)]


class _Contrasts(Constraint):
    """Each component's coefficients, less those of component 0."""

    is_elementwise = False

    def __init__(self, each: Constraint) -> None:
        super().__init__()
        self.each = each

    def to_free(self, value: Values) -> Values:
        return self.each.to_free(jnp.asarray(value[..., 1:, :] - value[..., :1, :]))

    def from_free(self, free: Values) -> Values:
        first = jnp.zeros((*free.shape[:-2], 1, free.shape[-1]), free.dtype)
        return jnp.concatenate([first, self.each.from_free(jnp.asarray(free))], axis=-2)

    def n_free(self, shape: Shape) -> int:
        return super().n_free((*shape[:-2], shape[-2] - 1, shape[-1]))


class _Gate(Family):
    """Σₖ rₖ·log πₖ(u), as the log-density of a row (u, r) under a single component."""

    def __init__(self, frame: Constraint) -> None:
        self.frame = frame

    @property
    def constraints(self) -> Any:
        return {"gate": _Contrasts(self.frame)}

    def log_prob(self, params: Params, x: Float[Array, " column"]) -> Float[Array, ""]:
        return self._terms(params["gate"], x[:, None])[0]

    def log_probs(self, params: Params, batch: Batch) -> Float[Array, "row 1"]:
        return self._terms(params["gate"][0], batch.centred.T)[:, None]

    def _terms(self, gate: Array, columns: Array) -> Array:
        u, r = jnp.split(columns, [gate.shape[1] - 1])
        return (r * _log_softmax(gate, u)).sum(axis=0)


class _Halves(Module):
    """The family's term of Q and the gate's, as the parts of one M-step."""

    def __init__(self, model: MixtureOfExperts) -> None:
        self.model = model

    def view(self, i: int, batch: Batch, r: Responsibilities) -> tuple[Batch, Responsibilities]:
        return self.model.gate_rows(batch, r) if i else (batch, r)

    def named(self, i: int, values: Params) -> Params:
        return {"gate": values["gate"][0]} if i else values


class _Beside(Product):
    """A family on only some of the columns, with its parameters under their own names."""

    def __init__(self, family: Family, columns: Any, covariates: Any) -> None:
        super().__init__(**{"": (family, 0)})
        self.shared, self._wanted, self._covariates = family.shared, columns, covariates

    def _placed(self, n_columns: int) -> Product:
        rest = (j for j in range(n_columns) if j not in (self._covariates or ()))
        if not (columns := self._wanted or tuple(rest)):
            raise ValueError("every column is a covariate, so none is left for the family")
        return self.replace(_found=(columns,))

    def _batch(self, i: int, batch: Batch) -> Any:
        return Product._batch(self._placed(batch.centred.shape[1]), i, batch)

    def _summary(self, i: int, summary: Summary) -> Summary:
        return Product._summary(self._placed(len(summary.centre)), i, summary)

    def _data(self, i: int, data: Dataset, summarised: bool = True) -> Any:
        return Product._data(self._placed(data.n_columns), i, data, summarised)

    def _names_in(self, i: int, names: Any) -> Any:
        return Product._names_in(self._placed(len(names)) if names else self, i, names)

    def categorical_columns(self, names: tuple[str, ...]) -> list[int]:
        return Product.categorical_columns(self._placed(len(names)), names)

    def _check_columns(self, data: Dataset) -> None:
        """The model checks them."""

    def width(self, n_columns: int) -> int:
        return self._parts[0].width(n_columns)

    def __repr__(self) -> str:
        return repr(self._parts[0])


def _stacked(params: Params) -> Params:
    return {"gate": jnp.asarray(params["gate"])[None]}


def _log_softmax(gate: Array, u: Float[Array, "covariate row"]) -> Float[Array, "component row"]:
    return jax.nn.log_softmax(gate[:, :1] + gate[:, 1:] @ u, axis=0)
