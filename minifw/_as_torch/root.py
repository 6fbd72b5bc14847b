"""The module that `import torch` gives."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import minifw
from minifw import serialization

COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor")


class Version(str):
    """Compares by its numbers, with a string or a tuple, so that 2.13 comes after 2.4."""

    @staticmethod
    def _numbers(version: object) -> tuple[int, ...]:
        numbers = re.findall(r"\d+", str(version).partition("+")[0])
        return (*map(int, numbers), 0, 0, 0)[:3]

    def __lt__(self, other: object) -> bool:
        return self._numbers(self) < self._numbers(other)

    def __le__(self, other: object) -> bool:
        return self._numbers(self) <= self._numbers(other)

    def __gt__(self, other: object) -> bool:
        return not self <= other

    def __ge__(self, other: object) -> bool:
        return not self < other


class Settings(ModuleType):
    """Part of PyTorch's compiler. Scripts set its options, and no result depends on them."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name == "config" or ".config" in self.__name__):
            raise AttributeError(f"minifw lacks {self.__name__}.{name}.")
        return importlib.import_module(f"{self.__name__}.{name}")


def _save(
    obj: object, f: Any, pickle_protocol: int = 2, _use_new_zipfile_serialization: bool = True
) -> None:
    """`minifw.save`, in PyTorch's format whatever the file's name, except `.safetensors`."""
    serialization._save(obj, f, prefers_safetensors=False)


def _cuda_version() -> str | None:
    from minifw.kernels.cuda.probe import probe

    return "{}.{}".format(*probe().driver or ()) if minifw.cuda.is_available() else None


def root_module() -> ModuleType:
    """minifw's names, under the version of PyTorch that it follows. Scripts go by that."""
    late: dict[str, Callable[[], Any]] = {
        name: functools.partial(importlib.import_module, f"torch.{name}")
        for name in ("_dynamo", "_inductor", "multiprocessing")
    }
    late["version"] = lambda: SimpleNamespace(cuda=_cuda_version(), hip=None)
    root = ModuleType("torch", minifw.__doc__)
    vars(root).update({name: getattr(minifw, name) for name in minifw.__all__})
    vars(root).update(
        __all__=minifw.__all__,
        __getattr__=lambda name: late[name]() if name in late else getattr(minifw, name),
        __path__=[],
        __spec__=ModuleSpec("torch", None, is_package=True),
        __version__=Version("2.13.0+minifw"),
        __file__=minifw.__file__,
        _minifw_alias=True,
        save=_save,
    )
    return root
