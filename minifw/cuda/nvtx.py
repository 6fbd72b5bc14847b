"""Named ranges and marks for Nsight Systems. Without a GPU they do nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from minifw.core.missing import module_getattr
from minifw.cuda import is_available

__all__ = ["mark", "range", "range_pop", "range_push"]
__getattr__ = module_getattr(__name__)


@functools.cache
def _library() -> Any:
    return importlib.import_module("cupy.cuda.nvtx") if is_available() else None


def range_push(msg: str) -> None:
    if nvtx := _library():
        nvtx.RangePush(msg)


def range_pop() -> None:
    if nvtx := _library():
        nvtx.RangePop()


def mark(msg: str) -> None:
    if nvtx := _library():
        nvtx.Mark(msg)


@contextlib.contextmanager
def range(msg: str) -> Iterator[None]:
    """A range over a `with` block or a decorated function."""
    range_push(msg)
    try:
        yield
    finally:
        range_pop()
