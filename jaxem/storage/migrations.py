"""How a file of each earlier format version becomes one of the next."""

from collections.abc import Callable
from typing import Any

from jaxem.core.archive import Archive
from jaxem.core.encoding import walk

Migration = Callable[[Archive], None]

MIGRATIONS: dict[int, Migration] = {}
"""For each version but the newest, a function that changes its content and arrays in place."""


def upgrade(found: Archive, version: int) -> None:
    """Bring what a file holds up to `version`."""
    for old in range(found.version, version):
        MIGRATIONS[old](found)


def attributes_in(found: Archive, name: str) -> list[dict[str, Any]]:
    """The attributes of every object of a built-in class, or of a user's subclass, to change."""
    objects = walk(list(found.content["fields"].values()))
    return [
        node["attributes"]
        for node in objects
        if name in (node.get("class"), *node.get("bases", ()))
    ]
