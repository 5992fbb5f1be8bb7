"""Host threads. A compiled loop runs on one core, so using them all is up to the host."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from jaxem.core.precision import allow_float64

T = TypeVar("T")
R = TypeVar("R")

_local = threading.local()


def n_workers() -> int:
    """How many threads this caller may use: one on an accelerator, or if it is itself a worker."""
    if getattr(_local, "is_worker", False) or jax.default_backend() != "cpu":
        return 1
    return _n_cores()


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order. An error or Ctrl-C drops the items not yet begun."""
    if len(items) < 2 or n_workers() == 1:
        return [function(item) for item in items]

    def work(item: T) -> R:
        _local.is_worker = True
        with allow_float64():
            return function(item)

    return list(_pool().map(work, items))


@functools.cache
def _n_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_n_cores(), thread_name_prefix="jaxem")
