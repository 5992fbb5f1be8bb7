"""The evidence lower bound, for any q."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.core.batch import Batch, as_batch
from jaxem.core.convert import aligned
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.posteriors import Categorical, Posterior
from jaxem.core.precision import cast_floats, keeps_precision, wide
from jaxem.core.reading import read
from jaxem.core.sequences import join
from jaxem.core.summary import summarise_traced
from jaxem.engine.loop import check_model_type


class Bound(NamedTuple):
    """objective = value + gap, and value = expected_log_joint + T·entropy + log_prior.

    All are weighted totals over the rows.

    Attributes:
        value: The bound.
        expected_log_joint: E_q[log p(X, Z | θ)].
        entropy: H(q).
        log_prior: log p(θ).
        gap: T·KL(q ‖ posterior), which is 0 after an E-step.
        objective: What EM maximises.
    """

    value: Any
    expected_log_joint: Any
    entropy: Any
    log_prior: Any
    gap: Any
    objective: Any

    def __float__(self) -> float:
        return float(self.value)


@keeps_precision
def elbo(
    model: LatentVariableModel,
    params: Params,
    data: Any,
    q: Any = None,
    *,
    weights: Any = None,
    lengths: Any = None,
) -> Bound:
    """Split the objective at `params` into the bound that `q` gives and the gap that it leaves.

    Args:
        model: Any model.
        params: θ.
        data: Rows by columns, or one column.
        q: A `Posterior`, such as an E-step's at another θ, or N×K probabilities. By default, the
            E-step's at `params`.
        weights: How many times each row counts, or for a model of sequences each sequence.
        lengths: The length of each sequence; or give a list of arrays as the data.
    """
    check_model_type(model)
    if not isinstance(data, Batch):
        data, lengths = join(model, data, lengths)
    data, names = aligned(model, data)
    batch = as_batch(data, weights, lengths=lengths)
    if isinstance(batch.centred, jax.core.Tracer) or batch is data:
        summary = summarise_traced(*cast_floats((batch.x, batch.weights), wide()))
    else:
        summary = read(data, weights=weights, lengths=lengths).summary._replace(names=names)
    model = model.adapt(summary)
    # In float32 an offset would cost digits that the gap needs.
    batch = cast_floats(batch, wide())
    posterior = model.e_step(params, batch)
    q = posterior if q is None else _read_q(q, posterior)

    def total(terms: Any) -> Any:
        return jnp.where(batch.weights > 0, batch.weights * terms, 0).sum()

    joint, entropy = total(model.expected_log_joint(params, batch, q)), total(q.entropy())
    log_prior = jnp.asarray(model.log_prior(params))
    value = joint + model.temperature * entropy + log_prior
    objective = total(posterior.log_evidence) + log_prior
    return Bound(value, joint, entropy, log_prior, objective - value, objective)


def _read_q(q: Any, posterior: Any) -> Posterior:
    if isinstance(q, Posterior):
        return cast_floats(q, wide())
    q = jnp.asarray(q, wide())
    if q.shape != posterior.probs.shape:
        raise ValueError(f"q must have shape {posterior.probs.shape}, not {q.shape}")
    if not isinstance(q, jax.core.Tracer):
        is_valid = (np.asarray(q) >= 0).all(axis=1) & np.isclose(q.sum(axis=1), 1, atol=1e-4)
        if not is_valid.all():
            raise ValueError(
                f"row {is_valid.argmin()} of q is not a set of probabilities summing to 1"
            )
    return Categorical.from_probs(q)
