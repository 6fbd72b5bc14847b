"""The error for a name that a script expects, and minifw lacks."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from typing import Any


class _Explanation:
    """Worded only if someone reads it: `hasattr` must stay cheap."""

    def __init__(self, owner: str, name: str, offered: Callable[[], Iterable[str]]) -> None:
        self._owner, self._name, self._offered = owner, name, offered

    def __str__(self) -> str:
        import difflib

        public = [each for each in self._offered() if not each.startswith("_")]
        nearest = difflib.get_close_matches(self._name, public, n=1, cutoff=0.5)
        return (
            f"{self._owner} has no attribute {self._name!r}. If PyTorch has it, minifw lacks it."
            + "".join(f" The nearest name is {each!r}." for each in nearest)
        )

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def missing_name(owner: str, name: str, offered: Callable[[], Iterable[str]]) -> AttributeError:
    # With no `obj`, a traceback adds no second suggestion of its own.
    return AttributeError(_Explanation(owner, name, offered), name=name, obj=None)


def module_getattr(module_name: str, **homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which explains the names that it lacks.

    It imports submodules on first use, and likewise the names in `homes`, each from its module.
    """

    def find(name: str) -> Any:
        members, full_name = vars(sys.modules[module_name]), f"{module_name}.{name}"
        if name in homes:
            return members.setdefault(name, getattr(importlib.import_module(homes[name]), name))
        may_be_submodule = "__path__" in members and name.isidentifier()
        if may_be_submodule and not name.startswith("_") and importlib.util.find_spec(full_name):
            return importlib.import_module(full_name)
        raise missing_name(f"module {module_name!r}", name, lambda: members.get("__all__", ()))

    return find
