"""`check_model`: the properties that the engine relies on, each tested on real rows."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.core.batch import Batch, whole_batch
from jaxem.core.data import Dataset
from jaxem.core.family import Family
from jaxem.core.model import LatentVariableModel, Params, random_key
from jaxem.core.reading import read
from jaxem.engine.reduction import jit, merge
from jaxem.engine.threads import own_the_cores
from jaxem.fitting.errors import MonotonicityError
from jaxem.fitting.fit import fit
from jaxem.fitting.inputs import prepare
from jaxem.fitting.result import Fit
from jaxem.models.mixture import Mixture
from jaxem.testing.probe import best_move

_MOST_ROWS = 2000
_N_SAMPLES = 5000
# Twice the gain from moving one coordinate is χ²₁ if the samples are right: odds of 10⁻⁷ each.
_MOST_GAIN_ON_SAMPLES = 14.0

_TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)

_briefly = functools.partial(jit, brief=True)


class ModelCheckError(AssertionError):
    """A model failed `check_model`.

    Attributes:
        failures: What to fix, by the name of each check that failed: "traces", "bound", "adds",
            "weights", "m_step" or "samples".
    """

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        return "\n".join(f"[{name}] {advice}" for name, advice in self.failures.items())


def check_model(
    model: LatentVariableModel | Family, data: Any, *, lengths: Any = None, seed: int = 0
) -> None:
    """Test a model, or a family in a mixture of two, on data that suits it.

    It checks, in float64 and on at most 2,000 rows, that the model traces once, the bound is tight,
    statistics add across blocks, weights equal repeats, the M-step is stationary for Q, and
    samples, if the model draws any, agree with the density. A sequential model takes `lengths` or
    a list as `fit` does, and the bound, the sums and the weights then go by whole sequences.

    Raises:
        ModelCheckError: With every failure, and what to fix.
    """
    model = Mixture(model, 2) if isinstance(model, Family) else model
    with own_the_cores():
        rows = prepare([model], data, lengths=lengths, dtype=np.float64)
        if len(rows) > _MOST_ROWS:
            kept = np.random.default_rng(seed).choice(len(rows), _MOST_ROWS, replace=False)
            if model.sequential:
                kept = np.arange(_MOST_ROWS)
                lengths = rows.take(kept).lengths
            rows = prepare(
                [model], rows.x[kept], lengths=lengths, names=rows.names, dtype=np.float64
            )
        try:
            failures = dict(_failures(model, rows, seed))
        except _TRACER_ERRORS as error:
            advice = (
                "The model cannot be traced. Use jax.numpy, not numpy, and jnp.where, not `if`, on "
                f"parameters, data and float attributes. JAX said: {str(error).splitlines()[0]}"
            )
            raise ModelCheckError({"traces": advice}) from error
    if failures:
        raise ModelCheckError(failures)


def _failures(model: LatentVariableModel, data: Dataset, seed: int) -> Iterator[tuple[str, str]]:
    # The bare rows have no names, so a model must already have found its columns by them.
    placed = model.adapt(data.summary) if data.names else model

    def fitted(max_iter: int) -> Fit:
        options: Any = {"n_init": 1, "seed": seed, "tol": 1e-13, "progress": False}
        options |= {"dtype": np.float64, "warn": False}
        return fit(placed, data.x, lengths=data.lengths, max_iter=max_iter, **options)

    start, batch, fall = fitted(0), whole_batch(data), None
    try:
        end = fitted(2000)
    except MonotonicityError as error:
        end, fall = error.fit, error
    if jax.tree.map(np.shape, start.params) != jax.tree.map(np.shape, end.params):
        start = end  # The model chose its own size, so the two cannot be compared.
    found = {
        "traces": _traces(model, data, start.params, batch),
        "bound": _bound(start.model, start.params, end.params, batch),
        **_sums(start.model, start.params, batch),
        "m_step": None if fall else _stationary(end, batch, seed),
        "samples": _samples(end, seed),
    }
    if fall is not None:
        name = "m_step" if fall.culprit == "M-step" else "bound"
        found[name] = found[name] or f"{fall} Derive that step again from the log joint."
    yield from ((name, advice) for name, advice in found.items() if advice)


def _traces(model: LatentVariableModel, data: Dataset, params: Params, batch: Batch) -> str | None:
    traces = []

    @jax.jit
    def step(model: LatentVariableModel) -> Any:
        traces.append(jax.tree.structure(model))
        return model.m_step(params, model.statistics(params, batch, model.e_step(params, batch)))

    step.eval_shape(model.adapt(data.summary))
    step.eval_shape(copy.deepcopy(model).adapt(read(np.vstack([data.x, data.x[:3]])).summary))
    if len(traces) == 1:
        return None
    return (
        "An equal copy of the model, on other data, is compiled again. Attributes other than "
        "floats, arrays and modules are static: make them compare equal, and have `adapt` store "
        "only floats and arrays."
    )


def _bound(model: LatentVariableModel, params: Params, other: Params, batch: Batch) -> str | None:
    @_briefly
    def gaps(at: Params, source: Params) -> tuple[Any, Any]:
        q, evidence = model.e_step(source, batch), model.e_step(at, batch).log_evidence
        bound = model.expected_log_joint(at, batch, q) + model.temperature * q.entropy()
        return by_unit(evidence - bound), 1e-7 * by_unit(jnp.abs(evidence)).mean()

    def by_unit(terms: Any) -> Any:
        if not model.sequential:
            return terms
        units = np.cumsum(np.asarray(batch.is_first)) - 1
        return jax.ops.segment_sum(terms, units, units[-1] + 1)

    gap, allowance = jax.device_get(gaps(params, params))
    if not (np.abs(gap) <= allowance).all():
        row = int(np.nan_to_num(np.abs(gap), nan=np.inf).argmax())
        where = f"{'sequence' if model.sequential else 'row'} {row}"
        return (
            f"The bound is not tight: in {where}, log evidence - (expected log joint + entropy) "
            f"is {gap[row]:.3g}, not 0. Make `e_step` return the exact posterior of the joint that "
            "`expected_log_joint` uses, with the same constants, and unweighted."
        )
    gap, allowance = jax.device_get(gaps(other, params))
    if (gap < -allowance).any():
        return (
            f"Another q gives a bound above the log evidence, by {-gap.min():.3g}. `e_step` must "
            "return the best q, and `expected_log_joint` must use the q that it is given."
        )
    return None


def _sums(model: LatentVariableModel, params: Params, batch: Batch) -> dict[str, str | None]:
    rows = units = np.arange(len(batch.weights))
    if model.sequential:  # Cut even a single sequence into several, to split and to repeat.
        is_first = np.asarray(batch.is_first) | (rows % max(len(rows) // 6, 1) == 0)
        batch, units = batch.replace(is_first=jnp.asarray(is_first), lanes=1), is_first.cumsum() - 1
    half = units.searchsorted(units[len(rows) // 2])
    counts = np.where(units < (units[-1] + 1) // 3 * 3, 3 * (units % 3 == 2), 1)
    copies = np.concatenate([rows[counts > i] for i in range(3)])

    def totals(params: Params, batch: Batch, rows: Any, weights: Any) -> Any:
        part = batch.replace(centred=batch.centred[rows], index=batch.index[rows], weights=weights)
        if model.sequential:
            part = part.replace(is_first=jnp.asarray(batch.is_first)[rows])
        return model.statistics(params, part, model.e_step(params, part))

    @_briefly
    def compare(params: Params, batch: Batch) -> Any:
        of, ones = functools.partial(totals, params, batch), jnp.ones(len(rows))
        parts = merge(of(rows[:half], ones[:half]), of(rows[half:], ones[half:]))
        weighted = of(rows, jnp.asarray(counts, ones.dtype))
        return (of(rows, ones), parts), (weighted, of(copies, jnp.ones(len(copies))))

    split, repeated = (_first_difference(*pair) for pair in compare(params, batch))
    return {
        "adds": split
        and f"The statistics of two blocks do not add up to those of both (at stats{split}). "
        "Return sums over rows, not means or anything else that depends on the block; divide in "
        "`m_step`.",
        "weights": repeated
        and f"A row of weight 3 does not give the statistics of three copies (at stats{repeated}). "
        "Multiply every row's term by `batch.weights`, exactly once.",
    }


def _first_difference(first: Any, second: Any) -> str | None:
    pairs = zip(jax.tree_util.tree_leaves_with_path(first), jax.tree.leaves(second), strict=True)
    for (path, a), b in pairs:
        if not np.allclose(a, b, rtol=1e-7, atol=1e-7 * (1e-2 + np.abs(b).max(initial=0))):
            return jax.tree_util.keystr(path) or " itself"
    return None


def _stationary(end: Fit, batch: Batch, seed: int) -> str | None:
    """Where EM stands still, the M-step returns θ itself, so θ must maximise its own Q."""
    model, held = end.model, jax.device_put(end.params)

    def value(params: Params) -> Any:
        joint = model.expected_log_joint(params, batch, model.e_step(held, batch))
        return joint.sum() + model.log_prior(params)

    gain, name = best_move(model, end.params, value, seed)
    still_to_come = 100 * np.ptp(end.history[-3:])
    scale = abs(end.objective) if model.hard else end.n_observations
    if gain <= 1e-8 * scale + still_to_come:
        return None
    return (
        f"The M-step is not stationary for Q: where EM stops, changing {name!r} alone raises Q by "
        f"{gain:.3g}. Derive the update of {name!r} again, prior included. If the M-step searches "
        "a smaller set than the constraints describe, have `project` move θ into that set."
    )


def _samples(end: Fit, seed: int) -> str | None:
    """A likelihood-ratio test: no other θ should explain the model's own samples much better."""
    model, key = end.model, random_key(np.random.default_rng(seed))
    try:
        drawn = np.asarray(_briefly(lambda p: model.sample(key, p, _N_SAMPLES))(end.params), float)
    except NotImplementedError:
        return None
    if drawn.shape != (_N_SAMPLES, end.n_columns) or not np.isfinite(drawn).all():
        return (
            f"`sample` must give finite rows of {end.n_columns} columns; {_N_SAMPLES} rows came "
            f"with shape {drawn.shape} and {(~np.isfinite(drawn)).sum()} cells not finite."
        )
    batch = whole_batch(read(drawn))
    if not np.isfinite(log_probs := np.asarray(_briefly(model.log_prob)(end.params, batch))).all():
        return f"`sample` drew {drawn[np.isfinite(log_probs).argmin()]}, which has density 0."
    gain, name = best_move(model, end.params, lambda p: model.log_prob(p, batch).sum(), seed)
    if gain <= _MOST_GAIN_ON_SAMPLES:
        return None
    return (
        f"Samples do not agree with the density: another value of {name!r} explains {_N_SAMPLES} "
        f"of them better by {gain:.3g} nats. Check how `sample` uses {name!r}, and that the "
        "density includes every normalising term that depends on it."
    )
