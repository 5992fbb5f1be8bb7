"""Models and parameters as plain JSON, the same in every process, with their arrays set apart."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxem.core.module import Module

Node = Any
"""JSON. docs/saving.md lists its forms."""

Place = tuple[Any, ...]
"""The attribute names, keys and positions that lead to a value."""

Encoder = Callable[[Any, Place], Node]

_DEEPEST = 48


def is_built_in(kind: type) -> bool:
    """Whether jaxem itself defines the class."""
    return kind.__module__.split(".")[0] == "jaxem"


def is_array(value: Any) -> bool:
    """Whether the value is an array of real numbers or booleans."""
    is_ours = isinstance(value, np.ndarray | jax.Array) and isinstance(value.dtype, np.dtype)
    return is_ours and value.dtype.kind in "biuf"


def attributes_of(value: Any) -> dict[str, Any] | None:
    """What a module, a named tuple or a dataclass consists of; None for anything else."""
    if isinstance(value, Module):
        return value._attributes()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def name_of(value: Any) -> str:
    """A function's or class's own name, or else its type's. The module is left out: it may move."""
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def encode(value: Any, array: Encoder, other: Encoder, place: Place = ()) -> Node:
    """`value` as JSON, in which `array` stands in for arrays and `other` for what is not data."""

    def inner(part: Any, key: Any) -> Node:
        return encode(part, array, other, (*place, key))

    kind = type(value)
    if len(place) > _DEEPEST:
        return other(value, place)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, np.str_):
        return str(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return {"scalar": value.dtype.name, "value": inner(value.item(), "value")}
    if is_array(value):
        return array(np.asarray(value), place)
    if kind is tuple or kind is list:
        items = [inner(item, i) for i, item in enumerate(value)]
        return items if kind is tuple else {"list": items}
    if kind is dict and all(type(key) is str for key in value):
        return {"dict": {key: inner(item, key) for key, item in value.items()}}
    if kind is dict:
        return {"pairs": [inner(pair, i) for i, pair in enumerate(value.items())]}
    whose = "class" if is_built_in(kind) else "own"
    if isinstance(value, enum.Enum):
        return {whose: kind.__name__, "member": value.name}
    if (parts := attributes_of(value)) is not None:
        node: Node = {whose: kind.__name__}
        if bases := [base.__name__ for base in kind.__mro__[1:] if is_built_in(base)]:
            node["bases"] = bases
        return node | {"attributes": {name: inner(part, name) for name, part in parts.items()}}
    return other(value, place)


def walk(node: Node) -> Iterator[dict[str, Node]]:
    """Every form in a tree that is a JSON object, outermost first."""
    if isinstance(node, dict):
        yield node
        node = next(
            (node[key] for key in ("attributes", "dict", "list", "pairs") if key in node), []
        )
    for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from walk(part)


def path_of(place: Place) -> str:
    """A place, as messages write it."""
    return ".".join(map(str, place))


def description(value: Any) -> Node:
    """JSON that tells one model, or any tree of settings and arrays, from another.

    An array appears as a digest. A function appears as its name, its constants and the values
    that it has captured, so `optax.adam(0.1)` differs from `optax.adam(0.2)`. Code does not appear.
    """
    open_now: list[int] = []

    def other(thing: Any, place: Place) -> Node:
        if id(thing) in open_now or len(place) > _DEEPEST:
            return {"given": name_of(thing)}
        open_now.append(id(thing))
        state = encode(_state(thing), digest, other, (*place, "state"))
        open_now.pop()
        return {"given": name_of(thing), "state": state}

    return encode(value, digest, other)


def fingerprint(value: Any) -> str:
    """The SHA-256 of the `description`, in hexadecimal."""
    return hashlib.sha256(json.dumps(description(value), sort_keys=True).encode()).hexdigest()


def digest(array: np.ndarray, place: Place) -> Node:
    """An array's type, shape and SHA-256."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    mark = hashlib.sha256(flat.view(np.uint8).data).hexdigest()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "sha256": mark}


def _state(thing: Any) -> Any:
    """What sets an object apart from others of its name, without any address in memory."""
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if inspect.ismethod(thing):
        return thing.__self__
    if inspect.isfunction(thing):
        constants = [c for c in thing.__code__.co_consts if isinstance(c, int | float)]
        captured = inspect.getclosurevars(thing).nonlocals
        return constants, thing.__defaults__, thing.__kwdefaults__, dict(captured)
    if isinstance(thing, set | frozenset):
        return sorted(map(fingerprint, thing))
    if isinstance(thing, jax.Array) and not isinstance(thing.dtype, np.dtype):
        return jax.random.key_data(thing)
    if isinstance(thing, np.ndarray | np.generic | jax.Array):
        return str(np.asarray(thing).tolist())
    if isinstance(thing, np.dtype | range | slice | bytes | complex | str | int | float):
        return repr(thing)
    for plain in (dict, tuple, list):
        if isinstance(thing, plain):
            return plain(thing)
    if inspect.isclass(thing) or inspect.ismodule(thing) or hasattr(thing, "__name__"):
        return None
    return dict(getattr(thing, "__dict__", {}))
