"""Rows of which every cell is missing, kept from families that know nothing of NaN."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxem.core.batch import Batch


def with_stand_ins(
    batch: Batch, centre: Any, handles_missing: bool
) -> tuple[Batch, Bool[Array, " row"]]:
    """The batch with a stand-in for each row of only NaN, and which rows need none.

    Weight 0 does not mask NaN, so the stand-in is an observed row, or failing that the `centre`.
    """
    x = batch.centred
    is_seen = jnp.ones(len(x), bool)
    if batch.missing >= x.shape[1]:
        is_seen = batch.observed.any(axis=1)
        usual = batch.shift(batch.origin + 1 if centre is None else centre)
        usual = jnp.where(is_seen.any(), x[is_seen.argmax()], usual)
        x = jnp.where(is_seen[:, None], x, usual[None])
    missing = min(batch.missing, x.shape[1] - 1) * handles_missing
    return batch.replace(centred=x, missing=missing), is_seen
