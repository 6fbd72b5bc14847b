"""Windows as columns, and back, as layers."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.nn.modules.module import Module
from minifw.ops.windows import Sizes, fold, unfold


class _Windows(Module):
    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def _window(self) -> dict[str, Sizes]:
        return {x: getattr(self, x) for x in ("kernel_size", "dilation", "padding", "stride")}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._window().items())


class Unfold(_Windows):
    """Each window as a column: (N, C, H, W) becomes (N, C * kh * kw, OH * OW)."""

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, **self._window())


class Fold(_Windows):
    """The transpose of `Unfold`: where windows overlap, their values add up."""

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return fold(input, self.output_size, **self._window())

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, {super().extra_repr()}"
