"""Writing in place, and what that does to history.

A write through a view changes the history of its base. The base's other views notice the next
time that they are used: see `TensorBase._current_edge`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.dtypes import Number
from minifw.core.layout import Layout, broadcast_shapes
from minifw.core.op import describe, output_layouts
from minifw.core.state import state
from minifw.core.tape import Gradients, Leaf, Record
from minifw.core.tensor_base import TensorBase, allocate
from minifw.ops import arithmetic, comparison, unary
from minifw.ops.elementwise import (
    COPY,
    Elementwise,
    TensorLike,
    as_operand,
    check_keeps_imaginary_part,
)
from minifw.ops.views import AS_COMPLEX, AS_REAL, window_of

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Write(Record):
    """The history of a base after a window of it was overwritten. Inputs: old base, new values."""

    __slots__ = ("shift", "window")
    window: Layout
    shift: int

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        (grad,) = grads
        assert grad is not None
        base, start = self.layouts[0], max(-self.shift, 0)
        size = start + max(base.extent, self.shift + self.window.extent)
        if size == base.numel:
            whole = allocate(grad._storage.backend, base).copy_(grad)
        else:  # through as_strided, a window can cover memory that is not the base's
            whole = window_of(grad.new_zeros(size), base, start).copy_(grad)
        window = window_of(whole, self.window, self.shift)
        written = window.clone() if needs[1] else None
        if needs[0]:
            window.zero_()
        return whole, written


def _base_of(tensor: Tensor) -> Tensor:
    base, writes = tensor._base, tensor._storage.writes
    return base if base is not None and base._storage.writes is writes else tensor


def is_recorded(op: str, target: Tensor, sources: Sequence[TensorLike]) -> bool:
    """Whether a write joins the tape. Raises if it may not be made at all."""
    if target._layout.overlaps_itself:
        raise RuntimeError(
            f"{op}: more than one element of the written-to tensor refers to a single memory "
            f"location (shape {target._layout.shape}, strides {target.stride()}). Clone it first."
        )
    if not (state.grad_enabled and target.dtype.is_differentiable):
        return False
    base = _base_of(target)
    if base._edge is not None and isinstance(base._edge[0], Leaf):
        raise RuntimeError(
            f"{op}: a leaf Variable that requires grad, or a view of one, is being used in an "
            "in-place operation. Write under minifw.no_grad(), or use the out-of-place op."
        )
    if base._edge is not None and target._current_edge() is None:
        raise RuntimeError(
            f"{op}: a view was created in no_grad mode and is being modified in place with grad "
            "mode enabled. Make the view and write to it in the same mode."
        )
    return any(map(_has_history, (base, *sources)))


def _check_fits(op: str, target: Tensor, shape: Sequence[int]) -> None:
    if broadcast_shapes(op, target._layout.shape, tuple(shape)) != target._layout.shape:
        raise RuntimeError(
            f"{op}: an in-place op cannot grow its target, but {tuple(shape)} does not "
            f"broadcast to {target._layout.shape}."
        )


def _check_result(op: str, target: Tensor, result: Layout) -> None:
    _check_fits(op, target, result.shape)
    if result.dtype.category > target.dtype.category:
        raise RuntimeError(f"{op}: result type {result.dtype} can't be cast to {target.dtype}.")


def clashes(target: Tensor, source: TensorLike) -> bool:
    """Whether a kernel could overwrite part of `source` before it has read that part."""
    if not isinstance(source, TensorBase):
        return False
    read, written = source._storage, target._storage
    if read.backend is not written.backend:
        return False
    if read.writes is not written.writes:
        # While tracing, new storages have no addresses, and only share memory with themselves.
        have_addresses = read.owner is not None and written.owner is not None
        if not (have_addresses and -read.nbytes < read.pointer - written.pointer < written.nbytes):
            return False
    start, own_start = source._pointer, target._pointer
    if start == own_start and source._layout == target._layout:
        return False
    ends = start + source._layout.nbytes, own_start + target._layout.nbytes
    return max(start, own_start) < min(ends)


def _has_history(value: TensorLike) -> bool:
    return isinstance(value, TensorBase) and value.requires_grad


def shares_memory(target: Tensor, source: TensorLike) -> bool:
    is_alias = isinstance(source, TensorBase) and source._storage.writes is target._storage.writes
    return is_alias or clashes(target, source)


def _record_write(base: Tensor, target: Tensor, src: TensorLike) -> None:
    """Between a complex tensor and a real one, the write is told in terms of the real pairs."""
    if base.dtype.is_complex is target.dtype.is_complex:
        edge = src._current_edge() if isinstance(src, TensorBase) else None
        record = Write([base._edge, edge], [base._layout, describe(src)])
        record.window, record.shift = target._layout, target._offset - base._offset
        base._set_history((record, 0))
    elif base.dtype.is_complex:
        pairs = AS_REAL(base)
        _record_write(pairs, target, src)
        base._set_history(AS_COMPLEX(pairs)._edge)
    else:
        values = AS_REAL(src.to(target.dtype)) if isinstance(src, TensorBase) else src
        _record_write(base, AS_REAL(target), values)


def copy_(target: Tensor, src: TensorLike, non_blocking: bool = False) -> Tensor:
    (src,) = COPY.operands([as_operand("copy_", src)], target)
    recorded = is_recorded("copy_", target, [src])
    if isinstance(src, TensorBase):
        _check_fits("copy_", target, src.shape)
        check_keeps_imaginary_part("copy_", src.dtype, target.dtype)
        src = src.clone() if clashes(target, src) else src.to(target.device)
    if recorded:
        _record_write(_base_of(target), target, src)
    return COPY(src, out=target)


def update(target: Tensor, op: Elementwise, *others: TensorLike) -> Tensor:
    """`target = op(target, *others)`, in target's own memory."""
    name = f"{op.name}_"
    operands = op.operands([target, *others])
    (result,) = output_layouts(op, tuple(map(describe, operands)))
    _check_result(name, target, result)
    if not is_recorded(name, target, operands):
        if any(clashes(target, other) for other in operands):
            return COPY(op(*operands), out=target)
        return op(*operands, out=target)
    rules = [rule for index, rule in op.rules.items() if _has_history(operands[index])]
    if any(op.inputs[0] in rule.names for rule in rules):
        # A gradient needs the old values, which are about to be overwritten.
        before = target.clone()
        operands = [before if operand is target else operand for operand in operands]
    first = operands[0]
    is_whole = _base_of(target) is target and result.dtype is target.dtype
    if is_whole and not any(shares_memory(target, other) for other in operands[1:]):
        op.apply([first._alias(first._edge), *operands[1:]], {}, [target], tapes_out=True)
        target._set_history(target._edge)
        return target
    values = op(*operands).to(target.dtype)
    if _base_of(target) is not target:
        return copy_(target, values)
    target._set_history(values._edge)
    return COPY(values, out=target)


def fill_(input: Tensor, value: TensorLike) -> Tensor:
    comparison.check_fill_value("fill_", input, value)
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    return copy_(input, 0)


def add_(input: Tensor, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    return update(input, arithmetic.ADD, arithmetic.scaled(input, other, alpha))


def sub_(input: Tensor, other: TensorLike, *, alpha: Number = 1) -> Tensor:
    return update(input, arithmetic.SUB, arithmetic.scaled(input, other, alpha))


def mul_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, arithmetic.MUL, other)


def div_(input: Tensor, other: TensorLike, *, rounding_mode: str | None = None) -> Tensor:
    return update(input, arithmetic.division(rounding_mode), other)


def floor_divide_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, arithmetic.FLOOR_DIVIDE, other)


def remainder_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, arithmetic.REMAINDER, other)


def fmod_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, arithmetic.FMOD, other)


def pow_(input: Tensor, exponent: TensorLike) -> Tensor:
    arithmetic.check_exponent("pow_", input, exponent)
    return update(input, arithmetic.POW, exponent)


def bitwise_and_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, comparison.BITWISE_AND, other)


def bitwise_or_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, comparison.BITWISE_OR, other)


def bitwise_xor_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, comparison.BITWISE_XOR, other)


def bitwise_left_shift_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, comparison.LEFT_SHIFT, other)


def bitwise_right_shift_(input: Tensor, other: TensorLike) -> Tensor:
    return update(input, comparison.RIGHT_SHIFT, other)


def _in_place(op: Elementwise) -> Callable[[Tensor], Tensor]:
    def method(input: Tensor) -> Tensor:
        return update(input, op)

    method.__name__ = method.__qualname__ = f"{op.name}_"
    return method


abs_, neg_, sign_ = map(_in_place, (unary.ABS, unary.NEG, unary.SIGN))
sqrt_, rsqrt_, reciprocal_ = map(_in_place, (unary.SQRT, unary.RSQRT, unary.RECIPROCAL))
exp_, log_, log1p_ = map(_in_place, (unary.EXP, unary.LOG, unary.LOG1P))
sin_, cos_, tanh_, sigmoid_ = map(_in_place, (unary.SIN, unary.COS, unary.TANH, unary.SIGMOID))
erfinv_ = _in_place(unary.ERFINV)


def floor_(input: Tensor) -> Tensor:
    return copy_(input, unary.floor(input))


def ceil_(input: Tensor) -> Tensor:
    return copy_(input, unary.ceil(input))


def round_(input: Tensor, *, decimals: int = 0) -> Tensor:
    return copy_(input, unary.round(input, decimals=decimals))


def square_(input: Tensor) -> Tensor:
    return pow_(input, 2)


def lerp_(input: Tensor, end: Tensor, weight: TensorLike) -> Tensor:
    return update(input, arithmetic.LERP, end, weight)


def addcmul_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return add_(input, arithmetic.joined(arithmetic.MUL, input, tensor1, tensor2, value))


def addcdiv_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return add_(input, arithmetic.joined(arithmetic.DIV, input, tensor1, tensor2, value))


def clamp_(input: Tensor, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    arithmetic.check_bounds("clamp_", input, min, max)
    if min is not None and max is not None and any(isinstance(x, TensorBase) for x in (min, max)):
        # Of two writes, the first could round or wrap its result, or change `max`.
        operands: list[Any] = [input, min, max]
        clamped = arithmetic.clamp(*(x.clone() if shares_memory(input, x) else x for x in operands))
        _check_result("clamp_", input, clamped._layout)
        return copy_(input, clamped)
    if min is not None:
        update(input, arithmetic.CLAMP_MIN, min)
    return input if max is None else update(input, arithmetic.CLAMP_MAX, max)


def clamp_min_(input: Tensor, min: TensorLike) -> Tensor:
    return clamp_(input, min=min)


def clamp_max_(input: Tensor, max: TensorLike) -> Tensor:
    return clamp_(input, max=max)


def masked_fill_(input: Tensor, mask: Tensor, value: TensorLike) -> Tensor:
    comparison.check_fill_value("masked_fill_", input, value)
    return update(input, comparison.MASKED_FILL, mask, value)
