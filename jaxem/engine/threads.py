"""Host threads. A compiled loop runs on one core, so using them all is up to the host."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxem.core.precision import allow_float64

T = TypeVar("T")
R = TypeVar("R")

_local = threading.local()
_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


def n_workers() -> int:
    """How many threads this caller may use: one on an accelerator, or if it is itself a worker."""
    if getattr(_local, "is_worker", False) or jax.default_backend() != "cpu":
        return 1
    return _n_cores()


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order. An error or Ctrl-C drops the items not yet begun.

    The caller works too, which saves waking it.
    """
    n_helpers = len(items) > 1 and min(n_workers(), len(items)) - 1
    if n_helpers < 1:
        return [function(item) for item in items]
    waiting = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(items)

    def work() -> None:
        _local.is_worker = True
        try:
            with allow_float64():
                while (job := _next(waiting)) is not None:
                    results[job[0]] = function(job[1])
        finally:
            waiting.clear()
            _local.is_worker = False

    helpers = [_pool().submit(work) for _ in range(n_helpers)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def stream_map(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`function` of each item, in order, with only a few items alive at a time.

    The caller's own thread reads the next items while the workers compute.
    """
    if getattr(_local, "is_worker", False):
        yield from map(function, items)
        return

    def work(item: T) -> R:
        _local.is_worker = True
        with allow_float64():
            return function(item)

    running: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            running.append(_pool().submit(work, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def _next(waiting: collections.deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


@contextlib.contextmanager
def own_the_cores(is_brief: bool = False) -> Iterator[None]:
    """Allow float64, and hold BLAS to one thread until the last such context ends.

    After one small factorisation, OpenBLAS's idle threads spin on the cores that a pass needs.
    Work that `is_brief` would gain less than the change costs.
    """
    if is_brief:
        with allow_float64(), _without_mesh():
            yield
        return
    with _blas_lock:
        _blas_limits.append(None if _blas_limits else _blas().limit(limits=1, user_api="blas"))
    try:
        with allow_float64(), _without_mesh():
            yield
    finally:
        with _blas_lock:
            if (limit := _blas_limits.pop()) is not None:
                limit.restore_original_limits()


def _without_mesh() -> Any:
    """A caller's `jax.set_mesh` would spread every small program over its devices."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (JAX takes its LAPACK from SciPy.)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@functools.cache
def _n_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_n_cores(), thread_name_prefix="jaxem")
