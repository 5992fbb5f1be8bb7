"""The state of a long fit, kept on disk so that the fit can resume."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxem.core import archive, source
from jaxem.core.data import Dataset
from jaxem.core.encoding import fingerprint
from jaxem.core.model import Params
from jaxem.engine import hosts
from jaxem.engine.driver import Path
from jaxem.engine.iteration import State
from jaxem.engine.verdict import Settings, Status

VERSION = 1

_KIND = "checkpoint"
_STAGES = ("entered", "latest")
_MARKS = {"model": "another model", "data": "other data", "start": "another init, seed or n_init"}


class Checkpoint:
    """The paths that entered a fit's last stage, and how far each has got.

    Used as a context, it is also written when the fit ends, whether by Ctrl-C or otherwise.

    Args:
        file: Where it is kept. Of several processes, all read it and the first writes it.
        every: The seconds between writes.
        model, data, start: What an existing file must have come from.
    """

    def __init__(
        self, file: Any, every: float, model: Any, data: Dataset, start: Any, mesh: Mesh | None
    ) -> None:
        self.file, self.every = os.fspath(file), every
        marks = {"model": model, "data": _data_mark(data, mesh), "start": start}
        self._marks = {name: fingerprint(value) for name, value in marks.items()}
        self._is_writer = not hosts.spans_hosts(mesh) or jax.process_index() == 0
        self._entered: list[Path] = []
        self._latest: list[Path] = []
        self._settings: list[float] = []
        self._lock, self._due = threading.Lock(), np.inf
        with hosts.together(mesh):
            self._saved = self._read() if os.path.exists(self.file) else None
            if self._is_writer and not os.access(os.path.dirname(self.file) or ".", os.W_OK):
                raise ValueError(f"the folder of checkpoint {self.file!r} is missing or read-only")
        if hosts.spans_hosts(mesh):
            hosts.agree("its checkpoint, which all must be able to read", self._saved)

    @property
    def can_resume(self) -> bool:
        """Whether an earlier run left a file."""
        return self._saved is not None

    def begin(self, paths: Sequence[Path], settings: Settings) -> None:
        """Start keeping these paths."""
        self._entered, self._latest = list(paths), list(paths)
        self._settings = _stopping_rule(settings)
        self._write()

    def resume(self, like: Params, settings: Settings) -> list[Path]:
        """The paths as they entered, with θ structured as `like`. `latest` gives their progress."""
        assert self._saved is not None
        content, arrays = self._saved.content, self._saved.arrays
        template = dict.fromkeys(State._fields, like) | {"trail": 0, "packed": 0, "history": 0}

        def path(prefix: str) -> Path:
            found: dict[str, Any] = {}
            for field, tree in template.items():
                leaves, structure = jax.tree.flatten(tree)
                saved = [arrays[f"{prefix}/{field}/{i}"] for i in range(len(leaves))]
                found[field] = jax.tree.unflatten(structure, saved)
            history = tuple(found.pop("history").tolist())
            return Path(State(**found), history)

        try:
            numbers = range(content["n_paths"])
            self._entered, self._latest = ([path(f"{s}/{i}") for i in numbers] for s in _STAGES)
            is_same_rule = content["settings"] == _stopping_rule(settings)
        except (KeyError, TypeError, ValueError) as error:
            raise archive.damaged(self.file, repr(error)) from None
        self._settings, self._due = _stopping_rule(settings), time.monotonic() + self.every
        for i, found in enumerate(self._latest):
            has_stopped = found.status in (Status.CONVERGED, Status.MAX_ITER)
            if has_stopped and not is_same_rule and found.scalars.n_iter < settings.max_iter:
                self._latest[i] = found.resumed()
        return list(self._entered)

    def latest(self, entered: Path) -> Path:
        """How far a path has got."""
        return self._latest[self._entered.index(entered)]

    def record(self, entered: Path, now: Path) -> None:
        """Note a path's progress, and write the file if that is due."""
        self._latest[self._entered.index(entered)] = now
        if time.monotonic() >= self._due:
            self._write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._entered:
            self._write()

    def _read(self) -> archive.Archive:
        saved = archive.read(self.file, _KIND, VERSION)
        for name, other in _MARKS.items():
            if saved.content.get(name) != self._marks[name]:
                raise ValueError(
                    f"checkpoint {self.file!r} is from {other}; delete it or name another file"
                )
        return saved

    def _write(self) -> None:
        with self._lock:
            arrays = {
                f"{stage}/{number}/{field}/{i}": np.asarray(leaf)
                for stage, paths in zip(_STAGES, (self._entered, self._latest), strict=True)
                for number, path in enumerate(list(paths))
                for field, tree in {
                    **path.state._asdict(),
                    "history": np.array(path.history),
                }.items()
                for i, leaf in enumerate(jax.tree.leaves(tree))
            }
            content = {**self._marks, "n_paths": len(self._entered), "settings": self._settings}
            if self._is_writer:
                archive.write(self.file, _KIND, VERSION, content, arrays)
            self._due = time.monotonic() + self.every


def _stopping_rule(settings: Settings) -> list[float]:
    return [float(settings.tol), float(settings.exhaustive), float(settings.max_iter)]


def _data_mark(data: Dataset, mesh: Mesh | None) -> Any:
    if isinstance(data.x, source.Source):
        marks = data.x.marks
    else:
        step = source.chunk_rows(data.n_columns)
        marks = [source.checksum(data.x[i : i + step]) for i in range(0, len(data), step)]
    own = (marks, data.dtype.name, data.index, data.weights, data.labels, data.lengths)
    if not hosts.spans_hosts(mesh):
        return own
    return hosts.gathered(np.frombuffer(bytes.fromhex(fingerprint(own)), np.uint8))
