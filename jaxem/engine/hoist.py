"""Move work that does not depend on the block out of the loop over blocks.

A model's E-step factorises its covariances where the textbook does, and XLA's CPU backend would
repeat that for every block. Splitting the traced function spares every model a cache of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Cheaper to redo than to read back from memory, because XLA fuses them into their users.
_REDONE = ("broadcast_in_dim", "iota")


def hoist(function: Callable[[Any], Any], example: Any) -> tuple[Callable[[Any], Any], Any]:
    """Run the part of `function` that ignores its one scalar argument, now.

    Returns:
        The rest of the function, and the shapes of its result.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = closed.jaxpr
    varying, before, inside = set(jaxpr.invars), [], []
    for eqn in jaxpr.eqns:
        if eqn.effects or not varying.isdisjoint(_variables(eqn.invars)):
            varying.update(eqn.outvars)
            inside.append(eqn)
        else:
            before.append(eqn)
            if eqn.primitive.name in _REDONE:
                inside.append(eqn)
    made = {*jaxpr.invars, *(v for eqn in inside for v in eqn.outvars)}
    used = _variables([*(v for eqn in inside for v in eqn.invars), *jaxpr.outvars])
    carried = list(dict.fromkeys(v for v in used if v not in made))

    def part(constvars: Any, values: Any, invars: Any, outvars: Any, eqns: Any) -> Any:
        info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        piece = core.Jaxpr(constvars, invars, outvars, eqns, jaxpr.effects, info)
        return lambda *args: jax.core.eval_jaxpr(piece, values, *args)

    values = part(jaxpr.constvars, closed.consts, [], carried, before)()
    # The E-step and the statistics often repeat a step. Given one value, XLA does the rest once.
    number = _value_numbers(before)
    first: dict[Any, Any] = {}
    values = [first.setdefault(number.get(v, v), a) for v, a in zip(carried, values, strict=True)]
    rest = part(carried, values, jaxpr.invars, jaxpr.outvars, inside)
    return lambda i: jax.tree.unflatten(jax.tree.structure(shapes), rest(i)), shapes


def _value_numbers(eqns: list[Any]) -> dict[Any, Any]:
    """Name each result so that the same operation on the same inputs gets the same name."""
    number: dict[Any, Any] = {}
    seen: dict[Any, int] = {}
    for eqn in eqns:
        inputs = tuple(
            (v.aval, np.asarray(v.val).tobytes())
            if isinstance(v, core.Literal)
            else number.get(v, v)
            for v in eqn.invars
        )
        name = seen.setdefault((eqn.primitive, inputs, *eqn.params.items()), len(seen))
        number |= {v: (name, place) for place, v in enumerate(eqn.outvars)}
    return number


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
