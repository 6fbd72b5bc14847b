"""Tensors built from pieces of others: joining, repeating, reordering, triangles."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout, as_ints, check_dim
from minifw.core.op import Op
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import arange
from minifw.ops.keywords import numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Cat(Op):
    """It has no kernel, so the compiler expands it into copies, and hands those to the parts'
    producers. Eager mode runs `CatAtOnce` instead.
    """

    takes_complex = True

    def infer(self, *parts: Layout, dim: int) -> Layout:
        shape = list(parts[0].shape)
        others = {(x.ndim, x.shape[:dim], x.shape[dim + 1 :]) for x in parts}
        if len(others) > 1:
            listed = ", ".join(str(x.shape) for x in parts)
            raise RuntimeError(
                f"cat: sizes must match except in dimension {dim}, but got {listed}."
            )
        shape[dim] = sum(x.shape[dim] for x in parts)
        return Layout.dense(functools.reduce(dtypes.promote_types, (x.dtype for x in parts)), shape)

    def definition(self, *parts: Tensor, dim: int) -> Tensor:
        layout = self.infer(*(x._layout for x in parts), dim=dim)
        whole = parts[0].new_empty(layout.shape, dtype=layout.dtype)
        for place, part in zip(whole.split([x.shape[dim] for x in parts], dim), parts, strict=True):
            place.copy_(part)
        return whole

    def gradients(self, grad: Tensor, layouts: Sequence[Layout], dim: int) -> Sequence[Tensor]:
        return grad.split([x.shape[dim] for x in layouts], dim)

    def run(self, backend: Backend, *operands: Any, **more: Any) -> None:
        Op.run(CAT_AT_ONCE, backend, *operands, **more)


class CatAtOnce(Cat):
    def __init__(self) -> None:
        super().__init__()
        self.name, self.kernel = "cat", "join_pieces"

    def reference(self, *parts: Array, dim: int, out: Array) -> None:
        np.concatenate(parts, dim, out=out, casting="unsafe")

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        return lambda parts, outputs: self.reference(*parts, out=outputs[0], **signature.settings)

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        parts, (whole,), dim = signature.inputs, signature.outputs, signature.settings["dim"]
        starts = itertools.accumulate((x.shape[dim] * whole.strides[dim] for x in parts), initial=0)
        places = (whole._replace(shape=x.shape) for x in parts)
        return {"places": list(zip(places, starts, strict=False))}


CAT, CAT_AT_ONCE = Cat(), CatAtOnce()


def check_list(op: str, tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, Sequence) or not all(isinstance(x, TensorBase) for x in tensors):
        raise TypeError(f"{op}: expected a list or a tuple of Tensors, as in {op}([a, b]).")


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    check_list("cat", tensors)
    if not tensors:
        raise ValueError("cat: expected a non-empty list of tensors.")
    if any(x.ndim == 0 for x in tensors):
        raise RuntimeError("cat: 0-d tensors cannot be concatenated. Use stack.")
    # As in PyTorch, a tensor of shape (0,) goes with any other shape.
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    element = functools.reduce(dtypes.promote_types, (x.dtype for x in tensors))
    return CAT(*parts, dim=check_dim("cat", dim, parts[0].ndim)).to(element)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    check_list("stack", tensors)
    if len({x.shape for x in tensors}) != 1:
        listed = ", ".join(str(tuple(x.shape)) for x in tensors) or "none"
        raise RuntimeError(f"stack: expected tensors of equal size, but got {listed}.")
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """Tile the whole tensor: ab becomes abab."""
    counts = as_ints(repeats)
    if len(counts) < input.ndim:
        raise RuntimeError(f"repeat: {counts} has fewer entries than shape {input.shape}.")
    if min(counts, default=0) < 0:
        raise RuntimeError(f"repeat: counts must not be negative, but got {counts}.")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spread = input.reshape([n for _, size in pairs for n in (1, size)])
    tiles = spread.expand([n for pair in pairs for n in pair])
    copied = tiles._copied_as(Layout.dense(input.dtype, tiles.shape))
    return copied.view([count * size for count, size in pairs])._as_own()


def _repeated_places(repeats: Tensor, size: int) -> Tensor:
    is_integer = repeats.dtype.category == dtypes.INTEGER
    if not is_integer or repeats.shape not in ((), (1,), (size,)) or (repeats < 0).any():
        raise RuntimeError(
            f"repeat_interleave: expected 1 or {size} integer counts, none negative, but got "
            f"{tuple(repeats.shape)}, {repeats.dtype}."
        )
    ends = repeats.expand(size).cumsum(0)
    total = int(ends[-1]) if size else 0
    # An element's place is the number of runs that have ended before it.
    return ends.new_zeros(total + 1).scatter_add(0, ends, ends.new_ones(size)).cumsum(0)[:-1]


@numpy_keywords
def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Repeat each element: ab becomes aabb. A tensor of counts decides a shape, so that waits.

    Given counts alone, it repeats 0, 1, 2 and so on.
    """
    if repeats is None:
        return _repeated_places(input, input.numel()).to(input.dtype)
    source = input.flatten() if dim is None else input
    dim = check_dim("repeat_interleave", dim or 0, source.ndim)
    if isinstance(repeats, TensorBase):
        return source.index_select(dim, _repeated_places(repeats, source.size(dim)))
    if not isinstance(repeats, numbers.Integral):
        raise TypeError(f"repeat_interleave: repeats must be an int or a Tensor, not {repeats!r}.")
    counts = [repeats if d == dim + 1 else 1 for d in range(source.ndim + 1)]
    return repeat(source.unsqueeze(dim + 1), counts).flatten(dim, dim + 1)._as_own()


def flip(input: Tensor, *given: Any, dims: int | Sequence[int] = ()) -> Tensor:
    dims = as_ints(given or [dims])
    chosen = [check_dim("flip", dim, input.ndim) for dim in dims]
    if len(set(chosen)) < len(chosen):
        raise RuntimeError(f"flip: a dimension appears twice in {dims}.")
    if not (chosen and input.ndim):
        return input.clone()
    order = input._layout.like().order  # which the result keeps, so channels stay last
    result = input.permute(order)
    for dim in chosen:
        backwards = arange(input.size(dim) - 1, -1, -1, device=input.device)
        result = result.index_select(order.index(dim), backwards)
    return result.permute([order.index(dim) for dim in range(input.ndim)])._as_own()


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """Shift along `dims`, or else as if flat. What leaves at one end enters at the other."""
    steps, chosen = as_ints([shifts]), as_ints([() if dims is None else dims])
    if len(steps) != max(len(chosen), 1):
        raise RuntimeError(f"roll: shifts {steps} and dims {chosen} must be equally long.")
    if not chosen:
        return roll(input.flatten(), steps, 0).view(input.shape)._as_own()
    result = input
    for shift, dim in zip(steps, chosen, strict=True):
        size = input.size(dim)
        wrapped = shift % max(size, 1)
        result = cat(result.split([size - wrapped, wrapped], dim)[::-1], dim)
    return result


def _above_diagonal(op: str, input: Tensor) -> Tensor:
    """Each element's column minus its row."""
    if input.ndim < 2:
        raise RuntimeError(f"{op}: the input must have at least 2 dimensions, not {input.shape}.")
    rows, columns = (arange(size, device=input.device) for size in input.shape[-2:])
    return columns - rows.unsqueeze(1)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_above_diagonal("tril", input) > diagonal, 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill(_above_diagonal("triu", input) < diagonal, 0)


def tril_(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill_(_above_diagonal("tril_", input) > diagonal, 0)


def triu_(input: Tensor, diagonal: int = 0) -> Tensor:
    return input.masked_fill_(_above_diagonal("triu_", input) < diagonal, 0)
