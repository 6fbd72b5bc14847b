"""Convolutions as layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import init
from minifw.nn.modules.module import Module
from minifw.nn.parameter import Parameter
from minifw.ops.convolution import (
    check_padding_name,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from minifw.ops.creation import empty
from minifw.ops.padding import PAD_MODES, pad
from minifw.ops.windows import Sizes, per_dimension, sliding


class _ConvNd(Module):
    _rank: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        name, rank = type(self).__name__, self._rank
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups={groups} must be positive, and divide both in_channels="
                f"{in_channels} and out_channels={out_channels}."
            )
        modes = ["zeros"] if self.transposed else ["zeros", *PAD_MODES]
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be in {modes}, not {padding_mode!r}.")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dimension(name, "kernel_size", kernel_size, rank, least=1)
        self.stride = per_dimension(name, "stride", stride, rank, least=1)
        self.dilation = per_dimension(name, "dilation", dilation, rank, least=1)
        if isinstance(padding, str):
            check_padding_name(name, padding, self.stride, ValueError)
        else:
            padding = per_dimension(name, "padding", padding, rank, least=0)
        self.padding, self.padding_mode = padding, padding_mode
        rows, columns = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        shape = rows, columns // groups, *self.kernel_size
        self.weight = Parameter(empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", Parameter(self.weight.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]) or 1)
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def _margins(self) -> list[int]:
        """The padding, as `pad` takes it."""
        if not isinstance(self.padding, str):
            return [n for n in reversed(self.padding) for _ in range(2)]
        axes = zip(self.kernel_size[::-1], self.dilation[::-1], strict=True)
        totals = [(size - 1) * step if self.padding == "same" else 0 for size, step in axes]
        return [n for total in totals for n in (total // 2, total - total // 2)]

    def forward(self, input: Tensor) -> Tensor:
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad(input, self._margins(), self.padding_mode), 0
        function = (conv1d, conv2d, conv3d)[self._rank - 1]
        return function(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        usual = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        unusual = [name for name, value in usual.items() if getattr(self, name, value) != value]
        settings = [f"{x}={getattr(self, x)}" for x in ("kernel_size", "stride", *unusual)]
        bias = ["bias=False"] if self.bias is None else []
        mode = [] if self.padding_mode == "zeros" else [f"padding_mode={self.padding_mode}"]
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *settings, *bias, *mode])


class Conv1d(_ConvNd):
    """Filters of (out_channels, in_channels / groups, k) over (N, C, L)."""

    _rank = 1


class Conv2d(_ConvNd):
    """Filters of (out_channels, in_channels / groups, kh, kw) over (N, C, H, W)."""

    _rank = 2


class Conv3d(_ConvNd):
    """Filters of (out_channels, in_channels / groups, kd, kh, kw) over (N, C, D, H, W)."""

    _rank = 3


class _ConvTransposeNd(_ConvNd):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device, dtype)
        name = type(self).__name__
        self.output_padding = per_dimension(name, "output_padding", output_padding, self._rank, 0)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        name, rank = type(self).__name__, self._rank
        axes = sliding(name, rank, self.kernel_size, self.stride, self.padding, self.dilation)
        least = [x.covered(n) for x, n in zip(axes[-rank:], input.shape[-rank:], strict=True)]
        extras = [size - n for size, n in zip(output_size[-rank:], least, strict=True)]
        if not all(0 <= extra < step for extra, step in zip(extras, self.stride, strict=True)):
            raise ValueError(
                f"{name}: output_size {tuple(output_size)} must be {tuple(least)}, or exceed that "
                f"by less than the stride {self.stride}."
            )
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        function = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[self._rank - 1]
        return function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTransposeNd):
    """The transpose of `Conv1d`, with filters of (in_channels, out_channels / groups, k)."""

    _rank = 1


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of `Conv2d`, with filters of (in_channels, out_channels / groups, kh, kw)."""

    _rank = 2


class ConvTranspose3d(_ConvTransposeNd):
    """The transpose of `Conv3d`. Filters are (in_channels, out_channels / groups, kd, kh, kw)."""

    _rank = 3
