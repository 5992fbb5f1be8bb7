"""Rows that stay where they are, in a file or behind a function, and are read on each pass."""

import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem.core import frames, sequences
from jaxem.core.convert import Names, to_matrix

CHUNK_CELLS = 2**22
"""How much is read at a time. An array that is no larger is simply loaded."""

MOST_CELLS_LOADED = 2**31

_FOLD = 509


def is_on_device(data: Any) -> bool:
    """Whether the data is an array in an accelerator's memory."""
    is_array = isinstance(data, jax.Array) and not isinstance(data, jax.core.Tracer)
    return is_array and all(device.platform != "cpu" for device in data.devices())


def is_lazy(data: Any) -> bool:
    """Whether the data is a function of batches, or a large array that slices lazily."""
    if isinstance(data, np.ndarray | jax.Array) and not isinstance(data, np.memmap):
        return False
    if frames.is_frame(data) or hasattr(type(data), "toarray"):
        return False
    if hasattr(data, "shape") and hasattr(data, "__getitem__"):
        return len(data.shape) <= 2 and math.prod(data.shape) > CHUNK_CELLS
    return callable(data)


class Source:
    """A matrix that can be read again and again, and that is checked to be the same each time.

    Args:
        data: What `is_lazy` accepts. A function is called for one pass here, to count its rows.
        model: If it is sequential, each of a function's batches is one or more sequences.
        names_of: Gives the names under which to read every batch, from the first.

    Attributes:
        lengths: Those of the sequences that a function's batches held.
        marks: A checksum of each chunk.
    """

    def __init__(self, data: Any, model: Any, names_of: Callable[[Any], Names]) -> None:
        self._data, self._model, self._names_of = data, model, names_of
        self._kept: np.ndarray | None = None
        self._wanted, self._held = np.empty(0, int), np.empty(0)
        self.names: Names = None
        self.lengths: list[int] = []
        self.marks: list[int] = []
        self.is_ordered_only = not hasattr(data, "shape")
        self.dtype = np.dtype(bool)
        if self.is_ordered_only:
            self.shape, n_rows = (0, 0), 0
            for chunk in self._chunks():
                n_rows, self.dtype = n_rows + len(chunk), np.result_type(self.dtype, chunk.dtype)
            self.shape = (n_rows, self.shape[1])
        else:
            first, self.names = to_matrix(data[:1])
            self.shape, self.dtype = (data.shape[0], first.shape[1]), first.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        """The number of cells."""
        return self.shape[0] * self.shape[1]

    def only(self, rows: np.ndarray) -> "Source":
        """Just these rows, still unread."""
        part = copy.copy(self)
        part._kept, part.shape = rows, (len(rows), self.shape[1])
        return part

    def remember(self, rows: np.ndarray) -> None:
        """Keep these sorted rows from the next pass, so that taking them needs no pass."""
        self._wanted = rows

    def runs(self, edges: Iterable[int]) -> Iterator[np.ndarray]:
        """One pass, as the rows between each edge and the next."""
        return _recut(self._pass(), (b - a for a, b in itertools.pairwise(edges)))

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Load some rows: a slice, or positions."""
        is_slice = isinstance(rows, slice)
        rows = range(len(self))[rows] if is_slice else rows
        if len(rows) * self.shape[1] > MOST_CELLS_LOADED:
            raise ValueError(
                f"this needs {len(rows):,} rows of {self.shape[1]} columns in memory at once, over "
                f"the limit of {MOST_CELLS_LOADED:,} cells; use a sample of the rows"
            )
        if is_slice and self._kept is None and not self.is_ordered_only:
            return to_matrix(self._data[rows.start : rows.stop : rows.step])[0]
        rows = np.asarray(rows)
        if isinstance(self._data, np.memmap):
            return to_matrix(self._data[rows if self._kept is None else self._kept[rows]])[0]
        if len(self._held) and np.isin(rows, self._wanted).all():
            return self._held[self._wanted.searchsorted(rows)]
        distinct, back = np.unique(rows, return_inverse=True)
        return np.concatenate(list(_among(self._pass(), distinct)))[back]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _pass(self) -> Iterator[np.ndarray]:
        chunks = self._chunks() if self._kept is None else _among(self._chunks(), self._kept)
        if len(self._held) == len(self._wanted):
            yield from chunks
            return
        held, (ours, theirs) = [], itertools.tee(chunks)
        for part, chunk in zip(_among(ours, self._wanted), theirs, strict=True):
            held.append(part)
            yield chunk
        self._held = np.concatenate(held)

    def _chunks(self) -> Iterator[np.ndarray]:
        """All the rows, each chunk compared with its first reading."""
        n_rows = 0
        for i, chunk in enumerate(
            self._from_function() if self.is_ordered_only else self._sliced()
        ):
            mark = checksum(chunk)
            if i == len(self.marks) and not (self.is_ordered_only and len(self)):
                self.marks.append(mark)
            if self.marks[i : i + 1] != [mark]:
                raise _changed(f"rows {n_rows:,} to {n_rows + len(chunk) - 1:,} differ")
            n_rows += len(chunk)
            yield chunk
        if len(self.marks) != (i + 1 if n_rows else 0):
            raise _changed(f"it now ends after {n_rows:,} rows")

    def _sliced(self) -> Iterator[np.ndarray]:
        step = chunk_rows(self.shape[1])
        for start in range(0, self._data.shape[0], step):
            yield to_matrix(self._data[start : start + step])[0]

    def _from_function(self) -> Iterator[np.ndarray]:
        batches = self._batches()
        if (first := next(batches, None)) is not None:
            step = chunk_rows(first.shape[1])
            yield from _recut(itertools.chain([first], batches), itertools.repeat(step))

    def _batches(self) -> Iterator[np.ndarray]:
        given, is_first_pass = self._data(), not len(self)
        if hasattr(given, "shape") or not isinstance(given, Iterable):
            raise TypeError(
                f"the function must return an iterator of batches, not {type(given).__name__}"
            )
        for i, batch in enumerate(given):
            try:
                batch, lengths = sequences.join(self._model, batch, None)
                self.names = self.names if self.shape[1] else self._names_of(batch)
                x = to_matrix(batch, self.names)[0]
            except (TypeError, ValueError) as error:
                raise type(error)(f"in batch {i}, {error}") from None
            if x.size == 0:
                continue
            self.shape = (len(self), self.shape[1] or x.shape[1])
            if x.shape[1] != self.shape[1]:
                raise ValueError(
                    f"batch {i} has {x.shape[1]} columns, but the first had {self.shape[1]}"
                )
            if is_first_pass and lengths is not None:
                self.lengths += sequences.read_lengths(lengths, len(x)).tolist()
            yield x.copy()  # The function may fill the same buffer again.


def chunk_rows(n_columns: int) -> int:
    """The rows read at a time: a power of two, so that a pass's pieces lie within chunks."""
    return 1 << (max(CHUNK_CELLS // n_columns, 1).bit_length() - 1)


def checksum(x: np.ndarray) -> int:
    """A mark of the cells and their order. Adding them up in columns first is faster than a CRC."""
    raw = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    # Changes of sign can cancel in the sums, so the last cells go in as they are.
    folded = 8 * _FOLD * max(len(raw) // (8 * _FOLD) - 1, 0)
    sums = raw[:folded].view(np.uint64).reshape(-1, _FOLD).sum(axis=0)
    return zlib.crc32(raw[folded:].data, zlib.crc32(sums.data, len(x)))


def _changed(how: str) -> ValueError:
    return ValueError(
        f"the data changed between passes: {how}. A file must not be written during a fit, and a "
        "function must return a fresh iterator of the same rows, unshuffled, on every call"
    )


def _among(chunks: Iterable[np.ndarray], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Each chunk's share of some sorted rows."""
    start = 0
    for chunk in chunks:
        first, last = rows.searchsorted([start, start + len(chunk)])
        yield chunk[rows[first:last] - start]
        start += len(chunk)


def _recut(parts: Iterable[np.ndarray], sizes: Iterator[int]) -> Iterator[np.ndarray]:
    """The same rows in arrays of these sizes, and then any that are left."""
    waiting: list[np.ndarray] = []
    room = next(sizes)
    for part in parts:
        while len(part) >= room > 0:
            yield np.concatenate([*waiting, part[:room]]) if waiting else part[:room]
            part, waiting, room = part[room:], [], next(sizes, 0)
        if len(part):
            waiting.append(part)
            room -= len(part)
    if waiting:
        yield np.concatenate(waiting)
