"""Where a parameter may lie. Each has one value per column unless it is given a shape."""

from jaxem.core.constraints import (
    Constraint,
    held,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)

__all__ = [
    "Constraint",
    "held",
    "positive",
    "positive_definite",
    "real",
    "simplex",
    "unit_interval",
]
