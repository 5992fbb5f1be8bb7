"""Keep a rare, costly branch rare under `vmap`, which would otherwise always take it."""

from typing import Any

from jax.custom_batching import custom_vmap
from jaxtyping import Array, Shaped


@custom_vmap
def worst(need: Shaped[Array, ""]) -> Shaped[Array, ""]:
    """The flag or branch number `need`; under `vmap`, the largest in the batch, for all of it.

    So a later branch must be right wherever an earlier one is.
    """
    return need


@worst.def_vmap
def _in_batch(n: int, is_mapped: Any, needs: Shaped[Array, " batch"]) -> tuple[Array, bool]:
    return worst(needs.max(initial=0)), False
