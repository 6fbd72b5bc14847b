"""Launches the kernels that work channel by channel: batch norm, and convolution's epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from minifw.core import dtypes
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

# The blocks that a multiprocessor holds at once. A grid of one such wave moves through memory as a
# single front, so the next kernel knows which end is in the L2 cache.
RESIDENT_BLOCKS = {"channel_moments": 4, "batch_norm_forward": 3, "batch_norm_backward": 2}
ROW_BYTES = 128  # what a block's lanes read side by side; more would make more partial sums
SMALLEST_STAGED = 32 << 20  # bytes; the cache holds a smaller tensor from one launch to the next
OPERANDS = ("X", "Weight", "Bias", "Residual", "Mean", "Variance")


class Walk:
    """How a grid covers the images among a signature's tensors: see channels.cuh."""

    def __init__(
        self, backend: CudaBackend, signature: Signature, file: str, unroll: int = 4
    ) -> None:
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
        tiles, chunks = ceil_div(columns, lanes), ceil_div(positions, THREADS // lanes * unroll)
        self.grid = tiles, min(self._parts(tiles, x), chunks)
        self.fields = self.channels, inner, positions, lanes
        self._constants: dict[str, Any] = {
            "PLANAR": planar,
            "STAGED": False,
            "VECTOR": vector,
            "UNROLL": unroll,
            "BLOCKS": RESIDENT_BLOCKS[file],
            "Index": index_type(x),
            "Value": self.value,
        }

    def _parts(self, tiles: int, x: Layout) -> int:
        blocks = RESIDENT_BLOCKS[self.file] * self.backend.runtime.multiprocessors
        # Just over one wave would take as long as two, so many tiles are cut into several waves.
        return blocks // tiles if 8 * tiles <= blocks else ceil_div(4 * blocks, tiles)

    @property
    def workspace(self) -> int:
        return 3 * self.grid[1] * self.channels * self.value.itemsize

    @staticmethod
    def takes(signature: Signature) -> bool:
        tensors = tensors_of(signature)
        images = [x for x in tensors if x.ndim > 1]
        alike = all(x.is_contiguous for x in images) or all(x.is_channels_last for x in images)
        return alike and images[0].numel > 0 and all(x.is_dense for x in tensors)

    def kernel(self, **constants: Any) -> Kernel:
        return Kernel(self.backend, self.file, THREADS, **self._constants, **constants)

    def launch(self, kernel: Kernel, workspace: int, *fields: float) -> None:
        """For a kernel whose `Args` end with `Stages` and `Channels`."""
        kernel(self.grid, *fields, 0, 0, 0, 0, *self.fields)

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


class StagedWalk(Walk):
    """Both passes in one launch: see channel_stages.cuh."""

    # By how many tensors both passes read: resident blocks, reads in flight, a part's bytes in each
    # tensor, and blocks of slack. With less slack the second pass waits; with more it misses L2.
    SHAPES: ClassVar = {1: (4, 4, 16 << 10, 230), 2: (6, 2, 8 << 10, 230), 3: (4, 2, 8 << 10, 100)}
    MOST_PARTS = 512
    COUNTER_BYTES, POSTED_BYTES = 128, 16  # the counter has a cache line to itself

    def __init__(self, backend: CudaBackend, signature: Signature, file: str, rereads: int) -> None:
        blocks, unroll, self._part_bytes, self._slack = self.SHAPES[rereads]
        super().__init__(backend, signature, file, unroll)
        self._constants.update(STAGED=True, BLOCKS=blocks)

    @classmethod
    def pays(cls, signature: Signature, rereads: int) -> bool:
        x, *others = tensors_of(signature)
        fits = rereads in cls.SHAPES and value_type(x, *others) is dtypes.float32
        return fits and x.nbytes >= SMALLEST_STAGED and not x.is_channels_last

    def _parts(self, tiles: int, x: Layout) -> int:
        return min(ceil_div(x.nbytes // tiles, self._part_bytes), self.MOST_PARTS)

    @property
    def workspace(self) -> int:
        return self.COUNTER_BYTES + self.POSTED_BYTES * math.prod(self.grid)

    def launch(self, kernel: Kernel, workspace: int, *fields: float) -> None:
        tiles, parts = self.grid
        lag = parts + self._slack
        self.backend.runtime.zero(workspace, self.workspace)
        stages = workspace + self.COUNTER_BYTES, workspace, parts, lag
        kernel(tiles * parts + lag, *fields, *stages, *self.fields)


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

    return Plan(launch, walk.workspace, kernels=2)


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    """The mean and variance are inputs, or else further outputs."""
    out, *measured = signature.outputs
    if not Walk.takes(signature) or (measured and not StagedWalk.pays(signature, rereads=1)):
        return None
    covered = backend, signature, "batch_norm_forward"
    walk = StagedWalk(*covered, rereads=1) if measured else Walk(*covered)
    kernel = walk.kernel(
        **dict(zip(OPERANDS, (*signature.inputs, *measured), strict=True)),
        Out=out,
        ACTIVATION=signature.settings["activation"],
    )
    eps, given = signature.settings["eps"], len(signature.inputs)

    def launch(arguments: Sequence[Any]) -> None:
        out, *measured, workspace = arguments[given:]
        walk.launch(kernel, workspace, *arguments[:given], *measured, eps, out)

    return Plan(launch, walk.workspace if measured else 0)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not Walk.takes(signature):
        return None
    grad, other_grad, *operands, out = signature.inputs
    grad_x, grad_weight, grad_bias, grad_residual = signature.outputs
    settings = signature.settings
    twice = bool(settings["training"] and grad_x)
    sums = bool(twice or grad_weight or grad_bias)
    rereads = sum(x is not None and x.ndim > 1 for x in signature.inputs)
    staged = twice and StagedWalk.pays(signature, rereads)
    covered = backend, signature, "batch_norm_backward"
    walk = StagedWalk(*covered, rereads) if staged else Walk(*covered)
    kernel = functools.partial(
        walk.kernel,
        **dict(zip(OPERANDS, operands, strict=True)),
        Grad=grad,
        OtherGrad=other_grad,
        Out=out,
        Totals=walk.value if twice else None,
        GradX=grad_x,
        GradWeight=grad_weight,
        GradBias=grad_bias,
        GradResidual=grad_residual,
        ACTIVATION=settings["activation"],
        ACTIVATION_BACKWARD=settings["activation_backward"],
        SLOPE_FROM_OUTPUT=settings["slope_from_output"],
    )
    first = kernel(SUMS=sums, SECOND=False)
    finish = sums and not staged and walk.totals(grad_bias, grad_weight, welford=False, keep=twice)
    second = twice and not staged and kernel(SUMS=False, SECOND=True)
    total_bytes = ceil_div(walk.channels * walk.value.itemsize, ALIGNMENT) * ALIGNMENT
    eps, inverse_count = settings["eps"], 1 / walk.count

    def launch(arguments: Sequence[Any]) -> None:
        grad, other, *operands, out, to_x, to_weight, to_bias, to_residual, workspace = arguments
        totals, partials = (workspace, workspace + total_bytes), workspace + 2 * total_bytes
        results = *totals, to_x, to_weight, to_bias, to_residual, partials
        fields = grad, other, out, *operands, eps, *results, inverse_count
        walk.launch(first, partials, *fields)
        if finish:
            finish(partials, to_bias, to_weight, *totals)
        if second:
            walk.launch(second, partials, *fields)

    workspace = 2 * total_bytes + walk.workspace if sums else 0
    return Plan(launch, workspace, 1 + bool(finish) + bool(second))


PLANNERS: dict[str, Any] = {
    "channel_moments": functools.partial(plan_moments, welford=True),
    "channel_sums": functools.partial(plan_moments, welford=False),
    "batch_norm": plan_forward,
    "batch_norm_with_moments": plan_forward,
    "batch_norm_backward": plan_backward,
}
