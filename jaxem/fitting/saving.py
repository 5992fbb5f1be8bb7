"""Write a fit to a file. `jaxem.storage`, which knows the models, reads it back."""

import dataclasses
import importlib.metadata
import re
from typing import Any

import numpy as np

from jaxem.core import archive
from jaxem.core.encoding import Node, Place, encode, name_of, path_of, walk
from jaxem.core.family import Family
from jaxem.core.module import Module
from jaxem.core.names import categories_of

KIND = "fit"
VERSION = 1
"""Raise this, and add a migration, whenever a saved attribute changes its name or its meaning."""

_WITNESSES = 8


def save(density: Any, path: archive.PathLike) -> None:
    """Write a `Density` or a `Fit`."""
    arrays: dict[str, np.ndarray] = {}

    def array(value: np.ndarray, place: Place) -> Node:
        name = "/".join(re.sub(r"[^\w-]", "_", str(key), flags=re.ASCII)[:40] for key in place)
        while name in arrays:
            name += f"~{len(arrays)}"
        arrays[name] = value
        return {"array": name, "dtype": value.dtype.name, "shape": list(value.shape)}

    def other(value: Any, place: Place) -> Node:
        if place[0] != "model":
            raise TypeError(
                f"{path_of(place)} is a {type(value).__name__}, which cannot be saved; keep "
                "parameters as arrays in dictionaries, tuples, named tuples or dataclasses"
            )
        return {"given": name_of(value)}

    state = density._saved()
    state |= {
        "names": density.names and tuple(density.names),
        "categories": dict(categories_of(density.names)),
        "dtype": np.dtype(density.dtype).name,
    }
    content = {name: encode(value, array, other, (name,)) for name, value in state.items()}
    if needs_code([content["model"], content["params"]]):
        content["witness"] = encode(_witness(density), array, other, ("witness",))
    about = {"class": density._SAVED_AS, "release": _release()}
    archive.write(path, KIND, VERSION, {**about, "fields": content}, arrays)


def needs_code(node: Node) -> list[str]:
    """The names of the classes and functions in a tree that only the user can supply."""
    found = (part.get("own", part.get("given")) for part in walk(node))
    return list(dict.fromkeys(name for name in found if name is not None))


def fields_of(density: Any) -> dict[str, Any]:
    """The public fields of a `Density` or a `Fit`, as they are saved and pickled."""
    names = (field.name for field in dataclasses.fields(density) if field.name[0] != "_")
    found = {name: getattr(density, name) for name in names}
    return found | {"model": without_optimizers(density.model)}


def without_optimizers(value: Any) -> Any:
    """An optax optimiser is made of closures, and plays no part once the fit is done."""
    if type(value) is tuple:
        parts = tuple(map(without_optimizers, value))
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not isinstance(value, Module):
        return value
    own = vars(value)
    new = {name: without_optimizers(part) for name, part in own.items()}
    new |= {"optimizer": None} if isinstance(value, Family) and "optimizer" in own else {}
    changes = {name: part for name, part in new.items() if part is not own[name]}
    return value.replace(**changes) if changes else value


def _witness(density: Any) -> dict[str, np.ndarray] | None:
    """Made-up rows and their log density, by which `load` tells if the user's code has changed."""
    rng, shape = np.random.default_rng(0), (_WITNESSES, density.n_columns)
    for draw in (
        lambda: density.sample(_WITNESSES, seed=0),
        lambda: density.origin + rng.uniform(0.1, 0.9, shape),
        lambda: rng.integers(2, size=shape),
        lambda: np.ones(shape),
    ):
        try:
            rows = np.asarray(draw(), np.float64)
            values = density._log_prob_of_codes(rows)
        except Exception:  # The user's code may refuse these rows in any way; the fit is sound.
            continue
        if np.isfinite(values).any():
            return {"rows": rows, "log_prob": values}
    return None


def _release() -> str | None:
    try:
        return importlib.metadata.version("jaxem")
    except importlib.metadata.PackageNotFoundError:
        return None
