"""Users' code that was put into minifw's own classes and modules, where no walk would find it."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from minifw.compiler.reach import WRAPPED, is_library

NAMESPACES = ("minifw", "minifw.nn", "minifw.nn.functional", "minifw.nn.utils", "minifw.optim")


def _is_users(value: Any) -> bool:
    if type(value) in WRAPPED:
        return any(_is_users(getattr(value, name)) for name in WRAPPED[type(value)])
    if isinstance(value, FunctionType):  # with `functools.wraps`, either may be the library's
        return not (is_library(value.__module__) and is_library(value.__globals__.get("__name__")))
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and not is_library(kind.__module__)


def find_patches() -> dict[str, Any]:
    modules = [sys.modules[name] for name in NAMESPACES if name in sys.modules]
    classes = [x for module in modules for x in vars(module).copy().values() if isinstance(x, type)]
    bases = dict.fromkeys(x for kind in classes for x in kind.__mro__ if is_library(x.__module__))
    holders: list[Any] = [*modules, *bases]
    return {
        f"{holder.__name__}.{name}": value
        for holder in holders
        for name, value in vars(holder).copy().items()
        if _is_users(value)
    }
