"""LayerNorm and RMSNorm, alone and fused with the residual add before them.

With n the normalised row, r its reciprocal deviation and g = grad * weight:

    grad_h = r * (g - mean(g) - n * mean(g * n))        (RMSNorm has no mean(g) term)

Backward computes the row's statistics again. It reads the row anyway, so none are saved.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.layout import Layout, as_ints
from minifw.core.modes import autocast_down, autocast_up
from minifw.core.op import Op
from minifw.core.tape import Gradients
from minifw.ops.dropout import (
    Wanted,
    check_row_operands,
    drop,
    dropout_draw,
    dropout_settings,
    packed,
    wanted_types,
)
from minifw.ops.elementwise import widen

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _normalised(h: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor]:
    centred = widen(h) if rms else widen(h) - widen(h).mean(-1, True)
    inverse_deviation = ((centred**2).mean(-1, True) + eps).rsqrt()
    return centred * inverse_deviation, inverse_deviation


class _NormKernel(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        return {**signature.settings, **dropout_settings(signature.settings.get("p", 0))}


class Norm(_NormKernel):
    reads_any_float = ("x",)
    writes_any_float = ("out",)

    def infer(self, x: Layout, weight: Any, shift: Any, *, eps: float, rms: bool) -> Layout:
        return Layout.dense(x.dtype, x.shape)

    def definition(self, x: Tensor, weight: Any, shift: Any, *, eps: float, rms: bool) -> Tensor:
        result = _normalised(x, eps, rms)[0]
        result = result if weight is None else result * weight
        return result if shift is None else result + shift

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        eps: float,
        rms: bool,
    ) -> Gradients:
        wanted = (*wanted_types(layouts, needs, 0, 1, 2), None, None)
        return NORM_BACKWARD.all_outputs(
            grad.contiguous(), None, x, weight, None, None, wanted=wanted, eps=eps, rms=rms, p=0.0
        )[:3]


class AddNorm(_NormKernel):
    """h = residual + drop(x + bias), and the norm of h."""

    outputs = ("out", "h")
    writes_any_float = ("out",)

    def infer(
        self,
        residual: Layout,
        weight: Any,
        shift: Any,
        x: Layout,
        bias: Any,
        key: Any,
        call: Any,
        **settings: Any,
    ) -> Any:
        return [Layout.dense(dtypes.promote_types(x.dtype, residual.dtype), x.shape)] * 2

    def definition(
        self,
        residual: Tensor,
        weight: Any,
        shift: Any,
        x: Tensor,
        bias: Any,
        key: Any,
        call: Any,
        *,
        p: float,
        eps: float,
        rms: bool,
    ) -> Any:
        branch = drop(widen(x) if bias is None else widen(x) + bias, key, call, p)
        # The statistics are those of h as stored, which is all that backward can see.
        h = (residual + branch).to(dtypes.promote_types(x.dtype, residual.dtype))
        return NORM.definition(h, weight, shift, eps=eps, rms=rms), h

    def gradients(
        self,
        grads: Gradients,
        h: Tensor,
        weight: Any,
        key: Any,
        call: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        p: float,
        eps: float,
        rms: bool,
    ) -> Gradients:
        grad, grad_h = grads
        if grad is None:
            grad, needs = h.new_zeros(h.shape), [needs[0], False, False, *needs[3:]]
        wanted = wanted_types(layouts, needs, *range(5))
        return NORM_BACKWARD.all_outputs(
            *packed(grad, grad_h), h, weight, key, call, wanted=wanted, eps=eps, rms=rms, p=p
        )


class NormBackward(_NormKernel):
    outputs = writes_any_float = (
        "grad_residual",
        "grad_weight",
        "grad_shift",
        "grad_x",
        "grad_bias",
    )
    reads_any_float = ("grad", "grad_h", "h")

    def infer(
        self,
        grad: Layout,
        grad_h: Any,
        h: Layout,
        weight: Any,
        key: Any,
        call: Any,
        *,
        wanted: Wanted,
        **settings: Any,
    ) -> Any:
        row = h.shape[-1:]
        shapes = h.shape, row, row, h.shape, row
        return [t and Layout.dense(t, shape) for t, shape in zip(wanted, shapes, strict=True)]

    def definition(
        self,
        grad: Tensor,
        grad_h: Any,
        h: Tensor,
        weight: Any,
        key: Any,
        call: Any,
        *,
        wanted: Wanted,
        p: float,
        eps: float,
        rms: bool,
    ) -> Gradients:
        normalised, inverse_deviation = _normalised(h, eps, rms)
        grad = widen(grad)
        weighted = grad if weight is None else grad * weight
        inner = weighted - normalised * (weighted * normalised).mean(-1, True)
        total = inverse_deviation * (inner if rms else inner - weighted.mean(-1, True))
        total = total if grad_h is None else total + grad_h
        grad_x = drop(total, key, call, p)
        row = h.shape[-1:]
        return (
            total,
            (grad * normalised).sum_to_size(row) if wanted[1] else None,
            grad.sum_to_size(row) if wanted[2] else None,
            grad_x,
            grad_x.sum_to_size(row) if wanted[4] else None,
        )


NORM, ADD_NORM, NORM_BACKWARD = Norm(), AddNorm(), NormBackward()


def _norm_over(
    op: str, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Tensor:
    shape = as_ints([normalized_shape])
    given = [x.shape for x in (weight, bias) if x is not None]
    if not shape or any(each != shape for each in (input.shape[-len(shape) :], *given)):
        raise RuntimeError(
            f"{op}: normalized_shape {shape} must be the end of the input's shape "
            f"{tuple(input.shape)}, and the shape of weight and bias {[*map(tuple, given)]}."
        )
    x = autocast_up(input)
    if len(shape) > 1:
        x = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    check_row_operands(op, x, None, weight=weight, bias=bias)
    result = NORM(*packed(x, weight, bias), eps=float(eps), rms=op == "rms_norm")
    return result.view(input.shape) if len(shape) > 1 else result


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _norm_over("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`eps` defaults to the machine epsilon of the type that the sum is computed in."""
    if eps is None:
        eps = float(np.finfo(np.float64 if input.dtype is dtypes.float64 else np.float32).eps)
    return _norm_over("rms_norm", input, normalized_shape, weight, None, eps)


def bias_dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    p: float = 0.0,
    return_sum: bool = False,
    *,
    eps: float = 1e-5,
    training: bool = True,
) -> Any:
    """LayerNorm of h = residual + dropout(x + bias), as one kernel. `return_sum` adds h."""
    op = "bias_dropout_add_layer_norm"
    if x.ndim == 0:
        raise RuntimeError(f"{op}: x is 0-d, so it has no row to normalise.")
    check_row_operands(op, x, residual, bias=bias, ln_weight=ln_weight, ln_bias=ln_bias)
    key, call, p = dropout_draw(op, x, p, training)
    operands = packed(autocast_up(residual), ln_weight, ln_bias, x, bias)
    result, h = ADD_NORM.all_outputs(*operands, key, call, p=p, eps=float(eps), rms=False)
    return (autocast_down(result), h) if return_sum else autocast_down(result)
