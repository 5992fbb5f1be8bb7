"""Immutable objects that pass through `jit` with no registration or decorator."""

import inspect
import types
from abc import ABCMeta
from typing import Any, Self

import jax
import numpy as np


class _Sealing(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*args, **kwargs)
        instance._seal()
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        """That of `__init__`, for `help` and notebooks, which would show that of `__call__`."""
        return inspect.signature(types.MethodType(cls.__init__, cls))  # type: ignore[misc]


class Module(metaclass=_Sealing):
    """A pytree of whatever attributes `__init__` sets.

    Floats, arrays and other modules are traced, so changing one compiles nothing. Integers,
    strings, booleans and functions are static, so they may set shapes and choose branches.
    """

    _traced: tuple[str, ...]

    fitted_names: Any = None
    """The names of the columns that a fit's model saw. They are no part of the pytree, so new names
    compile nothing."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed. `__init__` does not run again."""
        copy = object.__new__(type(self))
        kept = (name for name in getattr(self, "_traced", ()) if name not in changes)
        traced = sorted([*kept, *(name for name, value in changes.items() if _is_traced(value))])
        vars(copy).update(vars(self), **changes, _traced=tuple(traced))
        return copy

    def __setattr__(self, name: str, value: Any) -> None:
        if "_traced" in vars(self):
            raise AttributeError(
                f"{type(self).__name__} is immutable; use .replace({name}=...) for a changed copy"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        public = (f"{k}={v!r}" for k, v in self._attributes().items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(public)})"

    def _attributes(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_traced", "fitted_names")}

    def _seal(self) -> None:
        # Decided once: JAX rebuilds pytrees around placeholders, which must not change sides.
        vars(self)["_traced"] = tuple(sorted(k for k, v in vars(self).items() if _is_traced(v)))

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        attributes, traced = vars(self), self._traced
        left_out = (*traced, "fitted_names")
        static = tuple(item for item in attributes.items() if item[0] not in left_out)
        return [attributes[name] for name in traced], static

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        instance = object.__new__(cls)
        vars(instance).update(static)
        vars(instance).update(zip(instance._traced, children, strict=True))
        return instance


def _is_traced(value: Any) -> bool:
    if value is None or isinstance(value, (int, str)):
        return False
    kinds = (float, np.floating, np.ndarray, Module, jax.Array)
    if isinstance(value, kinds):
        return True
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, Module))
    return bool(leaves) and all(isinstance(leaf, kinds) for leaf in leaves)
