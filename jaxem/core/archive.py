"""One file of named arrays and a JSON header: a ZIP of .npy members, as `numpy.load` reads."""

import contextlib
import json
import math
import os
import secrets
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxem.core.encoding import description, fingerprint

__all__ = ["Archive", "ArchiveError", "description", "fingerprint", "read", "write"]

MAX_BYTES = 8 << 30
"""The default limit on a file's size, and on the size of what it holds."""

MAX_HEADER_BYTES = 32 << 20
MAX_INFLATION_BYTES = 64 << 20
"""How much larger than the file its contents may be. jaxem itself compresses nothing."""

_HEADER = "jaxem.json"
_CHUNK = 1 << 22
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, KeyError, OverflowError, SyntaxError, tokenize.TokenError),
)

PathLike = str | os.PathLike[str]


class ArchiveError(ValueError):
    """A file that is truncated, corrupt, foreign, too large or too new."""


class Archive(NamedTuple):
    """What a file holds, and the format version in which it was written."""

    version: int
    content: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write(
    path: PathLike, kind: str, version: int, content: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """Write the whole file, or leave `path` as it was. Equal arguments give equal bytes.

    Args:
        path: Where to write.
        kind: What the file holds, as a noun, such as "fit".
        version: The version of that kind's format.
        content: Plain JSON, so with no NaN or infinity.
        arrays: Arrays of real numbers or booleans.
    """
    header = {"format": "jaxem", "kind": kind, "version": version, "arrays": list(arrays)}
    text = json.dumps({**header, "content": content}, allow_nan=False).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"this {kind} has {len(text):,} bytes of names and settings, over the limit of "
            f"{MAX_HEADER_BYTES:,}; use fewer or shorter names and categories"
        )
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as bundle:
        bundle.writestr(_entry(_HEADER), text)
        for name, value in arrays.items():
            if (array := np.asarray(value)).dtype.kind not in "biuf":
                raise TypeError(f"array {name!r} is {array.dtype}; only real numbers can be saved")
            with bundle.open(_entry(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)


def read(path: PathLike, kind: str, newest: int, max_bytes: int = MAX_BYTES) -> Archive:
    """Read a file of this kind, in a version up to `newest`. Sizes are checked before any is used.

    Raises:
        ArchiveError: The file is truncated, corrupt, foreign, too large or too new.
    """
    name = repr(os.fspath(path))
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        _check_size(name, size, max_bytes)
        start = file.read(4)
        if not b"PK\x03\x04".startswith(start):
            raise ArchiveError(f"{name} is not a jaxem file: it starts with {start!r}")
        try:
            with zipfile.ZipFile(file) as bundle:
                _check_members(name, bundle, size, max_bytes)
                header = _header(name, bundle, kind, newest)
                arrays = {a: _array(bundle, f"{a}.npy") for a in dict.fromkeys(header["arrays"])}
        except ArchiveError:
            raise
        except _DAMAGE as error:
            why = error if zipfile.is_zipfile(file) else f"it stops short after {size:,} bytes"
            raise damaged(path, why) from None
    return Archive(header["version"], header["content"], arrays)


def damaged(path: PathLike, why: Any) -> ArchiveError:
    """The error for a file whose contents make no sense."""
    return ArchiveError(
        f"{os.fspath(path)!r} is truncated or corrupt ({str(why)[:200]}); copy or save it again"
    )


@contextlib.contextmanager
def _replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, and its permissions, once it is on the disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)!r} is not an ordinary file; give a file's name")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(target.parent)!r}; create it first")
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        raise PermissionError(f"{os.fspath(path)!r} or its folder is read-only; save elsewhere")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    draft = target.with_name(f".jaxem-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb", opener=lambda p, flags: os.open(p, flags, mode or 0o666)) as file:
            if mode is not None:
                draft.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    return entry


def _check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ArchiveError(
            f"{name} is too large: {size:,} bytes, over the limit of {max_bytes:,}; if you trust "
            "it and have the memory, raise max_bytes"
        )


def _check_members(name: str, bundle: zipfile.ZipFile, size: int, max_bytes: int) -> None:
    if _HEADER not in bundle.namelist():
        raise ArchiveError(f"{name} is not a jaxem file: it is a ZIP with no {_HEADER}")
    total = sum(entry.file_size for entry in bundle.infolist())
    if total > size + MAX_INFLATION_BYTES:
        raise ArchiveError(
            f"{name} is too large: its {size:,} bytes unpack to {total:,}; if you trust it, zip "
            "it again without compression"
        )
    _check_size(name, total, max_bytes)
    if bundle.getinfo(_HEADER).file_size > MAX_HEADER_BYTES:
        raise ArchiveError(f"{name} is too large: its header is over {MAX_HEADER_BYTES:,} bytes")
    for entry in bundle.infolist():
        # The other methods cannot be stopped at the size that a member declares.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{entry.filename!r} has compression method {entry.compress_type}")


def _header(name: str, bundle: zipfile.ZipFile, kind: str, newest: int) -> dict[str, Any]:
    with bundle.open(_HEADER) as member:
        header = json.loads(member.read(bundle.getinfo(_HEADER).file_size))
    if not isinstance(header, dict) or header.get("format") != "jaxem":
        raise ArchiveError(f"{name} is not a jaxem file: its header is another program's")
    if header.get("kind") != kind:
        raise ArchiveError(f"{name} holds a jaxem {header.get('kind')!r:.40}, not a {kind!r}")
    if type(version := header.get("version")) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > newest:
        raise ArchiveError(
            f"{name} is in format version {version}, from a newer jaxem; this one reads up to "
            f"version {newest}, so upgrade it"
        )
    if not isinstance(header.get("content"), dict):
        raise ValueError("its header has no content")
    return header


def _array(bundle: zipfile.ZipFile, name: str) -> np.ndarray:
    with bundle.open(name) as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError(f"{name!r} is not in version 1.0 of NumPy's format")
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in "biuf":
            raise ValueError(f"{name!r} holds {dtype}, not real numbers")
        claimed = math.prod(shape) * dtype.itemsize
        if claimed != (held := bundle.getinfo(name).file_size - member.tell()):
            raise ValueError(f"{name!r} claims {claimed:,} bytes and holds {held:,}")
        raw = np.empty(held, np.uint8)
        for start in range(0, held, _CHUNK):
            piece = raw[start : start + _CHUNK]
            if len(chunk := member.read(len(piece))) < len(piece):
                raise EOFError(f"{name!r} ends early")
            piece[:] = np.frombuffer(chunk, np.uint8)
    array = raw.view(dtype).reshape(shape, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)
