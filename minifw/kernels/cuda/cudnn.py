"""Loading cuDNN's frontend, and sharing its one handle per device."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_stream_lock = threading.Lock()


@functools.cache
def library(runtime: Any) -> tuple[Any, int]:
    """The frontend's module, and a handle on the runtime's device."""
    # The frontend imports PyTorch if it can, which takes seconds. A None entry makes that fail.
    # Under `minifw run`, it would take minifw for PyTorch.
    before = sys.modules.get("torch")
    if before is None or "_minifw_alias" in vars(before):
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        cudnn = importlib.import_module("cudnn")
    finally:
        if before is not None:
            sys.modules["torch"] = before
        else:
            del sys.modules["torch"]
    _ = runtime.stream
    return cudnn, cudnn.create_handle()


@contextlib.contextmanager
def handle_on_stream(runtime: Any) -> Iterator[int]:
    """The handle, set to this thread's stream and kept from other threads."""
    cudnn, handle = library(runtime)
    with _stream_lock:
        cudnn.set_stream(handle=handle, stream=runtime.stream)
        yield handle
