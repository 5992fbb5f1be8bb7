"""Tell from a traced log-density whether it is a sum with one term for each column.

If so, parameters of different columns do not interact, and the Hessian costs one product for each
name rather than one for each entry. Any operation that is not listed here counts against it.
"""

import enum
from typing import Any

import jax
from jax.extend import core

from jaxem.core.model import Params

_ENTRY_BY_ENTRY = {
    *("abs", "acos", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("bessel_i0e", "bessel_i1e", "broadcast_in_dim", "clamp", "convert_element_type", "copy"),
    *("cos", "cosh", "digamma", "div", "eq", "erf", "erfc", "exp", "expm1", "floor", "ge", "gt"),
    *("integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max", "min"),
    *("mul", "ne", "neg", "not", "or", "pow", "reduce_sum", "reshape", "rsqrt", "select_n", "sign"),
    *("sin", "sinh", "sqrt", "square", "squeeze", "stop_gradient", "sub", "tan", "tanh"),
    "transpose",
}
_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "reduce_sum", "reshape"}
_LINEAR |= {"broadcast_in_dim", "squeeze", "transpose"}
_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call"}


class _Form(enum.Enum):
    """How a value depends on θ."""

    CONSTANT = "not at all"
    CELLS = "entry j only on column j's parameters"
    SUM = "as a sum of such entries"
    MIXED = "in any other way"


def is_separable(family: Any, params: Params, x: Any) -> bool:
    """Whether `family.log_prob` separates, given the shapes of one component's θ and of one row."""
    if family.shift_invariant or not all(c.is_elementwise for c in family.constraints.values()):
        return False
    if any(value.shape != x.shape for value in params.values()):
        return False
    jaxpr = jax.make_jaxpr(family.log_prob)(params, x).jaxpr
    forms = _follow(jaxpr, [*[_Form.CELLS] * len(params), _Form.CONSTANT], x.size)
    return x.size == 1 or forms == [_Form.SUM]


def _follow(jaxpr: Any, inputs: list[_Form], n_columns: int) -> list[_Form]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def form(atom: Any) -> _Form:
        return _Form.CONSTANT if isinstance(atom, core.Literal) else known.get(atom, _Form.CONSTANT)

    for eqn in jaxpr.eqns:
        forms = [form(atom) for atom in eqn.invars]
        if eqn.primitive.name in _CALLS:
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            found = _follow(getattr(inner, "jaxpr", inner), forms, n_columns)
        else:
            found = [_after(eqn.primitive.name, forms, v.aval, n_columns) for v in eqn.outvars]
        known.update(zip(eqn.outvars, found, strict=True))
    return [form(atom) for atom in jaxpr.outvars]


def _after(name: str, forms: list[_Form], result: Any, n_columns: int) -> _Form:
    varying = set(forms) - {_Form.CONSTANT}
    if not varying:
        return _Form.CONSTANT
    size = getattr(result, "size", None)
    if varying == {_Form.CELLS} and name in _ENTRY_BY_ENTRY and size == n_columns:
        return _Form.CELLS
    if varying == {_Form.CELLS} and name == "reduce_sum" and size == 1:
        return _Form.SUM
    is_scaled = (name == "mul" and _Form.CONSTANT in forms) or (
        name == "div" and forms[1] == _Form.CONSTANT
    )
    is_sum = varying == {_Form.SUM} and size == 1 and (name in _LINEAR or is_scaled)
    return _Form.SUM if is_sum else _Form.MIXED
