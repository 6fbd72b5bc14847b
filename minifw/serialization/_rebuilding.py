"""What a checkpoint may call. These check what a file claims before they use it."""

from __future__ import annotations

import argparse
import collections
import math
import pathlib
import re
import types
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import device
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, Size
from minifw.core.storage import Storage
from minifw.core.tensor_base import wrap
from minifw.nn.parameter import Parameter
from minifw.serialization._pickling import STORAGE_CLASSES
from minifw.serialization._source import MAX_DIMENSIONS, Source, Unreadable


class Stored:
    """A storage of the file. Only the loader can make one."""

    def __init__(self, storage: Storage, element: dtypes.dtype, source: Source) -> None:
        self.storage, self.element, self.source = storage, element, source


class _ClassName(NamedTuple):
    """For a class that a file mentions, but has no reason to call."""

    name: str


class _Version:
    """PyTorch's version, as a plain `str`. `str` itself would print any object, however large."""

    def __new__(cls, text: str) -> Any:
        return str.__str__(text)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def span(shape: tuple[int, ...]) -> int:
    """The elements, were each empty dimension 1. Going through an array takes that long."""
    return math.prod(max(size, 1) for size in shape)


def _tensor_v3(
    stored: Stored,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    hooks: object,
    element: dtypes.dtype,
    metadata: dict[str, bool] | None = None,
) -> Tensor:
    if len(shape) > MAX_DIMENSIONS:
        raise Unreadable(f"it has a tensor of over {MAX_DIMENSIONS} dimensions")
    layout = Layout(element, tuple(shape), tuple(strides))
    is_sound = type(stored) is Stored and type(element) is dtypes.dtype
    is_sound = is_sound and all(map(is_count, (offset, *layout.shape, *layout.strides)))
    if not (is_sound and len(layout.shape) == len(layout.strides) and is_count(span(layout.shape))):
        raise Unreadable(f"it is damaged (a tensor claims shape {shape} and strides {strides})")
    offset = offset if layout.numel else 0
    if (needed := (offset + layout.extent) * element.itemsize) > stored.storage.nbytes:
        raise Unreadable(
            f"it is damaged (a tensor of shape {shape} needs {needed:,} bytes, "
            f"but its storage has {stored.storage.nbytes:,})"
        )
    tensor = wrap(stored.storage, layout, offset)
    if metadata:  # PyTorch conjugates and negates lazily
        stored.source.spend(2 * layout.numel * element.itemsize)
        tensor = tensor.conj() if metadata.get("conj") else tensor
        tensor = -tensor if metadata.get("neg") else tensor
    return tensor.requires_grad_(bool(requires_grad))


def _tensor_v2(stored: Stored, *fields: Any) -> Tensor:
    offset, shape, strides, requires_grad, hooks, *metadata = fields
    return _tensor_v3(
        stored, offset, shape, strides, requires_grad, hooks, stored.element, *metadata
    )


def _with_attributes(tensor: Tensor, attributes: dict[str, Any] | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise Unreadable("it is damaged (a tensor's attributes belong to no tensor)")
    vars(tensor).update((k, x) for k, x in (attributes or {}).items() if not hasattr(Tensor, k))
    return tensor


def rebuild_parameter(
    data: Tensor, requires_grad: bool, hooks: object, attributes: Any = None
) -> Tensor:
    return _with_attributes(Parameter(data, requires_grad), attributes)


def _typed_tensor(rebuild: Any, kind: object, arguments: Any, attributes: Any) -> Tensor:
    if kind != _ClassName("Tensor"):
        raise Unreadable(f"it holds a subclass of PyTorch's Tensor, {kind}")
    if rebuild not in (_tensor_v2, _tensor_v3):
        raise Unreadable("it is damaged (a tensor's attributes belong to no tensor)")
    return _with_attributes(rebuild(*arguments), attributes)


TORCH_NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": rebuild_parameter,
    "torch._tensor._rebuild_from_type_v2": _typed_tensor,
    "torch.Tensor": _ClassName("Tensor"),
    "torch.Size": Size,
    "torch.device": device,
    "torch.torch_version.TorchVersion": _Version,
    "torch.storage.UntypedStorage": dtypes.uint8,
    **{f"torch.{name}": element for element, name in STORAGE_CLASSES.items()},
    **{f"torch.{name}": element for name, element in dtypes.BY_NAME.items()},
}


# NumPy's own functions trust their arguments, and would take a file's bytes for pointers.


def _numpy_dtype(code: str, *flags: bool) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU]\d+", code):
        raise Unreadable(
            f"it holds NumPy data of type {code!r}, which is not numbers or text. "
            "If you trust the file, pass weights_only=False"
        )
    return np.dtype(code, False, True)  # a copy, whose byte order is still to be set


def _checked(element: Any, shape: tuple[int, ...], data: bytes) -> np.dtype[Any]:
    is_sound = isinstance(element, np.dtype) and type(data) is bytes and all(map(is_count, shape))
    if not (is_sound and math.prod(shape) * element.itemsize == len(data)):
        raise Unreadable(f"it is damaged (a NumPy array does not fit its shape, {shape})")
    return _numpy_dtype(element.str[1:]).newbyteorder(element.byteorder)


def _numpy_scalar(element: np.dtype[Any], data: bytes) -> Any:
    return np.ndarray((), _checked(element, (), data), data)[()]


def set_numpy_state(target: Array | np.dtype[Any], state: tuple[Any, ...]) -> None:
    if isinstance(target, np.dtype):
        sound: Any = target.newbyteorder(state[1]).__reduce__()[2]
    else:
        _, shape, element, is_fortran, data = state
        sound = 1, tuple(shape), _checked(element, shape, data), bool(is_fortran), data
    target.__setstate__(sound)  # type: ignore[union-attr]


OPEN_CLASSES = (collections.OrderedDict, argparse.Namespace, types.SimpleNamespace)
_BUILTINS = {x.__name__: x for x in (set, frozenset, complex, slice, range)} | {
    "xrange": range,
    "bytes": lambda: b"",
    "bytearray": lambda data=b"": bytearray(memoryview(data)),
}

SAFE_NAMES: dict[str, Any] = {
    **{f"{x.__module__}.{x.__name__}": x for x in (*OPEN_CLASSES, collections.Counter)},
    **{f"{at}.{name}": x for at in ("builtins", "__builtin__") for name, x in _BUILTINS.items()},
    **{f"{at}.PosixPath": pathlib.PosixPath for at in ("pathlib", "pathlib._local")},
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),  # how bytes are written
    "numpy.dtype": _numpy_dtype,
    "numpy.ndarray": _ClassName("ndarray"),
}
for _core in ("numpy.core", "numpy._core"):
    SAFE_NAMES[f"{_core}.multiarray._reconstruct"] = lambda *unused: np.empty(0)
    SAFE_NAMES[f"{_core}.multiarray.scalar"] = _numpy_scalar
