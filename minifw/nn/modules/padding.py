"""Padding as layers. `padding` is one number for all sides, or what `F.pad` takes."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.nn.modules.module import Module
from minifw.ops.padding import pad
from minifw.ops.windows import Sizes


class _Pad(Module):
    _rank: int
    _mode = "constant"
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = (padding,) * 2 * self._rank if isinstance(padding, int) else tuple(padding)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ZeroPad1d(_Pad):
    """Pad the last dimension with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pad the last two dimensions with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pad the last three dimensions with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pad the last dimension with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pad the last two dimensions with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pad the last three dimensions with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pad the last dimension by mirroring about the outer elements."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pad the last two dimensions by mirroring about the outer elements."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pad the last three dimensions by mirroring about the outer elements."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pad the last dimension by repeating the outer elements."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pad the last two dimensions by repeating the outer elements."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pad the last three dimensions by repeating the outer elements."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pad the last dimension from the opposite side."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pad the last two dimensions from the opposite side."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pad the last three dimensions from the opposite side."""

    _rank, _mode = 3, "circular"
