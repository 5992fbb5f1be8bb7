"""Two precisions: rows are processed in the data's, while θ and sums over rows are wide."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

ROWS_IN_A_SUM = 2**12
"""A CPU adds a product's terms in turn, so a much longer float32 sum loses digits."""


def wide() -> np.dtype:
    """float64 where JAX currently allows it, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@contextlib.contextmanager
def allow_float64() -> Iterator[None]:
    """A context, local to the thread, in which JAX keeps float64 if the device has it."""
    with jax.enable_x64(jax.default_backend() != "tpu"), usual_promotion():
        yield


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """NumPy's rules for mixing types and ranks, whatever the caller asks of its own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def cast_floats(tree: Any, dtype: Any) -> Any:
    """`tree` with its floating-point leaves in `dtype`."""
    return jax.tree.map(
        lambda a: jnp.asarray(a, dtype) if jnp.issubdtype(jnp.result_type(a), jnp.floating) else a,
        tree,
    )


def keeps_precision(function: F) -> F:
    """Called by hand, `function` keeps float64 and returns NumPy arrays.

    JAX would otherwise truncate to float32. Under a transformation, or with float64 already
    enabled, the call is left alone.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if wide() == np.float64 or _is_tracing((args, kwargs)):
            with usual_promotion():
                return function(*args, **kwargs)
        with allow_float64():
            return jax.device_get(function(*args, **kwargs))

    return cast(F, wrapper)


def _is_tracing(arguments: Any) -> bool:
    # Under `jit` even an operation on constants returns a tracer.
    leaves = [*jax.tree.leaves(arguments), jnp.negative(0)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
