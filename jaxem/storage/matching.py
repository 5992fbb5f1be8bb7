"""The model that a caller passes to `load`: its classes, and whether it is the one in the file."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxem.core.data import Dataset
from jaxem.core.encoding import Node, Place, digest, encode, name_of, path_of
from jaxem.core.model import LatentVariableModel
from jaxem.core.names import Names
from jaxem.core.precision import allow_float64
from jaxem.fitting.saving import without_optimizers
from jaxem.storage.decoding import classes_in

_MADE_UP_ROWS = 61


class Template:
    """The caller's model, which may not have been adapted to any data.

    Adapting it to made-up rows shows which attributes come from the data, and starting it on them
    shows which classes hold its parameters. Its code may refuse such rows, and then shows nothing.
    """

    def __init__(self, model: LatentVariableModel, n_columns: int, names: Names) -> None:
        self.model = without_optimizers(model)
        self._shape, self._names = (_MADE_UP_ROWS, n_columns), names

    def find(self, name: str) -> type | None:
        """The class of this name among those that the model uses."""
        for source in ("model", "_adapted", "_params"):
            if kind := classes_in(getattr(self, source)).get(name):
                return kind
        return None

    def differences(self, saved: LatentVariableModel) -> Iterator[str]:
        """Where the settings differ from a saved model's."""
        trees = (encode(model, digest, _by_name) for model in (saved, self.model, self._adapted))
        return _differences(("model",), *trees)

    @functools.cached_property
    def _data(self) -> Dataset:
        x = np.random.default_rng(0).uniform(0.1, 0.9, self._shape)
        return Dataset(x, x.dtype, n_given=len(x), names=self._names, largest=0.9)

    @functools.cached_property
    def _adapted(self) -> LatentVariableModel:
        try:
            with allow_float64():
                return self.model.adapt(self._data.summary)
        except Exception:
            return self.model

    @functools.cached_property
    def _params(self) -> Any:
        try:
            with allow_float64():
                return self._adapted.first_start(self._data, np.random.default_rng(0)).params
        except Exception:
            return getattr(self.model, "constraints", None)


def _by_name(value: Any, place: Place) -> Node:
    return {"given": name_of(value)}


def _differences(place: Place, saved: Node, given: Node, adapted: Node) -> Iterator[str]:
    if saved == given:
        return
    (form, ours), (other, theirs), (later, after) = map(_opened, (saved, given, adapted))
    if form is not None and form == other:
        for key in {**theirs, **ours}:
            # Adapting may or may not flip a private switch, depending on the data.
            if not (
                str(key).startswith("_") and isinstance(ours.get(key), bool) and "class" in saved
            ):
                parts = (tree.get(key) for tree in (ours, theirs, after))
                yield from _differences((*place, key), *parts)
    elif (given == adapted if other is None else other == later) and _plain(saved) != _plain(given):
        yield f"{path_of(place)} is {_shown(saved)} in the file, but {_shown(given)} here"


def _opened(node: Node) -> tuple[Any, dict[Any, Node]]:
    """What two nodes must share to be compared part by part, and the parts."""
    match node:
        case [*items] | {"list": [*items]}:
            return len(items), dict(enumerate(items))
        case {"dict": items}:
            return "dict", items
        case {"attributes": items}:
            return (node.get("class"), node.get("own")), items
    return None, {}


def _plain(node: Node) -> Node:
    return node["value"] if isinstance(node, dict) and "scalar" in node else node


def _shown(node: Node) -> str:
    match _plain(node):
        case {"member": name} | {"class": name} | {"own": name} | {"given": name}:
            return f"{name!r:.60}"
        case {"shape": shape, "sha256": mark}:
            return f"an array of shape {tuple(shape)} (digest {mark[:6]})"
    return f"{_plain(node)!r:.60}"
