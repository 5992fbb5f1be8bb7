"""Rebuild models and parameters from JSON. A file chooses among classes; it can supply none."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxem.core.encoding import Node, Place, attributes_of, name_of, path_of
from jaxem.core.module import Module
from jaxem.storage.table import BUILT_IN

_SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bhilqBHILQefd"}


class Unavailable(Exception):
    """The file needs a class or a function that is neither built in nor in the caller's model."""

    def __init__(self, name: Any, place: Place, is_built_in: bool = False) -> None:
        super().__init__(f"{path_of(place)} is {name!r:.60} in the file")
        self.is_built_in = is_built_in


@dataclasses.dataclass
class Decoder:
    """The inverse of `encode`.

    Attributes:
        arrays: The file's.
        find: Gives the class of this name that the caller's model uses, or None.
    """

    arrays: Mapping[str, np.ndarray]
    find: Callable[[str], type | None]

    def decode(self, node: Node, place: Place, given: Any = None) -> Any:
        """The value at a place, where the caller's model has `given`."""

        def inner(part: Node, key: Any) -> Any:
            return self.decode(part, (*place, key), _part(given, key))

        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return tuple(inner(item, i) for i, item in enumerate(node))
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"scalar": str(dtype), "value": value}:
                return _SCALARS[dtype](inner(value, "value"))
            case {"array": str(name), "dtype": dtype, "shape": shape}:
                array = self.arrays[name]
                if [array.dtype.name, list(array.shape)] != [dtype, shape]:
                    raise ValueError(f"{name!r} is {array.dtype} {array.shape}, not as declared")
                return array
            case {"list": list(items)}:
                return [inner(item, i) for i, item in enumerate(items)]
            case {"dict": dict(items)}:
                return {key: inner(item, key) for key, item in items.items()}
            case {"pairs": list(pairs)}:
                theirs = tuple(given.items()) if isinstance(given, dict) else None
                return dict(self.decode(pairs, place, theirs))
            case {"given": str(name)}:
                if given is None or name_of(given) != name:
                    raise Unavailable(name, place)
                return given
            case {"member": str(member)}:
                kind: Any = self._class(node, place, given)
                if issubclass(kind, enum.Enum):
                    return kind[member]
            case {"attributes": dict(parts)}:
                kind = self._class(node, place, given)
                return _build(kind, {name: inner(part, name) for name, part in parts.items()})
        raise ValueError(f"{path_of(place)} has an unknown form")

    def _class(self, node: Node, place: Place, given: Any) -> type:
        name = node["class"] if "class" in node else node["own"]
        if "class" in node and name in BUILT_IN:
            return BUILT_IN[name]
        is_in_place = given is not None and type(given).__name__ == name
        if (kind := type(given) if is_in_place else self.find(name)) is None:
            raise Unavailable(name, place, "class" in node)
        return kind


def classes_in(value: Any) -> dict[str, type]:
    """The classes of the modules, named tuples, dataclasses and enumerations in a tree."""
    found: dict[str, type] = {}
    seen, waiting = set(), [value]
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        if (parts := attributes_of(one)) is not None or isinstance(one, enum.Enum):
            found[type(one).__name__] = type(one)
        parts = one if isinstance(one, dict) else parts
        waiting += parts.values() if parts else one if isinstance(one, tuple | list) else ()
    return found


def _part(given: Any, key: Any) -> Any:
    if isinstance(key, int):
        return given[key] if isinstance(given, tuple | list) and key < len(given) else None
    return (given if isinstance(given, dict) else attributes_of(given) or {}).get(key)


def _build(kind: Any, attributes: dict[str, Any]) -> Any:
    """An object with these attributes. Its constructor does not run."""
    if issubclass(kind, Module):
        module = object.__new__(kind)
        vars(module).update(attributes)
        module._seal()
        return module
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [attributes[name] for name in getattr(kind, "_fields")])  # noqa: B009
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, attributes[field.name])
    return record
