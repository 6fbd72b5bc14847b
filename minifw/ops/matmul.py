"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, broadcast_shapes, remembered
from minifw.core.modes import autocast_down
from minifw.core.op import Op
from minifw.core.state import state
from minifw.ops.joining import stack
from minifw.ops.padding import pad
from minifw.ops.views import as_complex, reshaped, view_as_real

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ROW_MULTIPLE = 8  # halves in 16 bytes
SMALLEST_PADDED_PRODUCT = 2**28  # multiplications; below this, the copies cost more than they save
EAGER_PADDING_COST = 16  # times that: outside a trace, the host must also run twenty more ops


class Matmul(Op):
    """a @ b + bias. Either b is one matrix, or both have the same batch dimensions."""

    def infer(self, a: Layout, b: Layout, bias: Layout | None) -> Layout:
        return Layout.dense(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def reference(self, a: Array, b: Array, bias: Array | None) -> Any:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) if b.ndim == 2 else a
        result = np.matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
        return result if bias is None else result + bias

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        a, b, bias = signature.inputs
        if bias or a.dtype in dtypes.HALVES or signature.outputs[0].dtype is not a.dtype:
            return super().evaluate(signature)
        rows = (math.prod(a.shape[:-1]),) if b.ndim == 2 else a.shape[:-1]

        def fill(inputs: list[Any], outputs: list[Array]) -> None:
            left, out = inputs[0].reshape(*rows, a.shape[-1]), outputs[0].reshape(*rows, -1)
            np.matmul(left, inputs[1], out=out)

        return fill

    def definition(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        """For what cuBLAS does not take: integers, and an inner size of zero."""
        result = (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
        return result if bias is None else result + bias

    def can_store(self, inputs: Sequence[Any], index: int, usual: Layout, layout: Layout) -> bool:
        """cuBLAS can leave a half-precision product in the float32 that it was summed in."""
        widens = layout.dtype is dtypes.widened(inputs[0].dtype) and inputs[2] is None
        return layout.strides == usual.strides and (layout.dtype is usual.dtype or widens)

    def grad_a(self, grad: Tensor, b: Tensor) -> Tensor:
        return product(grad, b.mT)

    def grad_b(self, grad: Tensor, a: Tensor, layouts: Sequence[Layout]) -> Tensor:
        if layouts[1].ndim == 2:
            a, grad = rows_of(a), rows_of(grad)
        if layouts[1].strides[-1] != 1:  # a transposed weight gets its gradient in its own order
            return product(grad.mT, a).mT
        return product(a.mT, grad)

    def grad_bias(self, grad: Tensor) -> Tensor:
        return grad


class WideMatmul(Matmul):
    """A product of halves, left in the float32 that it was summed in."""

    def __init__(self) -> None:
        super().__init__()
        self.name = self.kernel = "matmul"

    def infer(self, a: Layout, b: Layout, bias: Layout | None) -> Layout:
        return super().infer(a, b, bias).like(dtypes.float32)


MATMUL, WIDE_MATMUL = Matmul(), WideMatmul()


def rows_of(x: Tensor) -> Tensor:
    shape = x._layout.shape
    return x if len(shape) == 2 else reshaped(x, (math.prod(shape[:-1]), shape[-1]))


def _suits_blas(x: Layout, *, as_rows: bool) -> bool:
    """BLAS takes a matrix with one unit stride, and one stride from matrix to matrix."""
    shape = (
        (math.prod(x.shape[:-1]), x.shape[-1])
        if as_rows
        else (math.prod(x.shape[:-2]), *x.shape[-2:])
    )
    folded = x.reshaped(shape)
    return folded is not None and folded.matrix_order() is not None


def _gains_from_padding(a: Layout, b: Layout, is_eager: bool) -> bool:
    *batch, inner, columns = b.shape
    runs_along_inner = 1 in (a.strides[-1], b.strides[-2])  # in a weight's gradient, no row does
    is_odd = bool(columns % ROW_MULTIPLE or (runs_along_inner and inner % ROW_MULTIPLE))
    smallest = SMALLEST_PADDED_PRODUCT * (EAGER_PADDING_COST if is_eager else 1)
    return a.dtype in dtypes.HALVES and is_odd and a.numel * columns >= smallest and not batch


def _padded_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """An odd size, such as a vocabulary's, would keep the product off the fast tensor-core path."""
    inner, columns = (-size % ROW_MULTIPLE for size in b.shape)
    whole = product(
        pad(a, (0, inner)) if inner else a,
        pad(b.mT, (0, inner, 0, columns)).mT,
        None if bias is None else pad(bias, (0, columns)),
    )
    return whole.split([b.shape[1], columns], -1)[0].contiguous()  # backward zeroes only the rest


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    """One real product: an element's real part meets a row of b, its imaginary part i times it."""
    rows = view_as_real(stack([b, b * 1j], -2)).flatten(-2).flatten(-3, -2)
    pairs = product(view_as_real(a).flatten(-2), rows).unflatten(-1, (b.shape[-1], 2))
    return as_complex(pairs)._as_own()


@remembered
def is_one_matmul(a: Layout, b: Layout, is_eager: bool) -> bool:
    suits = _suits_blas(a, as_rows=b.ndim == 2) and _suits_blas(b, as_rows=False)
    return suits and not (a.dtype.is_complex or _gains_from_padding(a, b, is_eager))


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, *, widens: bool = False) -> Tensor:
    """`Matmul`, after copying any operand whose strides BLAS could not follow.

    With `widens`, a product of halves may stay in the float32 that it was summed in.
    """
    is_eager = state.tracer is None
    if not is_one_matmul(a._layout, b._layout, is_eager):
        if a.dtype.is_complex:
            return _complex_product(a, b) if bias is None else _complex_product(a, b) + bias
        if _gains_from_padding(a._layout, b._layout, is_eager):
            return _padded_product(a, b, bias)
        a = a if _suits_blas(a._layout, as_rows=b.ndim == 2) else a.contiguous()
        b = b if _suits_blas(b._layout, as_rows=False) else b.contiguous()
    if widens and bias is None and not state.grad_enabled:
        return WIDE_MATMUL(a, b, None)
    return MATMUL(a, b, None if bias is None else bias.contiguous())


def check_dtypes(op: str, *tensors: Tensor | None) -> None:
    found = [x._layout.dtype for x in tensors if x is not None]
    if len(set(found)) > 1 or found[0] is dtypes.bool:
        raise RuntimeError(
            f"{op}: the operands must have the same dtype, and not bool, but got "
            f"{', '.join(map(str, found))}. Cast with .to(dtype)."
        )


def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = autocast_down(input), autocast_down(other)
    check_dtypes("matmul", a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise RuntimeError(
            f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied: "
            "the first's columns must number the same as the second's rows."
        )
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)._as_own()
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)._as_own()
    if b.ndim > 2 and a.shape[:-2] != b.shape[:-2]:
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    return product(a, b)


def matmul_of_rank(op: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != rank or b.ndim != rank or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(
            f"{op}: expected two {rank}-d tensors with equal batch sizes, but got "
            f"{tuple(a.shape)} and {tuple(b.shape)}. matmul broadcasts."
        )
    return matmul(a, b)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return matmul_of_rank("dot", 1, input, tensor)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return matmul_of_rank("mm", 2, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return matmul_of_rank("bmm", 3, input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if input.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer: expected two vectors, but got {input.shape} and {vec2.shape}.")
    return input.unsqueeze(1) * vec2
