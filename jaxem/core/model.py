"""The interface between a model and the engine."""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxem.core.batch import Batch, as_batch, whole_batch
from jaxem.core.constraints import count_free
from jaxem.core.data import Dataset
from jaxem.core.module import Module
from jaxem.core.posteriors import Posterior
from jaxem.core.precision import keeps_precision
from jaxem.core.sequences import join
from jaxem.core.summary import Summary

Params = Any
"""θ: any pytree of floating-point arrays."""

Stats = Any
"""Expected sufficient statistics: any pytree of arrays that add across batches."""


class Start(NamedTuple):
    """Where a fit begins: at `params`, or, if there are `labels`, at the M-step that they give."""

    params: Params
    labels: np.ndarray | None = None


class Largest(NamedTuple):
    """A statistic that merges by maximum: the `value` with the largest `key` survives."""

    key: Float[Array, ""]
    value: Any


class Search(Module):
    """An M-step that needs further passes over the data.

    Until it is `done`, the engine sums `statistics` over all batches and calls `advance`.

    Attributes:
        params: The best θ so far, which must not lower Q.
    """

    params: Params
    done: Bool[Array, ""]

    @abstractmethod
    def statistics(self, model: Any, batch: Batch) -> Stats:
        """One batch's share of what the next step needs."""

    @abstractmethod
    def advance(self, model: Any, stats: Stats) -> Self:
        """The search after one more pass."""


_BY_HAND = (
    *("init", "e_step", "statistics", "m_step", "expected_log_joint", "log_prior"),
    *("log_prob", "impute", "transform", "filter"),
)


def _callable_by_hand(method: Callable[..., Any]) -> Callable[..., Any]:
    """Let a plain array stand for the method's batch."""
    names = list(inspect.signature(method).parameters)
    if method.__name__ in ("m_step", "log_prior") or len(names) < 3:
        return keeps_precision(method)

    def batch_of(model: Any, data: Any) -> Batch:
        data, lengths = join(model, data, None)
        return as_batch(data, lengths=lengths)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 2:
            args = (*args[:2], batch_of(args[0], args[2]), *args[3:])
        elif names[2] in kwargs:
            kwargs[names[2]] = batch_of(args[0], kwargs[names[2]])
        return method(*args, **kwargs)

    return keeps_precision(wrapper)


class LatentVariableModel(Module):
    """A model p(X, Z | θ), as an immutable description. θ is kept apart, in `params`.

    A subclass supplies the five abstract methods. Everything else has a default.

    Attributes:
        n_components: The number of values of a discrete latent variable, if there is one.
        temperature: The T in the bound E_q[log p(X, Z | θ)] + T·H(q).
        hard: Whether the E-step gives point masses, so that θ stops changing in finite time.
        evidence_is_negative: Whether no row's log evidence is above 0, which saves one sum.
        shift_invariant: Whether the model reads `batch.centred`, so the data may be centred.
        handles_missing: Whether NaN cells are allowed.
        holds_rows: Whether θ holds the rows themselves, as a KDE's does.
        sequential: Whether rows depend on those before them, so the data is a set of sequences.
        scored_apart: Whether the objective is not the log-likelihood, which `scores` then gives.
        starts_from_all_rows: Whether a start needs every row in memory, and not just a sample.
        searches_on_sample: Whether θ fitted to some of the rows is a start for all of them.
        starts_on_sample: How many starts a default search on a sample takes, if not by budget.
    """

    n_components: Any = None
    temperature: Any = 1.0
    hard: Any = False
    evidence_is_negative: Any = False
    shift_invariant: Any = False
    handles_missing: Any = False
    holds_rows: Any = False
    sequential: Any = False
    scored_apart: Any = False
    starts_from_all_rows: Any = False
    searches_on_sample: Any = False
    starts_on_sample: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in _BY_HAND:
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, _callable_by_hand(method))

    # EM

    @abstractmethod
    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        """A starting θ."""

    @abstractmethod
    def e_step(self, params: Params, batch: Batch) -> Posterior:
        """q(Z) = p(Z | X, θ), with each row's log evidence."""

    @abstractmethod
    def statistics(self, params: Params, batch: Batch, q: Any) -> Stats:
        """Expected sufficient statistics, summed over rows with `batch.weights`."""

    @abstractmethod
    def m_step(self, params: Params, stats: Stats) -> Params:
        """The θ that maximises E_q[log p(X, Z | θ)] + log prior."""

    @abstractmethod
    def expected_log_joint(self, params: Params, batch: Batch, q: Any) -> Float[Array, " row"]:
        """E_q[log p(x, z | θ)] for each row, unweighted, for any q and any θ."""

    def log_prior(self, params: Params) -> Any:
        """log p(θ), which counts in the objective."""
        return 0.0

    def maximise(self, params: Params, stats: Stats) -> Params | Search:
        """What the engine calls for an M-step. Return a `Search` to ask for further passes."""
        return self.m_step(params, stats)

    def infer(self, params: Params, batch: Batch) -> Posterior:
        """What the engine calls for an E-step. A labelled row's evidence is log p(x, z | θ)."""
        q = self.e_step(params, batch)
        if batch.labels is None:
            return q
        q = q.given(batch.labels)
        joint = self.expected_log_joint(params, batch, q)
        return q.replace(log_evidence=jnp.where(batch.labels < 0, q.log_evidence, joint))

    # Before the fit

    def validate(self, data: Dataset) -> None:
        """Raise a ValueError for rows that the model can neither fit nor score."""
        if data.missing and not self.handles_missing and (cell := data.locate(np.isnan)):
            raise ValueError(
                f"{cell[0]} is NaN in row {cell[1]}, and {type(self).__name__} does not handle "
                "missing cells; drop the row or fill the cell"
            )

    def validate_for_fit(self, data: Dataset) -> None:
        """Raise a ValueError for data that can be scored, but is too little to fit."""

    def adapt(self, summary: Summary) -> Self:
        """The model with its floors and priors scaled to the data."""
        return self

    def solve(self, data: Dataset, each: Callable[..., list[Any]]) -> tuple[Params, float] | None:
        """The optimum and its log-likelihood, where they have a closed form. None leaves it to EM.

        `data` is all the rows, to be read by `pieces`. `each(function, items)` maps on all cores.
        """
        return None

    def learning_rows(self, data: Dataset, rng: np.random.Generator) -> Dataset:
        """The rows that EM runs on: all, unless the model can afford only a weighted sample."""
        return data

    def search_rows(self, n_columns: int) -> int:
        """How many rows each component needs in a sample on which starts compete."""
        return 16 * n_columns

    def first_start(self, data: Dataset, rng: np.random.Generator) -> Start:
        """The most promising start."""
        return self.starts(data, rng, 1)[0]

    def starts(self, data: Dataset, rng: np.random.Generator, n: int) -> Sequence[Start]:
        """Up to `n` further starts. By default, `init` with `n` keys."""
        batch = whole_batch(data)
        return [Start(self.project(self.init(random_key(rng), batch))) for _ in range(n)]

    def neighbours(
        self, data: Dataset, rng: np.random.Generator, n: int, labels: np.ndarray
    ) -> Sequence[Start]:
        """Up to `n` starts near the best fit so far, which gives the rows these labels."""
        return []

    def start_from(self, init: Any, data: Dataset) -> Start:
        """The start that a user's parameters stand for."""
        return Start(conform(init, self.first_start(data, np.random.default_rng(0)).params))

    def start_from_labels(self, labels: np.ndarray, data: Dataset) -> Start:
        """The start that one label per row stands for."""
        return Start(self.first_start(data, np.random.default_rng(0)).params, labels)

    def loosened(self, params: Params) -> Params:
        """The θ that labels gave, moved off any boundary that EM could not leave."""
        return params

    def widened(self, peers: Sequence["LatentVariableModel"]) -> Self | None:
        """This model in a form that shares one compiled program with those peers that are like it.

        The form may have more components. Every parameter must then have the component as its
        first axis, and a component with "weights" of 0 must stay idle. None declines.
        """
        return None

    def project(self, params: Params) -> Params:
        """Move a given θ into the set that the M-step searches, so that EM cannot fall from it."""
        return params

    # For the engine

    def constraints_of(self, params: Params) -> Any:
        """A pytree of constraints shaped like θ, or None. With it, SQUAREM can extrapolate."""
        return getattr(self, "constraints", None)

    def width(self, params: Params, n_columns: int) -> int:
        """About how many numbers a pass holds for each row, which sets the size of a block."""
        return n_columns * (self.n_components or 8)

    def specialised(self, params: Params, data: Dataset) -> Self | None:
        """This model with a faster kernel that is accurate at θ, for one step on large data.

        The step is taken again without it, unless it is accurate at the θ that results too.
        """
        return None

    def rounding(self, params: Params, batch: Batch) -> Any:
        """The error in one row's evidence that ill-conditioning adds to ordinary rounding."""
        return 0.0

    # After the fit

    def conclude(self, params: Params, mean_evidence: Any) -> Params:
        """The final θ, with any entries that only scoring needs filled in."""
        return params

    def rows_of(self, params: Params) -> np.ndarray | None:
        """The data's rows, if a θ with nothing to learn holds its own copy of them, in order."""
        return None

    def extended(self, params: Params, sample: Dataset, data: Dataset) -> Params:
        """θ for all the data, from the θ that was fitted to a sample from `learning_rows`."""
        return params

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """The log density of each row, where that differs from the training objective."""
        return self.e_step(params, batch).log_evidence

    def assign(self, params: Params, batch: Batch) -> Posterior:
        """q(Z) for new rows, where that differs from the training one."""
        return self.e_step(params, batch)

    def scores(self, params: Params, batch: Batch) -> dict[str, Float[Array, " row"]]:
        """Row terms to total after the fit, if the model is `scored_apart`."""
        return {"log_likelihood": self.log_prob(params, batch)}

    def n_params(self, params: Params) -> int:
        """The number of free parameters, for AIC and BIC."""
        if (constraints := self.constraints_of(params)) is not None:
            return count_free(constraints, params)
        return sum(np.size(leaf) for leaf in jax.tree.leaves(params))

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """Why this fit is degenerate, if it is. A sound fit always beats one with flaws.

        If θ was fitted to a sample of the data, `rows` counts those that each component holds.
        """
        return []

    def notes(self, data: Dataset) -> list[str]:
        """What a user should know about the data, as this model sees it."""
        return []

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The parameters worth printing, by name."""
        leaves = jax.tree_util.tree_leaves_with_path(params)
        return {jax.tree_util.keystr(p, simple=True, separator=".") or "θ": a for p, a in leaves}

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """`n` independent rows."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    def transform(self, params: Params, batch: Batch) -> Float[Array, "row feature"]:
        """Each row in the model's own coordinates."""
        raise NotImplementedError(f"{type(self).__name__} does not define transform")

    def inverse_transform(self, params: Params, z: np.ndarray) -> Any:
        """The rows that points in the model's own coordinates stand for."""
        raise NotImplementedError(f"{type(self).__name__} does not define inverse_transform")

    def grid(self, params: Params, size: Any, limits: Any) -> Any:
        """The density on a regular grid."""
        raise NotImplementedError(f"{type(self).__name__} does not define grid; KDE does")

    def filter(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """The latent variable's probabilities, given a sequence up to and including each row."""
        raise NotImplementedError(f"{type(self).__name__} does not define filter; HMM does")

    def forecast(
        self, params: Params, last: Any, steps: int
    ) -> tuple["LatentVariableModel", Sequence[Params]]:
        """A model of one future row and its θ at each step, from the `last` row of `filter`."""
        raise NotImplementedError(f"{type(self).__name__} does not define forecast; HMM does")

    def impute(self, params: Params, batch: Batch) -> tuple[Array, Array]:
        """The mean and the variance of every cell, given its row's observed cells."""
        raise NotImplementedError(f"{type(self).__name__} does not define impute")

    def marginal(self, params: Params, columns: np.ndarray) -> tuple["LatentVariableModel", Params]:
        """The model and θ of some columns alone."""
        raise NotImplementedError(f"{type(self).__name__} does not define marginal")

    def conditional(self, params: Params, row: np.ndarray) -> tuple["LatentVariableModel", Params]:
        """The model and θ of the NaN cells of `row`, given its other cells."""
        raise NotImplementedError(f"{type(self).__name__} does not define conditional")


def conform(given: Any, template: Params) -> Params:
    """A user's parameters as arrays with the shapes of `template`, or an error that says why."""

    def one(path: Any, expected: Any, value: Any) -> np.ndarray:
        value, name = (
            np.asarray(value, np.result_type(np.asarray(expected), np.float32)),
            jax.tree_util.keystr(path),
        )
        if value.squeeze().shape != np.squeeze(expected).shape:
            raise ValueError(f"init{name} has shape {value.shape}, but needs {np.shape(expected)}")
        if np.isnan(value).any():
            raise ValueError(f"init{name} holds NaN")
        return value.reshape(np.shape(expected))

    return jax.tree_util.tree_map_with_path(one, template, given)


def random_key(rng: np.random.Generator) -> PRNGKeyArray:
    """A JAX key drawn from a NumPy generator, made without compiling anything."""
    words = rng.integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.device_put(words), impl="threefry2x32")
