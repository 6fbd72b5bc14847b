"""Matrix products with a term added."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core import dtypes
from minifw.core.dtypes import Number
from minifw.core.layout import Layout, remembered
from minifw.core.modes import autocast_down, cast_down
from minifw.core.op import Op, edges_of
from minifw.core.state import state
from minifw.core.tape import Edge
from minifw.core.tensor_base import wrap
from minifw.ops.elementwise import COPY
from minifw.ops.matmul import (
    MATMUL,
    check_dtypes,
    is_one_matmul,
    matmul,
    matmul_of_rank,
    product,
    rows_of,
)

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Plain(NamedTuple):
    """How a `linear` runs whose operands, once cast, go straight into one product."""

    given: tuple[Any, ...]  # the layouts of the input, the weight and the bias
    casts: list[Layout | None]
    turned: Layout  # of the weight


@remembered
def _as_plain(given: tuple[Any, ...], half: dtypes.dtype | None) -> Plain | None:
    casts = [each and cast_down(each, half) for each in given]
    x, weight, bias = (cast or each for cast, each in zip(casts, given, strict=True))
    if x.ndim < 2 or weight.ndim != 2 or not x.dtype.is_floating_point:
        return None
    fits = weight.dtype is x.dtype and weight.shape[1] == x.shape[-1] and weight.is_contiguous
    if not fits or bias not in (None, Layout.dense(x.dtype, weight.shape[:1])):
        return None
    turned = weight.permuted((1, 0))
    return Plain(given, casts, turned) if is_one_matmul(x, turned, True) else None


class Linear(Op):
    """An eager, plain `linear`: one record for its casts, its transpose and its product.

    It saves the operands as cast, but its edges and `layouts` are those from before. A trace keeps
    the separate records, which the passes match, and gains the same from its late passes.
    """

    def infer(self, x: Layout, weight: Layout, bias: Layout | None) -> Layout:
        return MATMUL.infer(x, weight.permuted((1, 0)), bias)

    def compute(self, plain: Plain, *inputs: Any) -> Tensor:
        # A Mode would cost as much as it saved.
        is_taping, state.grad_enabled = state.grad_enabled, False
        try:
            pairs = zip(inputs, plain.casts, strict=True)
            x, weight, bias = [each._copied_as(cast) if cast else each for each, cast in pairs]
            result = MATMUL(x, wrap(weight._storage, plain.turned, weight._offset), bias)
        finally:
            state.grad_enabled = is_taping
        if is_taping and (edges := edges_of(inputs)):
            self.extend_tape(edges, plain.given, (x, weight, bias), (result,), {})
        return result

    def grad_x(self, grad: Tensor, weight: Tensor, layouts: Any, edges: Any) -> Tensor:
        if state.grad_enabled:
            _tape_cast(weight, layouts[1], edges[1])
        return product(grad, weight, widens=layouts[0].dtype is dtypes.float32)

    def grad_weight(self, grad: Tensor, x: Tensor, layouts: Any, edges: Any) -> Tensor:
        if state.grad_enabled:
            _tape_cast(x, layouts[0], edges[0])
        columns, rows = _columns_and_rows(grad._layout, x._layout)
        if columns and rows and not state.grad_enabled:  # views, without their bookkeeping
            grad, x = wrap(grad._storage, columns, grad._offset), wrap(x._storage, rows, x._offset)
        else:
            grad, x = rows_of(grad).mT, rows_of(x)
        return product(grad, x, widens=layouts[1].dtype is dtypes.float32)

    def grad_bias(self, grad: Tensor) -> Tensor:
        return grad


LINEAR = Linear()


def _tape_cast(saved: Tensor, before: Layout, edge: Edge | None) -> None:
    """Only a second derivative needs the history of a cast."""
    if edge is not None and saved._layout.dtype is not before.dtype:
        COPY.extend_tape([edge], [before], (), (saved,), {})


@remembered
def _columns_and_rows(a: Layout, b: Layout) -> tuple[Layout | None, Layout | None]:
    """The layouts of `rows_of(a).mT` and `rows_of(b)`, each unless it takes a copy."""
    first, second = (x.reshaped((math.prod(x.shape[:-1]), x.shape[-1])) for x in (a, b))
    return first and first.permuted((1, 0)), second


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    if state.tracer is None:
        given = input._layout, weight._layout, None if bias is None else bias._layout
        if plain := _as_plain(given, state.autocast.get(input._storage.backend.device.type)):
            return LINEAR.compute(plain, input, weight, bias)
    x, weight, bias = autocast_down(input), autocast_down(weight), autocast_down(bias)
    check_dtypes("linear", x, weight, bias)
    shape, sizes = x._layout.shape, weight._layout.shape
    if not shape or len(sizes) not in (1, 2) or shape[-1] != sizes[-1]:
        hint = "; did you mean weight.T?" if shape[-1:] == sizes[:1] else "."
        raise RuntimeError(
            f"linear: input {shape} and weight {sizes} must end in the "
            f"same size. Weights are (out_features, in_features){hint}"
        )
    if len(shape) == 1 or len(sizes) == 1 or (bias is not None and bias._layout.shape != sizes[:1]):
        result = matmul(x, weight.t())
        return result if bias is None else _with_bias(result, bias)
    return product(x, weight.t(), bias)


def _with_bias(result: Tensor, bias: Tensor) -> Tensor:
    """The bias may broadcast, but the result keeps its shape."""
    total = result + bias
    if total.numel() != result.numel():
        raise RuntimeError(
            f"linear: a bias of shape {tuple(bias.shape)} does not fit a result of shape "
            f"{tuple(result.shape)}."
        )
    return total if total.shape == result.shape else total.view(result.shape)._as_own()


def _added(op: str, input: Tensor, result: Tensor, beta: Number, alpha: Number) -> Tensor:
    term = autocast_down(input).expand(result.shape)
    check_dtypes(op, term, result)
    result = result if alpha == 1 else result * alpha
    return result.add(term, alpha=beta) if beta else result


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """beta * input + alpha * mat1 @ mat2. With a `beta` of 0, the input's values are not read."""
    if beta == alpha == 1 and mat1.ndim == mat2.ndim == 2 and input.shape == mat2.shape[1:]:
        return linear(mat1, mat2.t(), input)
    return _added("addmm", input, matmul_of_rank("addmm", 2, mat1, mat2), beta, alpha)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`addmm` for batches of matrices."""
    return _added("baddbmm", input, matmul_of_rank("baddbmm", 3, batch1, batch2), beta, alpha)
