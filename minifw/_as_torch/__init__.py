"""Making `import torch` give minifw, in one process and its workers."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import multiprocessing
import multiprocessing.spawn
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from minifw._as_torch.libraries import NeedsPyTorch, spec_for_library
from minifw._as_torch.root import COMPILER_PACKAGES, Settings, root_module

__all__ = ["NeedsPyTorch", "install"]


class _Alias(importlib.abc.Loader):
    def __init__(self, target: str | ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        target = self._target
        sys.modules[module.__name__] = (
            importlib.import_module(target) if isinstance(target, str) else target
        )


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (spec := spec_for_library(name, path)) or not name.startswith("torch."):
            return spec
        if name.startswith(COMPILER_PACKAGES):
            return ModuleSpec(name, _Alias(Settings(name)))
        own = (
            "multiprocessing"
            if name == "torch.multiprocessing"
            else name.replace("torch", "minifw", 1)
        )
        if not _exists(own):
            message = f"minifw, which stands in for PyTorch, lacks {name}."
            raise ModuleNotFoundError(message, name=name)
        return ModuleSpec(name, _Alias(own))


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent is missing
        return False


class _InWorker:
    """Unpickling it calls `install`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def install() -> None:
    if (present := sys.modules.get("torch")) is not None:
        if "_minifw_alias" in vars(present):
            return
        raise RuntimeError(
            "as_torch: PyTorch is imported already. Call it first; in a notebook, restart."
        )
    sys.modules["torch"] = root_module()
    sys.meta_path.insert(0, _Finder())

    # A new worker unpickles these facts before it imports the script, and a fork server must not
    # import the script before that.
    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"torch": _InWorker()}
    multiprocessing.set_forkserver_preload([])
