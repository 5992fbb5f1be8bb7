"""Optional libraries, and the error that says how to get them."""

import importlib.util


def require(module: str, extra: str) -> None:
    """Raise an ImportError that names the extra, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(
            f"this part of jaxem needs {module}; install it with: pip install 'jaxem[{extra}]'",
            name=module,
        )
