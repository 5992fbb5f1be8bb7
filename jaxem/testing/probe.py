"""Look for a better θ one coordinate at a time, trusting neither the M-step nor derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxem.core.constraints import from_free, real, to_free
from jaxem.core.model import LatentVariableModel, Params
from jaxem.engine.reduction import jit

_MOST_PER_PARAMETER = 8
_STEPS = np.outer([-1, 1], 5.0 ** np.arange(-12, 1)).ravel()


def best_move(
    model: LatentVariableModel, params: Params, value: Callable[[Params], Any], seed: int
) -> tuple[float, str]:
    """The most that moving one free coordinate adds to `value`, and that parameter's name."""
    constraints = model.constraints_of(params) or jax.tree.map(lambda _: real(), params)
    free = jax.eval_shape(lambda params: to_free(constraints, params), params)
    rng, places, names, start = np.random.default_rng(seed), [], [], 0
    for path, leaf in jax.tree_util.tree_leaves_with_path(free):
        chosen = start + rng.permutation(leaf.size)[:_MOST_PER_PARAMETER]
        places += chosen.tolist()
        names += [jax.tree_util.keystr(path, simple=True, separator=".") or "θ"] * len(chosen)
        start += leaf.size
    if not places:
        return 0.0, ""

    def survey(params: Params, moves: tuple[Any, Any]) -> Any:
        flat, unravel = ravel_pytree(to_free(constraints, params))

        def at(move: tuple[Any, Any]) -> Any:
            place, step = move
            moved = flat.at[place].add(step * jnp.clip(jnp.abs(flat[place]), 1, 1e300))
            return value(model.project(from_free(constraints, unravel(moved), params)))

        return jax.lax.map(at, moves)

    steps = np.r_[0, _STEPS]
    moves = (np.repeat(places, len(steps)), np.tile(steps, len(places)))
    values = np.asarray(jit(survey, brief=True)(params, moves)).reshape(len(places), -1)
    values = np.where(np.isfinite(values), values, values[:, :1])
    gains = (values - values[:, :1]).max(axis=1)
    return float(gains.max()), names[int(gains.argmax())]
