"""Reading saved fits."""

from jaxem.storage.loading import load

__all__ = ["load"]
