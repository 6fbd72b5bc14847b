"""Launches recurrent.cpp: one call for all steps of a layer, each way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.core.bad_indices import BAD_INPUT_LENGTH
from minifw.core.layout import Layout
from minifw.core.storage import host_array
from minifw.kernels.cpu.accepting import SMALLEST_FUSED, checked, value_type
from minifw.kernels.cpu.native import Kernel, thread_count
from minifw.kernels.shaping import ceil_div, tensors_of

WIDEST_SLICE = 32  # elements; every processor's slice divides it
SMALLEST_SPLIT_STEP = 1 << 18  # multiplications; a smaller step is over before the threads meet
FEWEST_SEQUENCES = 8  # for a thread to itself: a strip of tiles
LARGEST_CACHED_WEIGHT = 1 << 20  # bytes; about a core's L2 cache


def _value_type(signature: Signature, h: Layout, strided: Layout | None) -> dtypes.dtype | None:
    others = tensors_of(signature)
    if strided is not None:
        others.remove(strided)
    suits = h.numel >= SMALLEST_FUSED and all(x.is_contiguous for x in others)
    return value_type(tensors_of(signature), suits)


class _Layer:
    """The kernel, its workspace, and the fields of a `Layer` that follow its pointers."""

    def __init__(self, name: str, signature: Signature, h: Layout, weight: Layout) -> None:
        (_, batch, size), settings, threads = h.shape, signature.settings, thread_count()
        code = {"GATES": weight.shape[0] // size, "RELU": settings["cell"] == "relu"}
        self.kernel = Kernel("recurrent", name, fuses=True, Value=h.dtype, **code)
        padded = ceil_div(size, WIDEST_SLICE) * WIDEST_SLICE
        self.workspace = weight.shape[0] * padded * h.dtype.itemsize
        splits_steps = batch * weight.numel >= SMALLEST_SPLIT_STEP and (
            batch < FEWEST_SEQUENCES * threads or weight.nbytes > LARGEST_CACHED_WEIGHT
        )
        self.sizes = *h.shape, -1 if settings["reverse"] else 1, threads, splits_steps


def _sequence_steps(x: Layout | None) -> tuple[int, int, int]:
    time, row, column = x.strides if x else (0, 0, 0)
    return row, column, time


def plan_forward(backend: Backend, signature: Signature) -> Plan | None:
    out, weight, counts = signature.outputs[0], signature.inputs[3], signature.inputs[6]
    if _value_type(signature, out, out) is None:
        return None
    layer, out_steps = _Layer("recurrence", signature, out, weight), _sequence_steps(out)

    def launch(given: Sequence[Any]) -> None:
        a, h0, c0, weight, bias, peephole, lengths = given[:7]
        target, last_h, last_c, b, h, c, panels = given[7:]
        if lengths:
            blamed = BAD_INPUT_LENGTH.format("recurrent layer")
            checked(blamed, host_array(lengths, counts), out.shape[0] + 1)
        shared = a, b, h, c, weight, peephole, lengths, panels, *layer.sizes
        layer.kernel(*shared, h0, c0, bias, last_h, last_c, target, *out_steps)

    return Plan(launch, layer.workspace)


def plan_backward(backend: Backend, signature: Signature) -> Plan | None:
    grad, _, _, _, _, h, _, weight, *_ = signature.inputs
    if _value_type(signature, h, grad) is None:
        return None
    layer, grad_steps = _Layer("recurrence_backward", signature, h, weight), _sequence_steps(grad)

    def launch(given: Sequence[Any]) -> None:
        grad, grad_last_h, grad_last_c = given[:3]
        grad_a, grad_b, *carried, panels = given[10:]
        shared = *given[3:10], panels, *layer.sizes
        targets = grad_a, grad_b or grad_a, *carried
        layer.kernel(*shared, grad_last_h, grad_last_c, *targets, grad, *grad_steps)

    return Plan(launch, layer.workspace)
