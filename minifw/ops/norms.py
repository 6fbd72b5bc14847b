"""LayerNorm and RMSNorm, alone and fused with the residual add before them.

With n the normalised row, r its reciprocal deviation and g = grad * weight:

    grad_h = r * (g - mean(g) - n * mean(g * n))        (RMSNorm has no mean(g) term)

Backward computes the row's statistics again. It reads the row anyway, so none are saved.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.layout import Layout, as_ints
from minifw.core.modes import autocast_up
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tape import Edge, Gradients, Record
from minifw.ops.activations import RELU
from minifw.ops.checks import as_number, check_floating
from minifw.ops.comparison import where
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


class Quantisation(NamedTuple):
    """int8 of clamp(round(scale * y), low, high). NaN becomes 0."""

    scale: float
    low: float
    high: float
    ties_away: bool

    def of(self, y: Tensor) -> Tensor:
        scaled = y.detach() * self.scale
        scaled = where(scaled.isnan(), 0, scaled.clamp(self.low, self.high))
        if not self.ties_away:
            return scaled.round().to(dtypes.int8)
        whole = scaled.to(dtypes.int8)  # a cast rounds towards zero
        return whole + (2 * (scaled - whole)).to(dtypes.int8)


# Besides `eps` and `rms`, a norm's settings may be left out. `stored` is how the result is written:
# in a float type, by a Quantisation, or if None, in the type of the row.
DEFAULTS = {"p": 0.0, "act": None, "alpha": 1.0, "stored": None}


def result_layout(row: dtypes.dtype, shape: Sequence[int], stored: Any) -> Layout:
    return Layout.dense(dtypes.int8 if isinstance(stored, Quantisation) else stored or row, shape)


def _normalised(h: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor]:
    centred = widen(h) if rms else widen(h) - widen(h).mean(-1, True)
    inverse_deviation = ((centred**2).mean(-1, True) + eps).rsqrt()
    return centred * inverse_deviation, inverse_deviation


class NormKernel(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        settings: dict[str, Any] = {**DEFAULTS, **signature.settings}
        is_quantised = isinstance(settings["stored"], Quantisation)
        *numbers, ties_away = settings["stored"] if is_quantised else (0.0, 0.0, 0.0, False)
        settings.update(dropout_settings(settings["p"]), quantisation=numbers, ties_away=ties_away)
        return settings


class Norm(NormKernel):
    reads_any_float = ("x",)
    writes_any_float = ("out",)

    def infer(self, x: Layout, weight: Any, shift: Any, **settings: Any) -> Layout:
        return result_layout(x.dtype, x.shape, settings.get("stored"))

    def definition(
        self, x: Tensor, weight: Any, shift: Any, *, eps: float, rms: bool, stored: Any = None
    ) -> Tensor:
        result = _normalised(x, eps, rms)[0]
        result = result if weight is None else result * weight
        result = result if shift is None else result + shift
        return stored.of(result) if isinstance(stored, Quantisation) else result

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
        inputs = grad.contiguous(), None, x, weight, None, None, None
        return NORM_BACKWARD.all_outputs(*inputs, wanted=wanted, eps=eps, rms=rms)[:3]


class AddNorm(NormKernel):
    """h = alpha * residual + drop(act(x + bias)), and the norm of h. All but x may be absent.

    `act` is None or "relu". Only a relu has the third output: which elements passed it.
    """

    outputs = ("out", "h", "passed")
    statistics = ("passed",)
    writes_any_float = ("out",)

    def infer(
        self,
        residual: Any,
        weight: Any,
        shift: Any,
        x: Layout,
        bias: Any,
        key: Any,
        call: Any,
        **settings: Any,
    ) -> Any:
        h = Layout.dense(dtypes.promote_types(x.dtype, (residual or x).dtype), x.shape)
        passed = [h._replace(dtype=dtypes.bool)] if settings.get("act") else []
        return [result_layout(h.dtype, h.shape, settings.get("stored")), h, *passed]

    def definition(
        self,
        residual: Any,
        weight: Any,
        shift: Any,
        x: Tensor,
        bias: Any,
        key: Any,
        call: Any,
        *,
        p: float = 0.0,
        act: str | None = None,
        alpha: float = 1.0,
        **settings: Any,
    ) -> Any:
        z = widen(x) if bias is None else widen(x) + bias
        h, element = drop(RELU(z) if act else z, key, call, p), x.dtype
        if residual is not None:
            h, element = h.add(residual, alpha=alpha), dtypes.promote_types(element, residual.dtype)
        h = h.to(
            element
        )  # the statistics are those of h as stored, which is all that backward sees
        return NORM.definition(h, weight, shift, **settings), h, ~(z <= 0) if act else None

    def extend_tape(
        self,
        edges: Sequence[Edge | None],
        layouts: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> Record | None:
        """Fill in what the call left out, since `gradients` asks for it."""
        outputs = (*outputs, None)[:3]
        return super().extend_tape(edges, layouts, inputs, outputs, {**DEFAULTS, **settings})

    def gradients(
        self,
        grads: Gradients,
        h: Tensor,
        passed: Any,
        weight: Any,
        key: Any,
        call: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        p: float,
        alpha: float,
        eps: float,
        rms: bool,
    ) -> Gradients:
        grad, grad_h, _ = grads
        if grad is None:
            grad, needs = h.new_zeros(h.shape), [needs[0], False, False, *needs[3:]]
        wanted = wanted_types(layouts, needs, *range(5))
        if not any(wanted):  # only h is used, and only the norm's vectors learn
            return ()
        inputs = *packed(grad, grad_h), h, weight, key, call, passed
        is_plain_sum = key is None and passed is None and alpha == 1 and wanted[0] is wanted[3]
        if is_plain_sum:  # both addends have the same gradient, so it is written once
            wanted = (*wanted[:3], None, wanted[4])
        found = NORM_BACKWARD.all_outputs(
            *inputs, wanted=wanted, eps=eps, rms=rms, p=p, alpha=alpha
        )
        return (*found[:3], found[0], found[4]) if is_plain_sum else found


class NormBackward(NormKernel):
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
        passed: Any,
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
        passed: Any,
        *,
        wanted: Wanted,
        eps: float,
        rms: bool,
        p: float = 0.0,
        alpha: float = 1.0,
    ) -> Gradients:
        normalised, inverse_deviation = _normalised(h, eps, rms)
        grad = widen(grad)
        weighted = grad if weight is None else grad * weight
        inner = weighted - normalised * (weighted * normalised).mean(-1, True)
        total = inverse_deviation * (inner if rms else inner - weighted.mean(-1, True))
        total = total if grad_h is None else total + grad_h
        grad_x = drop(total, key, call, p)
        grad_x = grad_x if passed is None else where(passed, grad_x, 0)
        row = h.shape[-1:]
        return (
            total if alpha == 1 else total * alpha,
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
    given = [x._layout.shape for x in (weight, bias) if x is not None]
    if not shape or {input._layout.shape[-len(shape) :], *given} != {shape}:
        raise RuntimeError(
            f"{op}: normalized_shape {shape} must be the end of the input's shape "
            f"{tuple(input.shape)}, and the shape of weight and bias {given}."
        )
    x = autocast_up(input)
    if len(shape) > 1:
        x = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    check_floating(op, x=x, weight=weight, bias=bias)
    result = NORM(*packed(x, weight, bias), eps=as_number(op, "eps", eps), rms=op == "rms_norm")
    return result.view(input.shape)._as_own() if len(shape) > 1 else result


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


def autocast_type(x: Tensor) -> dtypes.dtype | None:
    """Under autocast, the half type that a fused norm of `x` is written in."""
    return None if x.dtype is dtypes.float64 else state.autocast.get(x.device.type)


def add_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    vectors: Mapping[str, Tensor | None],
    *,
    eps: float,
    rms: bool = False,
    p: float = 0.0,
    training: bool = True,
    quantisation: Quantisation | None = None,
    **settings: Any,
) -> Sequence[Tensor]:
    """The norm and h. `vectors` are the weight, shift and bias, under the names that `op` uses."""
    if x.ndim == 0:
        raise RuntimeError(f"{op}: x is 0-d, so it has no row to normalise.")
    check_row_operands(op, x, residual, **vectors)
    weight, shift, bias = vectors.values()
    key, call, p = dropout_draw(op, x, p, training)
    widest = residual if residual is not None and residual.dtype is dtypes.float64 else x
    norm: dict[str, Any] = {
        "eps": as_number(op, "eps", eps),
        "rms": rms,
        "stored": quantisation or autocast_type(widest),
    }
    if residual is None and bias is None and key is None:
        return NORM(*packed(x, weight, shift), **norm), x
    x = autocast_up(x) if residual is None else x  # h takes the wider of their types
    operands = packed(autocast_up(residual), weight, shift, x, bias)
    return ADD_NORM.all_outputs(*operands, key, call, p=p, **norm, **settings)[:2]
