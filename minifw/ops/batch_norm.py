"""Batch norm, alone and fused with the add and the activation after it.

It is two ops. `ChannelMoments` measures a batch, and `BatchNorm` applies statistics, whether those
or the running ones. So the running statistics can be updated before the residual even exists.

With n the normalised x, r its reciprocal deviation, g the gradient before the activation, and
means taken per channel:

    grad_x = r * weight * (g - mean(g) - n * mean(g * n))     (given statistics: r * weight * g)
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tape import Edge, Gradients, Record
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.channel_statistics import (
    CHANNEL_MOMENTS,
    TRACK,
    moments_of,
    other_dims,
    per_channel,
)
from minifw.ops.checks import as_number, check_act, check_floating
from minifw.ops.dropout import Wanted, packed, wanted_types
from minifw.ops.elementwise import TensorLike, widen
from minifw.ops.saturating import SATURATING
from minifw.ops.windows import image_layout, prefers_channels_last, stored_as
from minifw.ops.writes import update

if TYPE_CHECKING:
    from minifw._tensor import Tensor

ACTS = {**ACTIVATIONS, **SATURATING}


def _centred(x: Tensor, mean: Any) -> Tensor:
    return widen(x) if mean is None else widen(x) - per_channel(widen(mean), x.ndim)


def _scaled(x: Tensor, weight: Any, variance: Any, eps: float) -> Tensor:
    scale = None if variance is None else (widen(variance) + eps).rsqrt()
    if weight is not None:
        scale = widen(weight) if scale is None else scale * weight
    return x if scale is None else x * per_channel(scale, x.ndim)


def _before_activation(
    centred: Tensor, weight: Any, bias: Any, residual: Any, variance: Any, eps: float
) -> Tensor:
    z = _scaled(centred, weight, variance, eps)
    z = z if bias is None else z + per_channel(widen(bias), z.ndim)
    return z if residual is None else z + residual


class _ChannelKernel(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        act = signature.settings["act"]
        forward, backward = ACTS.get(act, (None, None))
        return {
            **signature.settings,
            "activation": forward.expression if forward else "x",
            "activation_backward": backward.expression if backward else "grad",
            "slope_from_output": act in SATURATING,
        }


class BatchNorm(_ChannelKernel):
    """act((x - mean) / sqrt(variance + eps) * weight + bias + residual). Any part may be absent.

    With `training`, mean and variance are x's own, and the gradient of x follows them too.
    """

    def infer(
        self, x: Layout, weight: Any, bias: Any, residual: Any, mean: Any, variance: Any, **_: Any
    ) -> Layout:
        element = dtypes.promote_types(x.dtype, residual.dtype) if residual else x.dtype
        return image_layout(element, x.shape, prefers_channels_last(x))

    def definition(
        self,
        x: Tensor,
        weight: Any,
        bias: Any,
        residual: Any,
        mean: Any,
        variance: Any,
        *,
        training: bool,
        eps: float,
        act: str | None,
    ) -> Tensor:
        z = _before_activation(_centred(x, mean), weight, bias, residual, variance, eps)
        return ACTS[act].forward(z) if act else z

    def extend_tape(
        self,
        edges: Sequence[Edge | None],
        layouts: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> Record | None:
        """Keep only what these settings read, so that the rest can be freed or written to."""
        record = super().extend_tape(edges, layouts, inputs, outputs, settings)
        assert record is not None and record.saved is not None
        _, weight, _, residual, mean, _ = inputs
        scales, act = weight is not None or mean is not None, settings["act"]
        reads_output = act in SATURATING and (residual is not None or not scales)
        recomputes = act is not None and not reads_output
        reads = {"out": reads_output, "x": scales or recomputes}
        reads.update(bias=recomputes, residual=recomputes)
        record.saved.update({name: None for name in reads if not reads[name]})
        return record

    def gradients(
        self,
        grad: Tensor,
        x: Any,
        weight: Any,
        bias: Any,
        residual: Any,
        mean: Any,
        variance: Any,
        out: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        training: bool,
        eps: float,
        act: str | None,
    ) -> Gradients:
        # With no scale, x gets what the residual gets. With no activation, that is `grad` itself.
        scales = weight is not None or mean is not None
        to_x, to_weight, to_bias, to_residual = wanted_types(layouts, needs, *range(4))
        if not scales:
            to_x, to_residual = None, grad.dtype if to_x else to_residual
        wanted = to_x, to_weight, to_bias, to_residual if act else None
        found: Sequence[Any] = [None] * 4
        if any(wanted):
            packed_grad = stored_as(grad, prefers_channels_last(layouts[0]))
            operands = packed_grad, None, x, weight, bias, residual, mean, variance, out
            found = BATCH_NORM_BACKWARD.all_outputs(
                *operands, wanted=wanted, training=training, eps=eps, act=act
            )
        grad_residual = found[3] if act else grad
        return found[0] if scales else grad_residual, found[1], found[2], grad_residual


class BatchNormBackward(_ChannelKernel):
    """The activation's slope comes from `out` if that is given, or else from x once more.

    A result with two users has two gradients. The compiler may leave it to this op to add them.
    """

    outputs = ("grad_x", "grad_weight", "grad_bias", "grad_residual")

    def infer(
        self,
        grad: Layout,
        other_grad: Any,
        x: Any,
        weight: Any,
        bias: Any,
        residual: Any,
        mean: Any,
        variance: Any,
        out: Any,
        *,
        wanted: Wanted,
        **_: Any,
    ) -> Any:
        whole = image_layout(grad.dtype, grad.shape, prefers_channels_last(grad))
        vector = Layout.dense(grad.dtype, grad.shape[1:2])
        layouts = whole, vector, vector, whole
        return [t and each._replace(dtype=t) for t, each in zip(wanted, layouts, strict=True)]

    def definition(
        self,
        grad: Tensor,
        other_grad: Any,
        x: Any,
        weight: Any,
        bias: Any,
        residual: Any,
        mean: Any,
        variance: Any,
        out: Any,
        *,
        wanted: Wanted,
        training: bool,
        eps: float,
        act: str | None,
    ) -> Gradients:
        if training and state.grad_enabled:  # a second derivative must follow them back to x
            mean, variance = moments_of(x)
        g, dims = widen(grad if other_grad is None else grad + other_grad), other_dims(grad)
        centred: Any = None if x is None else _centred(x, mean)
        if act:
            if out is None:
                z = _before_activation(centred, weight, bias, residual, variance, eps)
                out = ACTS[act].forward(z) if act in SATURATING else z
            g = ACTS[act].backward(g, out)
        inner, grad_weight = g, None
        grad_bias = g.sum(dims) if training or wanted[2] else None
        if training or wanted[1]:
            normalised = _scaled(centred, None, variance, eps)
            grad_weight = (g * normalised).sum(dims)
        if training:
            assert grad_weight is not None and grad_bias is not None
            count = math.prod(g.shape[dim] for dim in dims)
            shift, slope = (per_channel(t / count, g.ndim) for t in (grad_bias, grad_weight))
            inner = g - shift - normalised * slope
        grad_x = _scaled(inner, weight, variance, eps) if wanted[0] else None
        return grad_x, grad_weight, grad_bias, g


BATCH_NORM, BATCH_NORM_BACKWARD = BatchNorm(), BatchNormBackward()


def check_channel_operands(op: str, x: Tensor, residual: Tensor | None, **vectors: Any) -> None:
    """`residual` is a float tensor of x's shape, and each vector has a value per channel."""
    check_floating(op, x=x, residual=residual, **vectors)
    if residual is not None and residual.shape != x.shape:
        raise RuntimeError(
            f"{op}: the residual has shape {tuple(residual.shape)}, but must equal that of the "
            f"result, {tuple(x.shape)}."
        )
    for name, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[1:2]:
            raise RuntimeError(
                f"{op}: {name} has shape {tuple(vector.shape)}, but must have one value for each "
                f"of the {x.shape[1]} channels of {tuple(x.shape)}. Channels are dimension 1."
            )
        if vector is not None and vector.dtype not in (x.dtype, dtypes.widened(x.dtype)):
            raise RuntimeError(
                f"{op}: {name} is {vector.dtype}, but the input is {x.dtype}. Cast with .to(dtype)."
            )


def apply_channels(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    *,
    training: bool = False,
    eps: float = 0.0,
    act: str | None = None,
) -> Tensor:
    """`BatchNorm`, after packing the operands in x's order."""
    channels_last = prefers_channels_last(x._layout)
    residual = None if residual is None else stored_as(residual, channels_last)
    operands = stored_as(x, channels_last), *packed(weight, bias), residual, *packed(mean, variance)
    return BATCH_NORM(*operands, training=training, eps=eps, act=act)


def _batch_norm(
    op: str,
    x: Tensor,
    residual: Tensor | None,
    running: tuple[Any, Any],
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: TensorLike,
    eps: float,
    act: str | None,
) -> Tensor:
    if x.ndim < 2 or x.shape[1] == 0:
        raise RuntimeError(f"{op}: expected an input of (N, C, ...), C > 0, not {tuple(x.shape)}.")
    check_act(op, act, ACTS)
    check_channel_operands(
        op, x, residual, running_mean=running[0], running_var=running[1], weight=weight, bias=bias
    )
    tracked = [each for each in running if each is not None]
    if len(tracked) == 1:
        raise ValueError(f"{op}: give both running_mean and running_var, or neither.")
    if not (tracked or training):
        raise RuntimeError(f"{op}: running_mean and running_var are needed unless training=True.")
    if state.grad_enabled and any(each.requires_grad for each in tracked):
        raise RuntimeError(f"{op}: running statistics cannot require grad. Make them buffers.")
    eps = as_number(op, "eps", eps)
    if eps < 0:
        raise ValueError(f"{op}: eps must not be negative, but got {eps}.")
    count = math.prod(x.shape[dim] for dim in other_dims(x))
    if training and count == 1:
        raise ValueError(
            f"{op}: training needs more than 1 value per channel, but the input is "
            f"{tuple(x.shape)}. Use a larger batch, or call .eval()."
        )
    x = stored_as(x, prefers_channels_last(x._layout))
    statistics: Sequence[Any] = running
    measures = bool(training and count)
    if measures:
        statistics = CHANNEL_MOMENTS.all_outputs(x.detach())
        corrections = 1.0, count / (count - 1)  # the tracked variance is the unbiased one
        for target, batch, correction in zip(tracked, statistics, corrections, strict=False):
            update(target.detach(), TRACK, batch, correction, momentum)
    return apply_channels(
        x, weight, bias, residual, *statistics, training=measures, eps=eps, act=act
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: TensorLike = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel. Training uses the batch's statistics, and moves the running ones."""
    rest = (running_mean, running_var), weight, bias, training, momentum, eps
    return _batch_norm("batch_norm", input, None, *rest, None)


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: TensorLike = 0.1,
    act: str | None = "relu",
    *,
    eps: float = 1e-5,
) -> Tensor:
    """act(batch_norm(x)), in as many passes over memory as batch norm alone."""
    rest = (running_mean, running_var), weight, bias, training, momentum, eps
    return _batch_norm("batch_norm_act", x, None, *rest, act)


def batch_norm_add_act(
    x: Tensor,
    residual: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: TensorLike = 0.1,
    act: str | None = "relu",
    *,
    eps: float = 1e-5,
) -> Tensor:
    """act(batch_norm(x) + residual). The residual stays out of the statistics."""
    rest = (running_mean, running_var), weight, bias, training, momentum, eps
    return _batch_norm("batch_norm_add_act", x, residual, *rest, act)
