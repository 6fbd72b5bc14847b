"""Convolutions as layers."""

from __future__ import annotations

import math

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import init
from minifw.nn.modules.module import Module
from minifw.nn.parameter import Parameter
from minifw.ops.convolution import check_padding_name, conv1d, conv2d
from minifw.ops.creation import empty
from minifw.ops.windows import Sizes, per_dimension


class _ConvNd(Module):
    _rank: int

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
        if padding_mode != "zeros":
            raise NotImplementedError(
                f"{name}: only padding_mode 'zeros' is supported, not {padding_mode!r}."
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_dimension(name, "kernel_size", kernel_size, rank, least=1)
        self.stride = per_dimension(name, "stride", stride, rank, least=1)
        self.dilation = per_dimension(name, "dilation", dilation, rank, least=1)
        if isinstance(padding, str):
            check_padding_name(name, padding, self.stride, ValueError)
        else:
            padding = per_dimension(name, "padding", padding, rank, least=0)
        self.padding, self.padding_mode = padding, padding_mode
        shape = out_channels, in_channels // groups, *self.kernel_size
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

    def forward(self, input: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return (conv1d if self._rank == 1 else conv2d)(input, self.weight, self.bias, *settings)

    def extra_repr(self) -> str:
        usual = {"padding": (0,) * self._rank, "dilation": (1,) * self._rank, "groups": 1}
        unusual = [name for name, value in usual.items() if getattr(self, name) != value]
        settings = [f"{x}={getattr(self, x)}" for x in ("kernel_size", "stride", *unusual)]
        bias = ["bias=False"] if self.bias is None else []
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *settings, *bias])


class Conv1d(_ConvNd):
    """Filters of (out_channels, in_channels / groups, k) over (N, C, L)."""

    _rank = 1


class Conv2d(_ConvNd):
    """Filters of (out_channels, in_channels / groups, kh, kw) over (N, C, H, W)."""

    _rank = 2
