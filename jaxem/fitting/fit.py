"""`fit`: validate, seed, restart, run, and raise."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxem.core.arguments import number, one_of, whole_number
from jaxem.core.convert import to_matrix
from jaxem.core.frames import is_frame
from jaxem.core.model import LatentVariableModel
from jaxem.engine import hosts
from jaxem.engine.loop import check_model_type, make_settings
from jaxem.engine.monitor import Monitor
from jaxem.engine.shards import read_mesh
from jaxem.engine.threads import own_the_cores
from jaxem.engine.verdict import Status
from jaxem.fitting.checkpoint import Checkpoint
from jaxem.fitting.density import Density
from jaxem.fitting.errors import ConvergenceWarning, DegenerateFitWarning
from jaxem.fitting.inputs import DEFAULT_MAX_ITER, prepare, read_init
from jaxem.fitting.job import Job
from jaxem.fitting.online_fit import OnlineJob
from jaxem.fitting.result import Fit


def fit(
    model: LatentVariableModel,
    data: Any,
    *,
    weights: Any = None,
    labels: Any = None,
    lengths: Any = None,
    init: Any = None,
    n_init: int | None = None,
    seed: Any = 0,
    tol: float | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    algorithm: str = "auto",
    anneal: Sequence[float] = (),
    batch_size: int | None = None,
    held_out: Any = None,
    dtype: Any = None,
    mesh: Mesh | None = None,
    checkpoint: Any = None,
    checkpoint_every: float = 60.0,
    progress: bool = True,
    warn: bool = True,
) -> Fit:
    """Fit a model by EM, checking at every iteration that the objective did not fall.

    Args:
        model: Any `LatentVariableModel`.
        data: Rows by columns, as an array or a data frame. A 1-D array is one column, and NaN is
            a missing cell. A `numpy.memmap`, an HDF5 or Zarr array, or a function that returns a
            fresh iterator of batches is streamed.
        weights: How many times each row counts.
        labels: Each row's known component, or -1 where it is unknown.
        lengths: For a model of sequences, the length of each; or give a list of arrays as the
            data. There is then one weight for each sequence.
        init: The only start: parameters, an earlier fit, one label per row, or K×D centres.
        n_init: The number of starts. By default it adapts to the data and to what they find.
        seed: Anything that `numpy.random.default_rng` takes. The same seed gives the same fit.
        tol: The gain in the objective, per unit of weight, that may be left. By default 1e-9, and
            hard EM runs until no label changes. With 0, only θ standing still stops the fit early.
        max_iter: The most iterations for any one start.
        algorithm: "em", "squarem" or "auto", which is SQUAREM wherever EM is slow; or "online",
            which steps after each batch and is not monotone. It also takes an iterator of batches;
            its `max_iter` counts passes, and its `tol`, by default 5e-3, bounds the gain of one.
        anneal: Temperatures to pass through, from one start, before the model's own.
        batch_size: The rows in each step of online EM.
        held_out: Rows on which online EM reports the likelihood, which saves it a pass.
        dtype: float32 or float64. By default the data's own, with integers as float64.
        mesh: A one-axis mesh whose devices share the rows. If it spans processes, each passes its
            own rows.
        checkpoint: A file in which to keep the fit's state. If it exists, the fit resumes from it.
        checkpoint_every: The seconds between writes.
        progress: Whether work of more than two seconds shows a progress bar.
        warn: Whether to warn of an unfinished or degenerate fit. `status` and `flaws` tell anyway.

    Raises:
        MonotonicityError: The objective fell, or stopped being finite.
        ValueError: The data or an argument is unusable.
    """
    check_model_type(model)
    n_init = None if n_init is None else whole_number("n_init", n_init)
    per_row = {"weights": weights, "labels": labels, "lengths": lengths}
    if one_of("algorithm", algorithm, ("auto", "em", "squarem", "online")) == "online":
        for name, value in {"anneal": len(anneal), "mesh": mesh, "checkpoint": checkpoint}.items():
            if value:
                raise ValueError(f"{name} does not go with algorithm='online'; leave one out")
        with own_the_cores(), Monitor(type(model).__name__, progress) as monitor:
            online = OnlineJob(
                model, monitor, init, n_init, seed, tol, max_iter, batch_size, held_out
            )
            result = online.fit(data, dtype, **per_row)
        if warn:
            warn_about(result)
        return result
    if batch_size is not None or held_out is not None:
        raise ValueError(f"batch_size and held_out need algorithm='online', not {algorithm!r}")
    settings = make_settings(model, tol, max_iter, algorithm)
    anneal = [number("each temperature in anneal", t, strict=True) for t in anneal]
    if anneal and "temperature" not in vars(model):
        raise ValueError(f"anneal needs a model with a temperature, and {model!r} has none")
    names = init.names if isinstance(init, Density) else None
    mesh, every = read_mesh(mesh), number("checkpoint_every", checkpoint_every)
    with own_the_cores(), Monitor(type(model).__name__, progress) as monitor, ExitStack() as stack:
        rows = prepare([model], data, dtype=dtype, names=names, mesh=mesh, **per_row)
        if hosts.spans_hosts(mesh):
            hosts.agree("its model or settings", (model, settings, init is None, anneal))
        kept = None
        if checkpoint is not None:
            begun = (
                _plain(init),
                n_init,
                seed if np.isscalar(seed) else None,
                anneal,
            )
            kept = stack.enter_context(Checkpoint(checkpoint, every, model, rows, begun, mesh))
        job = Job(model, rows, settings, monitor, seed, mesh=mesh, checkpoint=kept)
        if kept is not None and kept.can_resume:
            result = job.resume()
        elif init is not None:
            result = job.from_start(read_init(job, init), anneal)
        else:
            result = job.from_start(job.first_start(), anneal) if anneal else job.search(n_init)
    if warn:
        warn_about(result)
    return result


def _plain(init: Any) -> Any:
    """The numbers that an `init` holds."""
    init = init.params if isinstance(init, Density) else init
    return to_matrix(init)[0] if is_frame(init) else init


def warn_about(result: Fit) -> None:
    """Warn, at the caller's caller, of a fit that is unfinished or degenerate."""
    if result.status == Status.MAX_ITER:
        message = f"{result.model!r} did not converge in {result.n_iter} iterations; raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if result.degenerate:
        message = (
            f"{result.model!r} found only a degenerate fit: {'; '.join(result.flaws)}. Try fewer "
            "components, a simpler covariance or a prior, and look for outliers"
        )
        warnings.warn(message, DegenerateFitWarning, stacklevel=3)
