"""What a fit raises and warns of."""

from typing import Any


class MonotonicityError(RuntimeError):
    """The objective fell by more than rounding can explain, or stopped being finite.

    Attributes:
        iteration: The iteration that failed, counted from 1.
        before: The objective before it.
        after: The objective after it.
        fit: The last good `Fit`.
        culprit: "E-step" or "M-step".
    """

    def __init__(
        self, message: str, iteration: int, before: float, after: float, fit: Any, culprit: str
    ) -> None:
        super().__init__(message, iteration, before, after, fit, culprit)
        self.iteration, self.before, self.after = iteration, before, after
        self.fit, self.culprit = fit, culprit

    def __str__(self) -> str:
        return str(self.args[0])


class ConvergenceWarning(UserWarning):
    """The fit ran out of iterations."""


class DegenerateFitWarning(UserWarning):
    """No start led to a sound fit, so the result has a collapsed or empty component."""
