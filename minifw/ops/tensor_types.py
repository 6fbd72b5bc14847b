"""`FloatTensor` and its kin, which each name a dtype on a kind of device, and their users."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.core.layout import Size
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import Options, as_tensor, empty, tensor

if TYPE_CHECKING:
    from minifw._tensor import Tensor

_STEMS = {
    dtypes.bool: "Bool",
    dtypes.uint8: "Byte",
    dtypes.int8: "Char",
    dtypes.int16: "Short",
    dtypes.int32: "Int",
    dtypes.int64: "Long",
    dtypes.float16: "Half",
    dtypes.bfloat16: "BFloat16",
    dtypes.float32: "Float",
    dtypes.float64: "Double",
    dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
}


def _name(element: dtypes.dtype, kind: str) -> str:
    """PyTorch's own spelling, since scripts compare with it."""
    return f"torch.{'' if kind == 'cpu' else f'{kind}.'}{_STEMS[element]}Tensor"


def _constructed(data: tuple[Any, ...], element: dtypes.dtype, device: DeviceLike) -> Tensor:
    """Whole numbers are sizes of unwritten memory. Anything else is values."""
    if len(data) != 1 or isinstance(data[0], int | np.integer | Size):
        return empty(*data or (0,), dtype=element, device=device)
    if isinstance(data[0], float):
        raise TypeError(f"expected sizes or a sequence, not {data[0]}. Use minifw.tensor(number).")
    return as_tensor(data[0], element, device)


class TensorType(type):
    """Calling one makes a Tensor, and `isinstance` asks for its dtype and kind of device."""

    dtype: dtypes.dtype
    device_type: str

    def __call__(cls, *data: Any) -> Tensor:
        return _constructed(data, cls.dtype, cls.device_type)

    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, TensorBase):
            return False
        kind = value._storage.backend.device.type
        return value._layout.dtype is cls.dtype and kind == cls.device_type


def _tensor_type(element: dtypes.dtype, kind: str) -> TensorType:
    module, _, name = _name(element, kind).replace("torch", "minifw").rpartition(".")
    doc = f"Makes {element.name} tensors on the {kind} device, from values or from sizes."
    members = {"dtype": element, "device_type": kind, "__module__": module, "__doc__": doc}
    return TensorType(name, (), members)


TYPES = {_name(x, kind): _tensor_type(x, kind) for x in _STEMS for kind in ("cpu", "cuda")}
BFloat16Tensor = TYPES["torch.BFloat16Tensor"]
BoolTensor = TYPES["torch.BoolTensor"]
ByteTensor = TYPES["torch.ByteTensor"]
CharTensor = TYPES["torch.CharTensor"]
DoubleTensor = TYPES["torch.DoubleTensor"]
FloatTensor = TYPES["torch.FloatTensor"]
HalfTensor = TYPES["torch.HalfTensor"]
IntTensor = TYPES["torch.IntTensor"]
LongTensor = TYPES["torch.LongTensor"]
ShortTensor = TYPES["torch.ShortTensor"]


def type_(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Cast to a dtype, a tensor type or its name. With none, the name: "torch.FloatTensor"."""
    if dtype is None:
        return _name(input.dtype, input.device.type)
    if isinstance(dtype, dtypes.dtype):
        return input.to(dtype)
    wanted = FloatTensor if dtype is TensorBase._concrete else TYPES.get(dtype, dtype)
    if not isinstance(wanted, TensorType):
        raise ValueError(f"type: expected a dtype or a type such as FloatTensor, not {dtype!r}.")
    stays = input.device.type == wanted.device_type
    return input.to(input.device if stays else wanted.device_type, wanted.dtype)


def new(input: Tensor, *data: Any) -> Tensor:
    """A tensor of this one's dtype and device, from values or from sizes."""
    return _constructed(data, input.dtype, input.device)


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`minifw.tensor`, with this tensor's dtype and device as the defaults."""
    options["dtype"] = options.get("dtype") or input.dtype
    options["device"] = input.device if options.get("device") is None else options["device"]
    return tensor(data, **options)
