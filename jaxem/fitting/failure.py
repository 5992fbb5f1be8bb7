"""The error for a path that failed the check."""

from collections.abc import Callable

import jax
import numpy as np

from jaxem.engine.diagnosis import diagnose
from jaxem.engine.driver import Path
from jaxem.engine.mapping import Flat, map_rows
from jaxem.engine.verdict import Status
from jaxem.fitting.contest import Contest
from jaxem.fitting.density import modes
from jaxem.fitting.errors import MonotonicityError
from jaxem.fitting.result import Fit


def explain(contest: Contest, path: Path, fit_at: Callable[[Contest, Path], Fit]) -> Exception:
    """What went wrong and in which step, with the last good fit, which `fit_at` makes."""
    before, after, iteration = (
        path.objective,
        path.scalars.rejected,
        int(path.scalars.n_iter) + 1,
    )
    if iteration == 0:
        return bad_start(contest, path)
    if path.status == Status.DECREASED:
        culprit, why = diagnose(contest.driver, path)
        what = f"fell by {before - after:.6g}, from {before!r} to {after!r}"
    else:
        is_sane = all(np.isfinite(a).all() for a in jax.tree.leaves(path.state.probe))
        culprit, what = "E-step" if is_sane else "M-step", f"went from {before!r} to {after!r}"
        why = "The M-step gave parameters that are not finite."
        if is_sane:
            why = (
                "The E-step's evidence is not finite at the M-step's parameters. They may be "
                "outside their range, or a component may have collapsed."
            )
    fit = fit_at(contest, path)
    message = f"At iteration {iteration} the objective {what}. {why} The last good fit is in .fit."
    return MonotonicityError(message, iteration, before, after, fit, culprit)


def bad_start(contest: Contest, path: Path) -> ValueError:
    """The error for a start whose objective is not finite."""
    driver, where = contest.driver, "a parameter or its prior is not finite"
    args = jax.device_get((driver.model, path.state.probe))
    for rows in contest.data.pieces():
        evidence = map_rows(modes, Flat.of(args), rows, driver.origin, driver.width)[1]
        if not np.isfinite(evidence).all():
            row = int(np.isfinite(evidence).argmin())
            where = f"row {rows.row_numbers[row]} has log-likelihood {evidence[row]}"
            break
    return ValueError(
        f"the objective is not finite at the start: {where}; check that the data lies in the "
        "model's support, and that the start's parameters are valid"
    )
