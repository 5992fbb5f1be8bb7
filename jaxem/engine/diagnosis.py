"""After a fall, find the half of EM that is at fault.

With F(q, θ) = Q(q, θ) + T·H(q), an iteration keeps the objective L from falling because

    L(θ) = F(q, θ) ≤ F(q, θ') ≤ L(θ').

The equality and the last step hold if the E-step is right, and the middle one if the M-step is.
"""

from typing import Any

import jax

from jaxem.core.batch import Batch
from jaxem.core.model import LatentVariableModel, Params
from jaxem.engine.driver import Driver, Path
from jaxem.engine.reduction import compiled


def diagnose(driver: Driver, path: Path) -> tuple[str, str]:
    """The step at fault ("E-step" or "M-step"), and the evidence in words."""
    pair = (path.state.params, path.state.probe)
    gap, rise = (float(total) for total in driver.total(_bound_terms, *pair))
    rise += float(compiled(_prior_rise)(driver.model, *pair))
    allowance = max(path.scalars.level.allowance, path.scalars.measured)
    loose = f"the bound is not tight (objective - bound = {gap:.6g}), so q is not the posterior"
    fall = path.objective - path.scalars.rejected
    if rise < -min(allowance, fall / 2) and (abs(gap) <= allowance or rise < -fall / 2):
        also = f" Besides, {loose}." if abs(gap) > allowance else ""
        return "M-step", f"The M-step is at fault: it lowered Q by {-rise:.6g}.{also}"
    if abs(gap) > allowance:
        return "E-step", f"The E-step is at fault: {loose}."
    return "E-step", (
        "The E-step is at fault: the bound is not tight, since the previous q gives a higher "
        "bound at the new parameters than their own q does. So q is not the posterior."
    )


def _bound_terms(model: LatentVariableModel, old: Params, new: Params, batch: Batch) -> Any:
    q = model.infer(old, batch)
    before, after = (model.expected_log_joint(params, batch, q) for params in (old, new))
    gap = q.log_evidence - before - model.temperature * q.entropy()
    return jax.tree.map(lambda terms: (batch.weights * terms).sum(), (gap, after - before))


def _prior_rise(model: LatentVariableModel, old: Params, new: Params) -> Any:
    return model.log_prior(new) - model.log_prior(old)
