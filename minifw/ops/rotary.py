"""Rotary positions: each pair (a, b) of a row's features turns through an angle of its own.

    first = a * cos - sign * b * sin        second = b * cos + sign * a * sin

The gradient is the same rotation with the other sign.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import widen
from minifw.ops.joining import cat, stack

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _members(x: Tensor, interleaved: bool) -> Sequence[Tensor]:
    half = x.shape[-1] // 2
    return x.unflatten(-1, (half, 2)).unbind(-1) if interleaved else x.split([half, half], -1)


class Rotary(Op):
    """Pairs are neighbours if `interleaved`, and else half a row apart.

    The tables broadcast to one member. The second member may have tables of its own, as it has
    in code that repeats them to a whole row's width.
    """

    reads_any_float = reads_any_strides = ("x",)
    writes_any_float = writes_any_strides = ("out",)
    may_overwrite = "x"

    def infer(
        self,
        x: Layout,
        cos: Layout,
        sin: Layout,
        second_cos: Any,
        second_sin: Any,
        *,
        dtype: dtypes.dtype,
        **settings: Any,
    ) -> Layout:
        like = x.like(dtype)
        return like if like.strides[-1] == 1 else Layout.dense(dtype, x.shape)

    def definition(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        second_cos: Any,
        second_sin: Any,
        *,
        interleaved: bool,
        sign: int,
        dtype: dtypes.dtype,
    ) -> Tensor:
        a, b = map(widen, _members(x, interleaved))
        first = (a * cos).sub(b * sin, alpha=sign)
        if second_cos is not None:
            cos, sin = second_cos, second_sin
        members = [first, (b * cos).add(a * sin, alpha=sign)]
        return (stack(members, -1).flatten(-2) if interleaved else cat(members, -1)).to(dtype)

    def grad_x(
        self,
        grad: Tensor,
        cos: Tensor,
        sin: Tensor,
        second_cos: Any,
        second_sin: Any,
        layouts: Sequence[Any],
        interleaved: bool,
        sign: int,
    ) -> Tensor:
        is_shared = second_cos is None
        tables = (cos, sin, None, None) if is_shared else (cos, second_sin, second_cos, sin)
        return ROTARY(grad, *tables, interleaved=interleaved, sign=-sign, dtype=layouts[0].dtype)

    # Tables rarely learn, and only if there is one pair of them.

    def grad_cos(self, grad: Tensor, x: Tensor, interleaved: bool) -> Tensor:
        (a, b), (grad_a, grad_b) = _members(widen(x), interleaved), _members(grad, interleaved)
        return grad_a * a + grad_b * b

    def grad_sin(self, grad: Tensor, x: Tensor, interleaved: bool, sign: int) -> Tensor:
        (a, b), (grad_a, grad_b) = _members(widen(x), interleaved), _members(grad, interleaved)
        return (grad_b * a - grad_a * b) * sign


ROTARY = Rotary()


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turn pairs of features, as one kernel each way. The result has the dtype of `x`.

    For `x` of (..., D), `cos` and `sin` broadcast to (..., D / 2). Feature i pairs with feature
    i + D / 2, or if `interleaved`, 2i with 2i + 1.
    """
    op = "rotary_embedding"
    check_floating(op, x=x, cos=cos, sin=sin)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise RuntimeError(f"{op}: x {tuple(x.shape)} must end in an even number of features.")
    pairs = (*x.shape[:-1], x.shape[-1] // 2)
    for table in (cos, sin):
        sizes = zip(table.shape[::-1], pairs[::-1], strict=False)
        if table.ndim > x.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise RuntimeError(
                f"{op}: cos {tuple(cos.shape)} and sin {tuple(sin.shape)} must broadcast to "
                f"{pairs}: one angle per pair of x {tuple(x.shape)}. If they repeat each angle, "
                "pass one half."
            )
    return ROTARY(x, cos, sin, None, None, interleaved=bool(interleaved), sign=1, dtype=x.dtype)
