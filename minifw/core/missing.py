"""The error for a name that a script expects, and minifw lacks."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from typing import Any


def missing_name(owner: str, name: str, offered: Iterable[str]) -> AttributeError:
    message = f"{owner} has no attribute {name!r}."
    if not name.startswith("_"):  # Python and libraries probe for those, and nobody reads the error
        import difflib

        public = [each for each in offered if not each.startswith("_")]
        nearest = difflib.get_close_matches(name, public, n=1, cutoff=0.5)
        message += " If PyTorch has it, it is in the part of PyTorch that minifw lacks."
        message += "".join(f" The nearest name is {each!r}." for each in nearest)
    return AttributeError(message)


def module_getattr(module_name: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. It imports submodules on first use, and explains other names."""

    def find(name: str) -> Any:
        module, full_name = sys.modules[module_name], f"{module_name}.{name}"
        may_be_submodule = "__path__" in vars(module) and name.isidentifier()
        if may_be_submodule and not name.startswith("_") and importlib.util.find_spec(full_name):
            return importlib.import_module(full_name)
        raise missing_name(module_name, name, vars(module).get("__all__", ()))

    return find
