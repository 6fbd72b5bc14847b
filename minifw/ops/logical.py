"""And, or, xor and not, of any dtype. Whatever is not zero is true, NaN included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import dtype
from minifw.core.layout import Layout, broadcast_shapes
from minifw.core.state import strided
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import Elementwise
from minifw.ops.writes import clashes, is_recorded

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _truths(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    return [dtypes.bool] * len(inputs), dtypes.bool


def _is_outside(operands: Sequence[Layout], dim: int, other: int) -> bool | None:
    """The first operand that steps along both dimensions decides. None if there is none."""
    for x in operands:
        steps = [x.strides[each] * (x.shape[each] > 1) for each in (dim, other)]
        if all(steps) and steps[0] != steps[1]:
            return steps[0] > steps[1]
    return None


def _memory_order(operands: Sequence[Layout]) -> list[int]:
    """Dimensions from the outermost. Not every two compare, so `sorted` would not do."""
    order: list[int] = []
    for dim in reversed(range(operands[0].ndim)):
        order, place = [dim, *order], 0
        for later in range(1, len(order)):
            is_outside = _is_outside(operands, dim, order[later])
            if is_outside:
                break
            if is_outside is not None:
                order[place], order[later], place = order[later], dim, later
    return order


class Logical(Elementwise):
    def __init__(self, name: str, expression: str, inputs: str = "x y") -> None:
        super().__init__(name, getattr(np, name), expression, _truths, inputs, takes_complex=True)

    def infer(self, *inputs: Any, row_major: bool = False) -> Layout:
        tensors = [x for x in inputs if isinstance(x, Layout)]
        shape = broadcast_shapes(self.name, *(x.shape for x in tensors))
        if row_major or 0 in shape or all(x.is_contiguous for x in tensors):
            return Layout.dense(dtypes.bool, shape)
        return Layout.dense(
            dtypes.bool, shape, _memory_order([x.broadcast(shape) for x in tensors])
        )


LOGICAL_AND, LOGICAL_OR = Logical("logical_and", "x && y"), Logical("logical_or", "x || y")
LOGICAL_XOR, LOGICAL_NOT = Logical("logical_xor", "x != y"), Logical("logical_not", "!x", "x")


def _check_target(op: str, out: Tensor, inputs: Sequence[Tensor]) -> None:
    shape = broadcast_shapes(op, *(x._layout.shape for x in inputs))
    if out.shape != shape:
        raise RuntimeError(
            f"{op}: the result has shape {shape}, but the written-to tensor {tuple(out.shape)}, "
            "and it is never resized. Let the op make a new tensor."
        )
    # Tensors with gaps may only be interleaved, so as in PyTorch those are not refused.
    if out._layout.is_dense and any(x._layout.is_dense and clashes(out, x) for x in inputs):
        raise RuntimeError(
            f"{op}: an input and the written-to tensor partly overlap in memory. "
            "Clone the input first."
        )


def _apply(op: Logical, out: Tensor | None, *inputs: Tensor) -> Tensor:
    if out is not None:
        _check_target(op.name, out, [x for x in inputs if isinstance(x, TensorBase)])
    if not strided.use_stride_compute_kernel:
        inputs = tuple(x.detach().contiguous() if isinstance(x, TensorBase) else x for x in inputs)
    if out is None:
        return op(*inputs, row_major=strided.force_stride_compute_contig_out)
    if is_recorded(op.name, out, ()) or any(clashes(out, x) for x in inputs):
        return out.copy_(op(*inputs))
    return op(*inputs, out=out)


def logical_and(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _apply(LOGICAL_AND, out, input, other)


def logical_or(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _apply(LOGICAL_OR, out, input, other)


def logical_xor(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _apply(LOGICAL_XOR, out, input, other)


def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _apply(LOGICAL_NOT, out, input)


def logical_and_(input: Tensor, other: Tensor) -> Tensor:
    return _apply(LOGICAL_AND, input, input, other)


def logical_or_(input: Tensor, other: Tensor) -> Tensor:
    return _apply(LOGICAL_OR, input, input, other)


def logical_xor_(input: Tensor, other: Tensor) -> Tensor:
    return _apply(LOGICAL_XOR, input, input, other)


def logical_not_(input: Tensor) -> Tensor:
    return _apply(LOGICAL_NOT, input, input)
