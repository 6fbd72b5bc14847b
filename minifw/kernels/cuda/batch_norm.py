"""Launches the kernels that work channel by channel: batch norm, and convolution's epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from minifw.core.backend import ALIGNMENT, Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import (
    THREADS,
    WARP,
    index_type,
    next_power_of_two,
    value_type,
    vector_width,
)
from minifw.kernels.shaping import ceil_div, tensors_of

UNROLL = 4
# The blocks that a multiprocessor holds at once. A grid of one such wave moves through memory as a
# single front, so the next kernel knows which end is in the L2 cache.
RESIDENT_BLOCKS = {"channel_moments": 4, "batch_norm_forward": 3, "batch_norm_backward": 2}
ROW_BYTES = 128  # what a block's lanes read side by side; more would make more partial sums
OPERANDS = ("X", "Weight", "Bias", "Residual", "Mean", "Variance")


class Walk:
    """How a grid covers the images among a signature's tensors: see channels.cuh."""

    def __init__(self, backend: CudaBackend, signature: Signature, file: str) -> None:
        self.backend, self.file, tensors = backend, file, tensors_of(signature)
        x, self.value = tensors[0], value_type(*tensors)
        self.channels = x.shape[1]
        self.count = x.numel // self.channels
        planar = not x.is_channels_last
        inner = math.prod(x.shape[2:]) if planar else 1
        vector = vector_width(
            signature.aligned, x.dtype.itemsize, [inner if planar else self.channels]
        )
        columns = self.channels if planar else self.channels // vector
        positions = self.count // vector if planar else self.count
        widest = 1 if planar else min(WARP, ROW_BYTES // (vector * x.dtype.itemsize))
        lanes = min(next_power_of_two(columns), widest)
        tiles, chunks = ceil_div(columns, lanes), ceil_div(positions, THREADS // lanes * UNROLL)
        blocks = RESIDENT_BLOCKS[file] * backend.runtime.multiprocessors
        # Just over one wave would take as long as two, so many tiles are cut into several waves.
        parts = blocks // tiles if 8 * tiles <= blocks else ceil_div(4 * blocks, tiles)
        self.grid = tiles, min(parts, chunks)
        self.fields = self.channels, inner, positions, lanes
        self.partial_bytes = 3 * self.grid[1] * self.channels * self.value.itemsize
        self._constants = {"PLANAR": planar, "VECTOR": vector, "Index": index_type(x)}

    @staticmethod
    def takes(signature: Signature) -> bool:
        tensors = tensors_of(signature)
        images = [x for x in tensors if x.ndim > 1]
        alike = all(x.is_contiguous for x in images) or all(x.is_channels_last for x in images)
        return alike and images[0].numel > 0 and all(x.is_dense for x in tensors)

    def kernel(self, **constants: Any) -> Kernel:
        shared: dict[str, Any] = {"Value": self.value, "UNROLL": UNROLL, **self._constants}
        return Kernel(
            self.backend,
            self.file,
            THREADS,
            BLOCKS=RESIDENT_BLOCKS[self.file],
            **shared,
            **constants,
        )

    def totals(self, first: Any, second: Any, *, welford: bool, keep: bool = False) -> Any:
        """A function that merges partials, given the pointers of channel_totals.cu."""
        types = {"First": first, "Second": second, "Totals": self.value if keep else None}
        kernel = Kernel(
            self.backend, "channel_totals", THREADS, Value=self.value, WELFORD=welford, **types
        )
        parts = self.grid[1]
        lanes = min(max(THREADS // next_power_of_two(parts), 1), WARP)
        blocks = ceil_div(self.channels, lanes)
        return lambda *pointers: kernel(blocks, *pointers, parts, self.channels, lanes)


def plan_moments(backend: CudaBackend, signature: Signature, *, welford: bool) -> Plan | None:
    if not Walk.takes(signature):
        return None
    walk = Walk(backend, signature, "channel_moments")
    kernel = walk.kernel(X=signature.inputs[0], WELFORD=welford)
    finish = walk.totals(*signature.outputs, welford=welford)

    def launch(arguments: Sequence[Any]) -> None:
        x, first, second, partials = arguments
        kernel(walk.grid, x, partials, *walk.fields)
        finish(partials, first, second, 0, 0)

    return Plan(launch, walk.partial_bytes, kernels=2)


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not Walk.takes(signature):
        return None
    walk, eps = Walk(backend, signature, "batch_norm_forward"), signature.settings["eps"]
    kernel = walk.kernel(
        **dict(zip(OPERANDS, signature.inputs, strict=True)),
        Out=signature.outputs[0],
        ACTIVATION=signature.settings["activation"],
    )
    return Plan(lambda given: kernel(walk.grid, *given[:6], eps, given[6], *walk.fields))


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not Walk.takes(signature):
        return None
    walk, settings = Walk(backend, signature, "batch_norm_backward"), signature.settings
    grad, other_grad, *operands, out = signature.inputs
    grad_x, grad_weight, grad_bias, grad_residual = signature.outputs
    twice = bool(settings["training"] and grad_x)
    sums = bool(twice or grad_weight or grad_bias)
    constants = {
        **dict(zip(OPERANDS, operands, strict=True)),
        "Grad": grad,
        "OtherGrad": other_grad,
        "Out": out,
        "Totals": None,
        "GradX": None if twice else grad_x,
        "GradResidual": grad_residual,
        "SUMS": sums,
        "ACTIVATION": settings["activation"],
        "ACTIVATION_BACKWARD": settings["activation_backward"],
        "SLOPE_FROM_OUTPUT": settings["slope_from_output"],
    }
    first = walk.kernel(**constants)
    finish = sums and walk.totals(grad_bias, grad_weight, welford=False, keep=twice)

    # The residual's gradient has passed the activation, so the second launch reads one tensor less.
    rereads = isinstance(grad_residual, Layout) and grad_residual.dtype is grad.dtype
    if rereads:
        constants.update(OtherGrad=None, Out=None, Residual=None, ACTIVATION_BACKWARD="grad")
    constants.update(Totals=walk.value, GradX=grad_x, GradResidual=None, SUMS=False)
    second = walk.kernel(**constants) if twice else None
    total_bytes = ceil_div(walk.channels * walk.value.itemsize, ALIGNMENT) * ALIGNMENT
    eps, shape = settings["eps"], (1 / walk.count, *walk.fields)

    def launch(arguments: Sequence[Any]) -> None:
        grad, other, *operands, out, to_x, to_weight, to_bias, to_residual, workspace = arguments
        totals, partials = (workspace, workspace + total_bytes), workspace + 2 * total_bytes
        rest = other, out, *operands, eps, *totals, to_x, to_residual, partials, *shape
        first(walk.grid, grad, *rest)
        if finish:
            finish(partials, to_bias, to_weight, *totals)
        if second:
            second(walk.grid, to_residual if rereads else grad, *rest)

    return Plan(launch, 2 * total_bytes + walk.partial_bytes if sums else 0, 1 + sums + twice)


PLANNERS: dict[str, Any] = {
    "channel_moments": functools.partial(plan_moments, welford=True),
    "channel_sums": functools.partial(plan_moments, welford=False),
    "batch_norm": plan_forward,
    "batch_norm_backward": plan_backward,
}
