"""Rounding floats to a grid, with gradients that pass straight through the rounding."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.dtypes import dtype
from minifw.core.layout import broadcast_shapes, check_dim
from minifw.core.state import state
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import as_number, check_floating
from minifw.ops.comparison import where
from minifw.ops.elementwise import Elementwise, TensorLike, floating, widen
from minifw.ops.fusion_group import fusion_group

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _like_first(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    """A float32 scale neither widens a half result nor is rounded to a half type."""
    return [dtypes.widened(inputs[0].dtype)] * len(inputs), inputs[0].dtype


def _level(x: Any, scale: Any, zero_point: Any) -> Any:
    """PyTorch multiplies by the reciprocal, and near a tie a division would round the other way."""
    return np.rint(x * (1 / scale)) + zero_point


def _fake_quantize(x: Any, scale: Any, zero_point: Any, qmin: Any, qmax: Any) -> Any:
    return (np.clip(_level(x, scale, zero_point), qmin, qmax) - zero_point) * scale


def _unless_clipped(values: Any, x: Any, scale: Any, zero_point: Any, qmin: Any, qmax: Any) -> Any:
    level = _level(x, scale, zero_point)
    return np.where((qmin <= level) & (level <= qmax), values, 0)


def _straight_through(
    grad: Tensor, x: Tensor, scale: TensorLike, zero_point: TensorLike, qmin: int, qmax: int
) -> Tensor:
    return UNLESS_CLIPPED(grad, x.detach(), scale, zero_point, qmin, qmax)


_LEVEL = "rint(x * (1 / scale)) + zero_point"
FAKE_QUANTIZE = Elementwise(
    "fake_quantize",
    _fake_quantize,
    f"(minimum(maximum({_LEVEL}, qmin), qmax) - zero_point) * scale",
    _like_first,
    "x scale zero_point qmin qmax",
    x=_straight_through,
)
UNLESS_CLIPPED = Elementwise(
    "fake_quantize_backward",
    _unless_clipped,
    f"qmin <= {_LEVEL} && {_LEVEL} <= qmax ? values : 0",
    _like_first,
    "values x scale zero_point qmin qmax",
    values=_straight_through,
)
# By way of float64, so that a whole exponent gives an exact float32 on every device.
POWER_OF_TWO = Elementwise(
    "power_of_two",
    lambda x: np.exp2(x.astype(np.float64)),
    "pow(2.0, double(x))",
    floating,
    x=lambda grad, out: grad * out * math.log(2),
)


class LearnedScale(Elementwise):
    """TQT and LSQ. They differ in the `margin` beyond the range that still counts as inside."""

    def __init__(self) -> None:
        def reference(x: Any, scale: Any, zero_point: Any, qmin: Any, qmax: Any, *_: Any) -> Any:
            return (np.rint(np.clip(x / scale + zero_point, qmin, qmax)) - zero_point) * scale

        super().__init__(
            "learned_scale",
            reference,
            "(rint(minimum(maximum(x / scale + zero_point, qmin), qmax)) - zero_point) * scale",
            _like_first,
            "x scale zero_point qmin qmax margin grad_scale",
        )

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        scale: Tensor,
        zero_point: TensorLike,
        qmin: int,
        qmax: int,
        margin: float,
        grad_scale: float,
        needs: Sequence[bool],
    ) -> Any:
        def both() -> list[Tensor | None]:
            wide = dtypes.widened(x.dtype)
            zero = zero_point.to(wide) if isinstance(zero_point, TensorBase) else zero_point
            place = widen(x) / scale.to(wide) + zero
            inside = (place >= qmin - margin) & (place <= qmax + margin)
            slope = place.clamp(qmin, qmax).round() - where(inside, place, zero)
            parts = where(inside, grad, 0), grad * slope * grad_scale
            return [part if need else None for part, need in zip(parts, needs, strict=False)]

        return fusion_group(both)


LEARNED_SCALE = LearnedScale()


def check_range(op: str, low: int, high: int) -> None:
    if not (isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral)):
        raise TypeError(f"{op}: the range must be two ints, not {low!r} and {high!r}.")
    if low > high:
        raise RuntimeError(f"{op}: the range's lower end {low} is above its upper end {high}.")


def check_scale(op: str, scale: TensorLike) -> None:
    """A tensor's values are taken on trust: reading them would wait for the GPU."""
    if isinstance(scale, TensorBase):
        check_floating(op, scale=scale)
    elif not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
        raise ValueError(f"{op}: a scale must be a positive number or a Tensor, not {scale!r}.")


def check_zero_point(op: str, zero_point: TensorLike, low: int, high: int) -> None:
    if isinstance(zero_point, TensorBase):
        if zero_point.dtype.category != dtypes.INTEGER:
            raise RuntimeError(
                f"{op}: zero_point must hold integers, not {zero_point.dtype}. Use .round().int()."
            )
    elif not isinstance(zero_point, numbers.Integral):
        raise TypeError(f"{op}: zero_point must be an int or a Tensor, not {zero_point!r}.")
    elif not low <= int(zero_point) <= high:
        raise RuntimeError(f"{op}: zero_point {zero_point} must be between {low} and {high}.")


def _check_given(op: str, **tensors: Tensor | None) -> None:
    """`check_floating` takes None for an optional argument."""
    for name, x in tensors.items():
        if x is None:
            raise TypeError(f"{op}: {name} must be a Tensor, not None.")
    check_floating(op, **tensors)


def _fixed_grid(
    op: str, x: Tensor, shape: Sequence[int], scale: Any, zero_point: Any, qmin: int, qmax: int
) -> Tensor:
    check_range(op, qmin, qmax)
    check_scale(op, scale)
    check_zero_point(op, zero_point, qmin, qmax)
    given = scale, zero_point
    grid = (y if isinstance(y, numbers.Real) else y.detach().view(shape) for y in given)
    return FAKE_QUANTIZE(x, *grid, qmin, qmax)


def fake_quantize_per_tensor_affine(
    input: Tensor, scale: float | Tensor, zero_point: int | Tensor, quant_min: int, quant_max: int
) -> Tensor:
    """(clamp(round(input / scale) + zero_point) - zero_point) * scale, with ties to even.

    The gradient passes to `input` wherever the clamp changed nothing. `scale` gets none.
    """
    op = "fake_quantize_per_tensor_affine"
    _check_given(op, input=input)
    if any(isinstance(y, TensorBase) and y.numel() != 1 for y in (scale, zero_point)):
        raise RuntimeError(
            f"{op}: scale and zero_point must have one element each. For more, use "
            "fake_quantize_per_channel_affine."
        )
    return _fixed_grid(op, input, (), scale, zero_point, quant_min, quant_max)


def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """`fake_quantize_per_tensor_affine`, with a scale and a zero point for each index of `axis`."""
    op = "fake_quantize_per_channel_affine"
    _check_given(op, input=input, scale=scale)
    if scale.requires_grad and state.grad_enabled:
        raise RuntimeError(f"{op}: scale gets no gradient. Detach it, or learn it with quant.lsq.")
    axis = check_dim(op, axis, input.ndim)
    shapes = [tuple(getattr(y, "shape", ())) for y in (scale, zero_point)]
    if not input.ndim or shapes != [(input.shape[axis],)] * 2:
        raise RuntimeError(
            f"{op}: scale {shapes[0]} and zero_point {shapes[1]} must be vectors with an element "
            f"for each index of axis {axis} in {tuple(input.shape)}."
        )
    column = (input.shape[axis], *[1] * (input.ndim - axis - 1))
    return _fixed_grid(op, input, column, scale, zero_point, quant_min, quant_max)


def _check_spreads(op: str, x: Tensor, **parameters: TensorLike) -> None:
    for name, y in parameters.items():
        if isinstance(y, TensorBase) and broadcast_shapes(op, x.shape, y.shape) != x.shape:
            raise RuntimeError(
                f"{op}: {name} {tuple(y.shape)} must broadcast to x {tuple(x.shape)}."
            )


def tqt(x: Tensor, log2_scale: Tensor, qmin: int, qmax: int) -> Tensor:
    """Trained quantisation thresholds (Jain et al., 2020): clamp(round(x / s)) * s.

    s is 2 ** log2_scale, which broadcasts to `x` and gets a gradient.
    """
    _check_given("tqt", x=x, log2_scale=log2_scale)
    check_range("tqt", qmin, qmax)
    _check_spreads("tqt", x, log2_scale=log2_scale)
    exponent = log2_scale.to(dtypes.widened(x.dtype))
    return LEARNED_SCALE(x, POWER_OF_TWO(exponent), 0, qmin, qmax, 0.5, 1.0)


def lsq(
    x: Tensor,
    scale: Tensor,
    qmin: int,
    qmax: int,
    zero_point: int | Tensor = 0,
    grad_scale: float = 1.0,
) -> Tensor:
    """Learned step size quantisation (Esser et al., 2020).

    It is (round(clamp(x / scale + zero_point)) - zero_point) * scale. `scale` broadcasts to `x`,
    and its gradient is multiplied by `grad_scale`.
    """
    _check_given("lsq", x=x, scale=scale)
    check_range("lsq", qmin, qmax)
    check_zero_point("lsq", zero_point, qmin, qmax)
    _check_spreads("lsq", x, scale=scale, zero_point=zero_point)
    factor = as_number("lsq", "grad_scale", grad_scale)
    return LEARNED_SCALE(x, scale, zero_point, qmin, qmax, 0.0, factor)
