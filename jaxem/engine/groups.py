"""Many fits under `vmap`, taken a few at a time.

`vmap` makes every fit take as many steps as the slowest, on arrays that outgrow the cache. On a
CPU, small groups in turn waste less of both.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

_NUMBERS_IN_GROUP = 2**13


def in_groups(function: Callable[..., Any], size: int, *args: Any) -> Any:
    """`function(*args)`, which holds `size` numbers at a time, and which `vmap` takes in groups."""
    if jax.default_backend() != "cpu":
        return function(*args)
    # Traced now, since a later `vmap` may be outside the caller's precision settings.
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

    def one(consts: list[Any], *leaves: Any) -> list[Any]:
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *leaves)

    grouped = custom_vmap(one)

    @grouped.def_vmap
    def many(n: int, is_mapped: Any, *inputs: Any) -> tuple[list[Any], list[bool]]:
        leaves, structure = jax.tree.flatten(inputs)
        mapped = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(is_mapped)) if flag}

        def of_own(own: dict[int, Any]) -> list[Any]:
            return one(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | own).values()))

        def of_group(places: Any) -> list[Any]:
            return jax.vmap(of_own)({i: jnp.asarray(a)[places] for i, a in mapped.items()})

        # The last group is filled up with copies, since a remainder would be compiled apart.
        n_groups = max(-(-n // max(_NUMBERS_IN_GROUP // size, 1)), 1)
        places = np.arange(n + -n % n_groups).clip(max=n - 1).reshape(n_groups, -1)
        results = [lax.collapse(a, 0, 2)[:n] for a in lax.map(of_group, places)]
        return results, [True] * len(results)

    results = grouped(closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
