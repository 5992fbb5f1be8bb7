"""The progress bar, and the signal that stops worker threads after Ctrl-C."""

import threading
import time
from typing import Any, Self

DELAY = 2.0
"""Seconds of work before the bar appears, counted from the first pass, which compiles."""


class Monitor:
    """Counts passes from any thread. Once it is closed, counting raises, which ends a worker."""

    def __init__(self, title: str, show: bool) -> None:
        self.title = title
        self._due = None if show else float("inf")
        self._bar: Any = None
        self._n_passes = 0
        self._closed = False
        self._lock = threading.Lock()

    def count(self, n_passes: int, objective: float) -> None:
        """Report some more passes over the data."""
        with self._lock:
            if self._closed:
                raise KeyboardInterrupt
            self._n_passes += n_passes
            self._due = self._due or time.monotonic() + DELAY
            if self._bar is None and time.monotonic() >= self._due:
                from tqdm import tqdm

                self._bar = tqdm(
                    desc=self.title, unit=" passes", initial=self._n_passes, leave=False, miniters=1
                )
            if self._bar is not None:
                self._bar.set_postfix_str(f"objective {objective:.8g}", refresh=False)
                self._bar.update(self._n_passes - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._closed = True
            if self._bar is not None:
                self._bar.close()
