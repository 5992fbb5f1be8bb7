"""A likelihood-ratio test by parametric bootstrap (McLachlan, 1987).

The usual χ² limit fails for the number of components, since the null lies on the boundary.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxem.analysis.resampling import unit_counts
from jaxem.core.arguments import whole_number
from jaxem.core.data import Dataset
from jaxem.core.model import LatentVariableModel
from jaxem.core.reading import read
from jaxem.engine.monitor import Monitor
from jaxem.engine.threads import own_the_cores, parallel_map
from jaxem.fitting.inputs import DEFAULT_MAX_ITER, prepare
from jaxem.fitting.result import Fit
from jaxem.fitting.sweep import Sweep

_STARTS = 8


class RatioTest(NamedTuple):
    """The outcome of `likelihood_ratio_test`.

    Attributes:
        statistic: Twice the log-likelihood that the alternative gains on the data.
        p_value: The share of data sets, the real one included, on which it gains at least as much.
        replicates: The statistic on each data set drawn from the null.
    """

    statistic: float
    p_value: float
    replicates: np.ndarray


def likelihood_ratio_test(
    null: LatentVariableModel,
    alternative: LatentVariableModel,
    data: Any,
    *,
    weights: Any = None,
    lengths: Any = None,
    n_boot: int = 99,
    seed: Any = 0,
    progress: bool = True,
) -> RatioTest:
    """Test a model, such as `GMM(2)`, against one that contains it, such as `GMM(3)`.

    The real data and each of `n_boot` drawn from the fitted null get the same search, so that
    neither is favoured. A degenerate alternative gains nothing. Drawn data has the real data's
    missing cells, and its `lengths` if it is sequences. Weights must be whole numbers.
    """
    with own_the_cores(), Monitor("bootstrap", progress) as monitor:
        rows = prepare([null, alternative], data, weights=weights, lengths=lengths)
        return ratio_test(null, alternative, rows, whole_number("n_boot", n_boot), seed, monitor)


def ratio_test(
    null: LatentVariableModel,
    alternative: LatentVariableModel,
    data: Dataset,
    n_boot: int,
    seed: Any,
    monitor: Monitor,
) -> RatioTest:
    """The test, on validated data."""
    if (data.counts % 1).any() or data.labels is not None:
        raise ValueError(
            "a bootstrap draws whole, unlabelled rows; use whole weights and no labels"
        )
    first, *others = np.random.default_rng(seed).spawn(n_boot + 1)

    def gain(rows: Dataset, rng: np.random.Generator) -> tuple[float, Fit]:
        options = {"tol": 1e-6, "max_iter": DEFAULT_MAX_ITER, "algorithm": "auto"}
        small, large = Sweep([null, alternative], rows, monitor, rng, **options).run(_STARTS, _bic)
        return 0.0 if large.degenerate else max(
            2 * (large.log_likelihood - small.log_likelihood), 0
        ), small

    statistic, fitted = gain(data, first)
    is_missing, copies, lengths = np.isnan(data.x), unit_counts(data).astype(int), None
    if data.lengths is None:
        is_missing = is_missing.repeat(copies, axis=0)
    else:
        parts, lengths = np.split(is_missing, data.ends[:-1]), data.lengths.repeat(copies)
        is_missing = np.vstack([parts[i] for i in np.arange(len(parts)).repeat(copies)])

    def replicate(rng: np.random.Generator) -> float:
        sizes = [len(is_missing)] if lengths is None else lengths.tolist()
        drawn = np.vstack([fitted.sample(n, seed=rng) for n in sizes])
        rows = read(np.where(is_missing, np.nan, drawn), lengths=lengths)
        return gain(dataclasses.replace(rows, dtype=data.dtype, names=data.names), rng)[0]

    replicates = np.array([replicate(others[0]), *parallel_map(replicate, others[1:])])
    return RatioTest(
        statistic, float(1 + (replicates >= statistic).sum()) / (n_boot + 1), replicates
    )


def _bic(fit: Fit) -> float:
    return fit.bic
