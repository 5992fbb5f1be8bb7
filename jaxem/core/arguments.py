"""Checks on scalar arguments."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


def whole_number(name: str, value: Any, lowest: int = 1) -> int:
    """`value` as an int, if it is one and is at least `lowest`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value}")
    return int(value)


def number(name: str, value: Any, lowest: float = 0.0, *, strict: bool = False) -> Any:
    """`value` as a finite float from `lowest` up (above it, if `strict`). A tracer passes."""
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (np.isfinite(value) and (value > lowest if strict else value >= lowest)):
        bound = "above" if strict else "at least"
        raise ValueError(f"{name} must be finite and {bound} {lowest:g}, not {value}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, if it is among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value
