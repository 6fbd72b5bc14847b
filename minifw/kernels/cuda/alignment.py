"""Launches the kernels of the CTC and RNN-T losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
from minifw.core.bad_indices import BAD_INPUT_LENGTH, BAD_LABEL, BAD_TARGET_LENGTH, BLANK_LABEL
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import THREADS, WARP, next_power_of_two, value_type, vector_width
from minifw.kernels.shaping import ceil_div

FEWEST_THREADS, MOST_THREADS = 64, 512  # of a block that walks one sample's paths
ROWS_PER_BLOCK = THREADS // WARP


def _path_threads(states: int) -> int:
    return min(max(next_power_of_two(states), FEWEST_THREADS), MOST_THREADS)


def _checks(backend: CudaBackend, op: str) -> list[int]:
    """The fields of a `Checks`."""
    blamed = BAD_INPUT_LENGTH, BAD_TARGET_LENGTH, BAD_LABEL, BLANK_LABEL
    return [field for message in blamed for field in backend.index_check(message.format(op))]


def _ctc_sizes(log_probs: Layout, targets: Layout, blank: int) -> tuple[int, ...]:
    """The fields of a `Problem` that follow its pointers."""
    steps, batch, classes = log_probs.shape
    return batch, steps, targets.shape[1], classes, blank


def plan_ctc(backend: CudaBackend, signature: Signature) -> Plan:
    log_probs, targets, *_ = signature.inputs
    threads = _path_threads(2 * targets.shape[1] + 1)
    types: dict[str, Any] = {"LogProbs": log_probs, "Value": value_type(log_probs)}
    kernel = Kernel(backend, "ctc_forward", threads, **types)
    sizes = _ctc_sizes(log_probs, targets, signature.settings["blank"])
    grid, checks = (targets.shape[0], 3), _checks(backend, "ctc_loss")

    def launch(given: Sequence[Any]) -> None:
        kernel(grid, given[0], *log_probs.strides, *given[1:4], *sizes, *given[4:7], *checks)

    return Plan(launch)


def plan_ctc_backward(backend: CudaBackend, signature: Signature) -> Plan:
    (_, log_probs, targets, *_), (out,) = signature.inputs, signature.outputs
    types: dict[str, Any] = {"LogProbs": log_probs, "Value": value_type(log_probs)}
    kernel = Kernel(backend, "ctc_backward", THREADS, ROW_THREADS=WARP, **types)
    sizes = _ctc_sizes(log_probs, targets, signature.settings["blank"])
    blocks = ceil_div(out.shape[0] * out.shape[1], ROWS_PER_BLOCK)

    def launch(given: Sequence[Any]) -> None:
        problem = *given[2:5], *sizes
        kernel(blocks, *given[:2], *log_probs.strides, *problem, *given[5:9], *out.strides)

    return Plan(launch)


def _rnnt_rows(
    backend: CudaBackend, signature: Signature, file: str, logits: Layout, **types: Any
) -> tuple[Kernel, int, tuple[int, ...]]:
    """A kernel with a warp per cell, its grid, and the sizes of a `Problem`."""
    batch, steps, places, classes = logits.shape
    kernel = Kernel(
        backend,
        file,
        THREADS,
        Logits=logits,
        Value=value_type(logits),
        VECTOR=vector_width(signature.aligned, logits.dtype.itemsize, [classes]),
        ROW_THREADS=WARP,
        RAGGED=False,
        **types,
    )
    sizes = batch, steps, places - 1, classes, signature.settings["blank"]
    return kernel, ceil_div(batch * steps * places, ROWS_PER_BLOCK), sizes


def plan_rnnt(backend: CudaBackend, signature: Signature) -> Plan:
    logits = signature.inputs[0]
    rows, blocks, sizes = _rnnt_rows(backend, signature, "rnnt_cells", logits)
    sweep = Kernel(
        backend, "rnnt_forward", _path_threads(logits.shape[2]), Value=value_type(logits)
    )
    grid, checks = (logits.shape[0], 2), _checks(backend, "rnnt_loss")

    def launch(arguments: Sequence[Any]) -> None:
        source, *problem, losses, cells, paths, _ = arguments
        rows(blocks, source, *problem, *sizes, cells)
        sweep(grid, cells, *problem, *sizes, losses, paths, *checks)

    return Plan(launch, kernels=2)


def plan_rnnt_backward(backend: CudaBackend, signature: Signature) -> Plan:
    logits, (out,) = signature.inputs[1], signature.outputs
    kernel, blocks, sizes = _rnnt_rows(backend, signature, "rnnt_backward", logits, Out=out)
    fastemit = signature.settings["fastemit"]
    return Plan(lambda given: kernel(blocks, *given[:5], *sizes, *given[5:8], fastemit))


PLANNERS = {
    "ctc_loss": plan_ctc,
    "ctc_loss_backward": plan_ctc_backward,
    "rnnt_loss": plan_rnnt,
    "rnnt_loss_backward": plan_rnnt_backward,
}
