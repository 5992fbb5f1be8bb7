"""The objective's first two derivatives with respect to every entry of θ, in one pass.

The entries are treated as if they were all free. `tangents` then says how they can really move.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxem.analysis.resampling import unit_counts
from jaxem.core.batch import Batch
from jaxem.core.model import LatentVariableModel, Params
from jaxem.engine.driver import Driver
from jaxem.engine.implicit import log_prior
from jaxem.engine.reduction import compiled


class Information(NamedTuple):
    """Totals over the rows, for P entries. All but `scatter` include the prior.

    Attributes:
        gradient: The objective's gradient.
        observed: Minus its Hessian.
        complete: Minus the Hessian of Q, which is what observing Z too would give.
        scatter: Σ w·ssᵀ over the scores s of the rows, or of whole sequences, about their mean.
        pull: The root of Σ w·s² for each entry. Times a move, it is a size that has no units.
    """

    gradient: np.ndarray
    observed: np.ndarray
    complete: np.ndarray
    scatter: np.ndarray
    pull: np.ndarray

    def along(self, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The complete information along each column, and what it would be if nothing cancelled."""
        size = np.abs(((self.complete @ basis) * basis).sum(axis=0))
        return size, ((np.abs(self.complete) @ np.abs(basis)) * np.abs(basis)).sum(axis=0)


def information(driver: Driver, params: Params, basis: np.ndarray | None = None) -> Information:
    """Differentiate the objective block by block: along the columns of `basis`, or each entry."""
    size = sum(map(np.size, jax.tree.leaves(params)))
    basis = np.eye(size) if basis is None else basis
    sums = jax.device_get(driver.total(_of_rows, params, basis.T))
    score, observed, complete, squares, products = sums
    of_prior = compiled(_of_prior, brief=True)
    slope, curvature = jax.device_get(of_prior(driver.model, params, basis.T))
    found = Information(
        gradient=score + slope @ basis,
        observed=-(observed + curvature) @ basis,
        complete=-(complete + curvature) @ basis,
        scatter=products - np.outer(score, score) / unit_counts(driver.data).sum(),
        pull=squares,
    )
    if not all(np.isfinite(part).all() for part in found):
        raise ValueError(
            f"the objective of {driver.model!r} has no finite second derivative at the fit; use "
            "method='bootstrap'"
        )
    return found._replace(pull=np.sqrt(found.pull))


def restricted(driver: Driver, params: Params, info: Information, basis: np.ndarray) -> Information:
    """The information along the columns of `basis`.

    Where entries are nearly collinear, as an intercept and the slope of a far-off covariate are,
    BᵀHB cancels most of its digits. A second pass along B itself cancels half as many.
    """
    size, uncancelled = info.along(basis)
    if (size < 1e-3 * uncancelled).any():
        return information(driver, params, basis)
    matrices = info.observed, info.complete, info.scatter
    observed, complete, scatter = (basis.T @ matrix @ basis for matrix in matrices)
    pull = np.sqrt(np.abs(np.diag(scatter)))
    return Information(info.gradient @ basis, observed, complete, scatter, pull)


def _of_rows(
    model: LatentVariableModel, params: Params, directions: Array, batch: Batch
) -> tuple[Array, ...]:
    theta, unravel = ravel_pytree(params)
    q, w = model.infer(params, batch), batch.weights

    def evidence(theta: Array) -> tuple[Array, Array]:
        rows = model.infer(unravel(theta), batch).log_evidence
        return w @ rows, rows

    def slopes(theta: Array) -> tuple[Array, Array, Array]:
        observed, rows = jax.grad(evidence, has_aux=True)(theta)
        complete = jax.grad(lambda t: w @ model.expected_log_joint(unravel(t), batch, q))(theta)
        return observed, complete, rows

    observed, complete, scores = jax.lax.map(jax.linearize(slopes, theta)[1], directions)
    sums = (scores @ w, observed, complete, scores**2 @ w)
    if batch.is_first is not None:  # Only whole sequences are independent.
        unit = jnp.cumsum(batch.is_first) - 1
        scores = jax.ops.segment_sum(scores.T, unit, len(w)).T
        w = jax.ops.segment_sum(w * batch.is_first, unit, len(w))
    return *sums, (scores * w[None]) @ scores.T


def _of_prior(model: LatentVariableModel, params: Params, directions: Array) -> tuple[Array, Any]:
    theta, unravel = ravel_pytree(params)
    slope, product = jax.linearize(jax.grad(lambda t: log_prior(model, unravel(t))), theta)
    return slope, jax.lax.map(product, directions)
