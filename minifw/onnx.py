"""Scripts import this and seldom use it. minifw does not export ONNX."""

from __future__ import annotations

from typing import NoReturn

from minifw.core.missing import module_getattr

__all__ = ["export"]
__getattr__ = module_getattr(__name__)


def export(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "minifw cannot export ONNX. Save model.state_dict() to a .pt file, and export the model "
        "from PyTorch."
    )
