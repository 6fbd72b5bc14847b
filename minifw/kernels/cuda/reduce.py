"""Launches the reduction ops, and finishes other kernels' partial sums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import (
    THREADS,
    WARP,
    index_type,
    next_power_of_two,
    strides_fields,
    vector_width,
)
from minifw.kernels.shaping import ceil_div, merged

REDUCE_THREADS = 512
ELEMENTS_PER_THREAD = 8  # fewer, and threads mostly wait for each other
SHORTEST_SPLIT = 64  # a second pass pays only when threads would each fold more than this
COALESCED_OUTPUTS = 8  # neighbours that fill one 32-byte sector with float32
FINISHED_COLUMNS = 8  # per block of finish_sums.cu


def _plan(
    backend: CudaBackend,
    x: Layout,
    dims: Sequence[int],
    accumulator: dtypes.dtype,
    out: dtypes.dtype,
    function: Mapping[str, Any],
    *,
    aligned: bool = False,
    may_split: bool = True,
) -> Plan:
    kept = x.permuted([dim for dim in range(x.ndim) if dim not in dims])
    folded = x.permuted([dim for dim in x.order if dim in dims])
    kept_sizes, kept_steps = merged(kept.shape, [kept.strides])
    folded_sizes, folded_steps = merged(folded.shape, [folded.strides])
    lanes_adjoin = kept.numel == 1 or folded_steps[0][-1] < kept_steps[0][-1]
    vector = vector_width(
        aligned and kept_steps[0][-1] == 1,
        max(x.dtype.itemsize, accumulator.itemsize),
        [kept_sizes[-1], *kept_steps[0][:-1], *folded_steps[0]],
    )
    kept_sizes[-1] //= vector
    kept_steps[0][-1] *= vector
    outputs, length = kept.numel // vector, folded.numel

    # Give an output as many threads as fill the GPU, or as it has work for.
    spare = ceil_div(backend.runtime.multiprocessors * 2048, outputs)
    wanted = min(max(spare, WARP if lanes_adjoin else 1), ceil_div(length, ELEMENTS_PER_THREAD))
    most = REDUCE_THREADS if lanes_adjoin else REDUCE_THREADS // COALESCED_OUTPUTS
    lanes = min(next_power_of_two(wanted), most)
    splits = ceil_div(wanted, lanes) if may_split and length > lanes * SHORTEST_SPLIT else 1

    kernel = Kernel(
        backend,
        "reduce",
        REDUCE_THREADS,
        X=x,
        T=accumulator,
        Out=out if splits == 1 else accumulator,
        Index=index_type(x, kept),
        VECTOR=vector,
        KEPT_RANK=len(kept_sizes),
        FOLDED_RANK=len(folded_sizes),
        **function,
    )
    grid = ceil_div(outputs, REDUCE_THREADS // lanes), splits
    fields = (
        *(outputs, length, ceil_div(length, splits), lanes, lanes_adjoin),
        *strides_fields(kept_sizes, kept_steps),
        *strides_fields(folded_sizes, folded_steps),
    )
    if splits == 1:
        return Plan(lambda arguments: kernel(grid, arguments[0], arguments[1], *fields))

    partials = Layout.dense(accumulator, (splits, kept.numel))
    finish = _plan(backend, partials, [0], accumulator, out, function, may_split=False)

    def launch(arguments: Sequence[Any]) -> None:
        source, target, workspace = arguments
        kernel(grid, source, workspace, *fields)
        finish.launch((workspace, target))

    return Plan(launch, partials.nbytes, kernels=2)


def plan_reduce(backend: CudaBackend, signature: Signature) -> Plan:
    (x,), (out,), settings = signature.inputs, signature.outputs, signature.settings
    function = {"COMBINE": settings["expression"], "IDENTITY": settings["identity"]}
    accumulator = dtypes.widened(settings["dtype"])
    return _plan(
        backend, x, settings["dims"], accumulator, out.dtype, function, aligned=signature.aligned
    )


class ColumnSums:
    """Finishes sums that a kernel began: it writes `parts` rows per output into the workspace."""

    def __init__(
        self, backend: CudaBackend, value: dtypes.dtype, parts: int, outputs: Sequence[Any]
    ) -> None:
        self.types = [out and value for out in outputs]  # of the partial sums; None if unwanted
        self.workspace = 0
        self._starts = []
        for out in outputs:
            self._starts.append(self.workspace)
            self.workspace += ceil_div(parts * out.numel * value.itemsize, 16) * 16 if out else 0
        self._wanted = [index for index, out in enumerate(outputs) if out is not None]
        self.kernels = min(len(self._wanted), 1)
        if self.kernels:
            stored = [outputs[index].dtype.name for index in self._wanted]
            stores = " ".join(
                f"if (output == {i}) (({name}*)args.targets[{i}])[column] = convert<{name}>(total);"
                for i, name in enumerate(stored)
            )
            constants: Any = {"Value": value, "OUTPUTS": len(stored), "COLUMNS": FINISHED_COLUMNS}
            self._kernel = Kernel(backend, "finish_sums", THREADS, STORES=stores, **constants)
            widths = [outputs[index].numel for index in self._wanted]
            self._grid = ceil_div(max(widths), FINISHED_COLUMNS), len(widths)
            self._sizes = *widths, parts

    def addresses(self, workspace: int) -> list[int]:
        return [workspace + start for start in self._starts]

    def finish(self, workspace: int, targets: Sequence[int]) -> None:
        if self.kernels:
            partials = (workspace + self._starts[index] for index in self._wanted)
            self._kernel(self._grid, *partials, *(targets[i] for i in self._wanted), *self._sizes)
