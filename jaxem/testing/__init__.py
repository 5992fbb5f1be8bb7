"""Conformance checks for authors of models and families."""

from jaxem.testing.checks import ModelCheckError, check_model

__all__ = ["ModelCheckError", "check_model"]
