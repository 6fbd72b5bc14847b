"""Batch norm as a layer, with its running statistics."""

from __future__ import annotations

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import init
from minifw.nn.modules.module import Module
from minifw.nn.parameter import Parameter
from minifw.ops.batch_norm import batch_norm
from minifw.ops.creation import empty
from minifw.ops.elementwise import TensorLike


class _BatchNorm(Module):
    """With `momentum=None`, the running statistics are the plain average of all batches."""

    _ranks: tuple[int, ...]
    _shapes: str

    _may_be_missing = ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats

        def vector() -> Tensor:
            return empty(num_features, device=device, dtype=dtype)

        self.register_parameter("weight", Parameter(vector()) if affine else None)
        self.register_parameter("bias", Parameter(vector()) if affine and bias else None)
        count = empty((), device=device, dtype=dtypes.int64)
        buffers = {"running_mean": vector(), "running_var": vector(), "num_batches_tracked": count}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for term, value in ((self.weight, 1), (self.bias, 0)):
            if term is not None:
                init.constant_(term, value)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            raise ValueError(
                f"{type(self).__name__}: expected an input of {self._shapes}, "
                f"but got {tuple(input.shape)}."
            )
        is_frozen = self.training and not self.track_running_stats
        mean, variance = (None, None) if is_frozen else (self.running_mean, self.running_var)
        counts = self.training and mean is not None and self.num_batches_tracked is not None
        momentum: TensorLike = self.momentum or 0.0
        if counts and self.momentum is None:  # a tensor, so that a compiled step reads no value
            momentum = 1 / (self.num_batches_tracked + 1).double()
        measures = self.training or mean is None
        out = batch_norm(
            input, mean, variance, self.weight, self.bias, measures, momentum, self.eps
        )
        if counts:
            self.num_batches_tracked.add_(1)
        return out

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class BatchNorm1d(_BatchNorm):
    _ranks, _shapes = (2, 3), "(N, C) or (N, C, L)"


class BatchNorm2d(_BatchNorm):
    _ranks, _shapes = (4,), "(N, C, H, W)"


class BatchNorm3d(_BatchNorm):
    """Batch norm over volumes."""

    _ranks, _shapes = (5,), "(N, C, D, H, W)"
