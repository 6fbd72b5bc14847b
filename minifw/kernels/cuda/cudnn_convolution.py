"""Convolution and its two gradients through cuDNN.

Eager mode takes the first engine that cuDNN suggests. Before a graph is captured the suggestions
are timed, and the winner is kept on disk.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout, channels_last_order
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend
from minifw.kernels.cuda.cudnn import handle_on_stream, library
from minifw.kernels.cuda.tuning import fastest
from minifw.kernels.shaping import tensors_of

HEURISTICS, SUGGESTIONS = ("A", "FALLBACK"), 12
SMALLEST_WORKSPACE = 32 << 20  # the room that a timed engine has, unless the first needs more
# Not float64: the frontend hands cuDNN a float32 alpha and beta, where it then needs float64 ones.
DATA_TYPES = {dtypes.float16: "HALF", dtypes.bfloat16: "BFLOAT16", dtypes.float32: "FLOAT"}
# Engines with these notes round more than a plain sum does, or differently from run to run.
REFUSED_NOTES = [
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "FFT",
    "WINOGRAD",
    "NONDETERMINISTIC",
]
# These carry no such note, yet a half-precision result has up to nine times the error of one
# rounding. They are suggested for grouped filters. The numbers are cuDNN 9.19's.
REFUSED_ENGINES = {"conv_wgrad": ("eng47", "eng61")}


class Convolution:
    """The graph of one of the three ops, and the engines that cuDNN suggests for it."""

    def __init__(self, runtime: Any, node: str, layouts: Sequence[Layout], geometry: Any) -> None:
        self.runtime, element = runtime, layouts[0].dtype
        self.cudnn, _ = cudnn, handle = library(runtime)
        self.refused = REFUSED_ENGINES.get(node, ())
        offered = cudnn.backend_version(), HEURISTICS, SMALLEST_WORKSPACE, self.refused
        self.key = repr((node, element, geometry, runtime.name, offered))
        graph = self.graph = cudnn.pygraph(
            io_data_type=getattr(cudnn.data_type, DATA_TYPES[element]),
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=handle,
        )
        first, second = (
            graph.tensor(x.shape, x.strides, uid=uid) for uid, x in enumerate(layouts[:2], 1)
        )
        _, stride, padding, dilation = map(list, zip(*geometry.window, strict=True))
        out = getattr(graph, node)(first, second, padding=padding, stride=stride, dilation=dilation)
        out.set_output(True).set_dim(layouts[2].shape).set_stride(layouts[2].strides).set_uid(3)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([getattr(cudnn.heur_mode, mode) for mode in HEURISTICS])
        # On tensor cores, float32 would be cut to TF32.
        notes = [*REFUSED_NOTES, *["TENSOR_CORE"] * (element is dtypes.float32)]
        if element is dtypes.float32 and process.numerics.tf32_convolutions:
            notes, self.key = REFUSED_NOTES, f"{self.key} in TF32"
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in notes])
        graph.check_support()
        self.choice, self.is_tuned = next(self._engines(), None), False

    def _engines(self) -> Iterator[int]:
        """Those that can be built, from the most promising."""
        for index in range(self.graph.get_execution_plan_count()):
            try:
                self.graph.build_plan_at_index(index)
            except (self.cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue
            if self.graph.get_plan_name_at_index(index).partition("_")[0] not in self.refused:
                yield index

    def plan(self) -> Plan | None:
        if self.choice is None:
            return None
        workspace = max(
            self.graph.get_workspace_size_plan_at_index(self.choice), SMALLEST_WORKSPACE
        )
        self.graph.deselect_workspace_greater_than(workspace)
        return Plan(self.launch, workspace, tune=self.tune, library="cuDNN")

    def launch(self, arguments: Sequence[Any]) -> None:
        *tensors, workspace = arguments
        pointers = dict(enumerate(tensors, 1))
        with handle_on_stream(self.runtime) as handle:
            self.graph.execute_plan_at_index(pointers, workspace, self.choice, handle)

    def tune(self, arguments: Sequence[Any]) -> None:
        def launch(choice: int) -> None:
            self.choice = choice
            self.launch(arguments)

        if not self.is_tuned:
            engines = itertools.islice(self._engines(), SUGGESTIONS)
            self.choice = fastest(self.runtime, "convolutions", self.key, engines, launch)
            self.is_tuned = True
            self.graph.build_plan_at_index(self.choice)


def _is_quicker_as_a_product(geometry: Any, element: dtypes.dtype) -> bool:
    """An input gradient over tiles is a product and a permutation, which beat the plain engines."""
    allows_tf32 = (
        process.numerics.tf32_convolutions or process.numerics.product_precision != "highest"
    )
    is_plain = element is dtypes.float32 and not allows_tf32
    is_strided = any(axis.stride > 1 for axis in geometry.window)
    is_large = math.prod(geometry.x) > 2**23  # else the host's time for several ops outweighs it
    return is_plain and is_strided and is_large and geometry.has_tiles


def plan_convolution(backend: CudaBackend, signature: Signature, *, node: str) -> Plan | None:
    geometry, tensors = signature.settings["geometry"], tensors_of(signature)
    is_suitable = all(x.numel and x.dtype in DATA_TYPES for x in tensors)
    if not (backend.runtime.has_libraries and signature.aligned and is_suitable):
        return None
    if node == "conv_dgrad" and _is_quicker_as_a_product(geometry, tensors[0].dtype):
        return None
    # cuDNN tells the order from the strides, so those of size-one dimensions must follow it too.
    order = channels_last_order(len(geometry.x)) if geometry.channels_last else None
    layouts = [Layout.dense(x.dtype, x.shape, order) for x in tensors]
    cudnn, _ = library(backend.runtime)
    try:
        return Convolution(backend.runtime, node, layouts, geometry).plan()
    except cudnn.cudnnGraphNotSupportedError:
        return None


PLANNERS = {
    "convolution": functools.partial(plan_convolution, node="conv_fprop"),
    "convolution_input_gradient": functools.partial(plan_convolution, node="conv_dgrad"),
    "convolution_weight_gradient": functools.partial(plan_convolution, node="conv_wgrad"),
}
