"""Views: another layout over the same storage. None of these launches a kernel."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from minifw.core import dtypes
from minifw.core.layout import Layout, Shape, as_ints, check_dim, remembered
from minifw.core.op import View
from minifw.core.state import state
from minifw.core.tape import Gradients
from minifw.core.tensor_base import wrap
from minifw.ops.creation import arange
from minifw.ops.keywords import aliases, numpy_keywords

if TYPE_CHECKING:
    from minifw._tensor import Tensor

LayoutRule = Callable[..., Layout]
Placement = list[tuple[Layout, int]]  # per output: its layout, and its offset from the input's


def _replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


@remembered
def _undoing(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


class Reshape(View):
    def infer(self, x: Layout, *, shape: Shape) -> Placement:
        layout = x.reshaped(shape)
        if layout is None:
            raise RuntimeError(
                f"view: shape {shape} is not compatible with the input's size {x.shape} and "
                f"stride {x.strides}. Use .reshape(), which copies when it must."
            )
        return [(layout, 0)]

    def grad_x(self, grad: Tensor, layouts: Sequence[Layout]) -> Tensor:
        return reshaped(grad, layouts[0].shape)


class Permute(View):
    def infer(self, x: Layout, *, order: Shape) -> Placement:
        return [(x.permuted(order), 0)]

    def grad_x(self, grad: Tensor, order: Shape) -> Tensor:
        return PERMUTE(grad, order=_undoing(order))


class Expand(View):
    def infer(self, x: Layout, *, shape: Shape) -> Placement:
        return [(x.broadcast(shape), 0)]

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad  # the engine undoes broadcasts


class Slice(View):
    def infer(self, x: Layout, *, dim: int, start: int, length: int, step: int) -> Placement:
        strides = _replaced(x.strides, dim, x.strides[dim] * step)
        return [(Layout(x.dtype, _replaced(x.shape, dim, length), strides), start * x.strides[dim])]

    def grad_x(
        self, grad: Tensor, layouts: Sequence[Layout], dim: int, start: int, length: int, step: int
    ) -> Tensor:
        whole = grad.new_zeros(layouts[0].shape)
        SLICE(whole, dim=dim, start=start, length=length, step=step).copy_(grad)
        return whole


class Split(View):
    """Slices that cover the input, so that their gradients are joined instead of summed."""

    def infer(self, x: Layout, *, dim: int, sizes: Shape) -> Placement:
        starts = itertools.accumulate(sizes, initial=0)
        return [
            SLICE.infer(x, dim=dim, start=start, length=size, step=1)[0]
            for start, size in zip(starts, sizes, strict=False)
        ]

    def grad_x(self, grads: Gradients, layouts: Sequence[Layout], dim: int, sizes: Shape) -> Tensor:
        from minifw.ops.joining import CAT  # each is the other's gradient

        some = next(grad for grad in grads if grad is not None)
        parts = [
            some.new_zeros(_replaced(layouts[0].shape, dim, size)) if grad is None else grad
            for grad, size in zip(grads, sizes, strict=True)
        ]
        return CAT(*parts, dim=dim)


class AsStrided(View):
    def infer(self, x: Layout, *, shape: Shape, strides: Shape, shift: int) -> Placement:
        return [(Layout(x.dtype, shape, strides), shift)]

    def grad_x(
        self, grad: Tensor, layouts: Sequence[Layout], shape: Shape, strides: Shape, shift: int
    ) -> Tensor:
        """Add the gradient into a picture of the storage, and read that as the input does."""
        source, window = layouts[0], Layout(grad.dtype, shape, strides)
        source_start, window_start = max(-shift, 0), max(shift, 0)
        size = max(source_start + source.extent, window_start + window.extent)
        picture = _added_into_storage(grad, window, window_start, size)
        if source.overlaps_itself:
            sharers = _added_into_storage(grad.new_ones(source.shape), source, source_start, size)
            picture = picture / sharers.clamp_min(1)
        return window_of(picture, source, source_start)


class Relaid(View):
    """A layout that `rule` makes from the input's. Unlike `AsStrided`, it speaks of the input's
    elements and not of their storage, which matters to the gradient when the input is expanded.
    """

    def infer(self, x: Layout, *, rule: LayoutRule, sizes: Shape) -> Placement:
        return [(rule(x, *sizes), 0)]

    def grad_x(
        self, grad: Tensor, layouts: Sequence[Layout], rule: LayoutRule, sizes: Shape
    ) -> Tensor:
        dense = Layout.dense(grad.dtype, layouts[0].shape)
        return _added_into_storage(grad, rule(dense, *sizes), 0, dense.numel).view(dense.shape)


class Reinterpret(View):
    """The same bytes as elements of another size, in which the offset is then counted."""

    def apply(self, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Sequence[Any]:
        (source,), (view,) = inputs, super().apply(inputs, *args, **kwargs)
        view._offset = source._offset * source.element_size() // view.element_size()
        return (view,)


class AsReal(Reinterpret):
    def infer(self, x: Layout) -> Placement:
        return [(as_pairs(x), 0)]

    def grad_x(self, grad: Tensor) -> Tensor:
        return as_complex(grad)


class AsComplex(Reinterpret):
    def infer(self, x: Layout) -> Placement:
        strides = tuple(stride // 2 for stride in x.strides[:-1])
        return [(Layout(dtypes.complex_of(x.dtype), x.shape[:-1], strides), 0)]

    def grad_x(self, grad: Tensor) -> Tensor:
        return AS_REAL(grad)


def as_pairs(x: Layout) -> Layout:
    """A complex layout's real and imaginary parts, along a new last dimension."""
    return Layout(dtypes.real_of(x.dtype), (*x.shape, 2), (*(2 * step for step in x.strides), 1))


def _windows(x: Layout, dim: int, size: int, step: int) -> Layout:
    shape = _replaced(x.shape, dim, (x.shape[dim] - size) // step + 1)
    strides = _replaced(x.strides, dim, x.strides[dim] * step)
    return Layout(x.dtype, (*shape, size), (*strides, x.strides[dim]))


def _diagonals(x: Layout) -> Layout:
    shape, strides = (*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:]))
    return Layout(x.dtype, shape, strides)


def _added_into_storage(values: Tensor, layout: Layout, start: int, size: int) -> Tensor:
    picture = values.new_zeros(size)
    if not layout.overlaps_itself:
        window_of(picture, layout, start).copy_(values)
        return picture
    places = window_of(arange(size, dtype=dtypes.int64, device=values.device), layout, start)
    return picture.scatter_add(0, places.flatten(), values.flatten())


RESHAPE, PERMUTE, EXPAND = Reshape(), Permute(), Expand()
SLICE, SPLIT, AS_STRIDED, RELAID = Slice(), Split(), AsStrided(), Relaid()
AS_REAL, AS_COMPLEX = AsReal(), AsComplex()


def window_of(input: Tensor, layout: Layout, shift: int) -> Tensor:
    """The view with `layout` that starts `shift` elements after the input does."""
    return AS_STRIDED(input, shape=layout.shape, strides=layout.strides, shift=shift)


def as_view_of(base: Tensor, view: Tensor) -> Tensor:
    """The elements of `view`, with a history that leads to `base`. Either may be complex."""
    if view.dtype.is_complex is base.dtype.is_complex:
        return window_of(base, view._layout, view._offset - base._offset)
    if base.dtype.is_complex:
        return as_view_of(AS_REAL(base), view)
    return AS_COMPLEX(window_of(base, as_pairs(view._layout), 2 * view._offset - base._offset))


def _holds_pairs(input: Tensor) -> bool:
    """Whether the pairs along the last dimension lie as complex numbers do."""
    *outer, (_, last) = zip(input._layout.shape, input._layout.strides, strict=True)
    steps = (input._offset, *(stride for size, stride in outer if size > 1))
    return not input.numel() or (last == 1 and not any(step % 2 for step in steps))


def as_complex(pairs: Tensor) -> Tensor:
    """`view_as_complex`, of a copy if it must be."""
    dense = Layout.dense(pairs.dtype, pairs.shape)
    return view_as_complex(pairs if _holds_pairs(pairs) else pairs._copied_as(dense))


def view_as_complex(input: Tensor) -> Tensor:
    if input.dtype not in (dtypes.float32, dtypes.float64) or input._layout.shape[-1:] != (2,):
        raise RuntimeError(
            "view_as_complex: expected float32 or float64 with a last dimension of size 2, but "
            f"got {input.dtype} of shape {tuple(input.shape)}. Use .float().unflatten(-1, (-1, 2))."
        )
    if not _holds_pairs(input):
        raise RuntimeError(
            f"view_as_complex: the last stride must be 1, and the others and the offset even, but "
            f"got strides {input.stride()} and offset {input._offset}. Copy it with "
            ".clone(memory_format=minifw.contiguous_format)."
        )
    if state.tracer is not None:
        state.tracer.pin(input._storage, unless_aligned_to=2 * input.dtype.itemsize)
    return AS_COMPLEX(input)


def view_as_real(input: Tensor) -> Tensor:
    if not input.dtype.is_complex:
        raise RuntimeError(f"view_as_real: expected a complex tensor, not {input.dtype}.")
    return AS_REAL(input)


def real(input: Tensor) -> Tensor:
    return select(AS_REAL(input), -1, 0) if input.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    if not input.dtype.is_complex:
        raise RuntimeError(f"imag: expected a complex tensor, not {input.dtype}.")
    return select(AS_REAL(input), -1, 1)


def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    layout = Layout(input.dtype, as_ints(size), as_ints(stride))
    stays_inside = input._layout.is_dense and layout.extent <= input._layout.extent
    if state.tracer is not None and not (stays_inside and storage_offset is None):
        state.tracer.pin(input._storage)
    offset = input._offset if storage_offset is None else storage_offset
    if len(size) != len(stride) or min((*layout.shape, *layout.strides, offset)) < 0:
        raise RuntimeError(
            f"as_strided: size {layout.shape} and stride {layout.strides} must be equally long, "
            f"and neither they nor the offset {offset} may be negative."
        )
    capacity = input._storage.nbytes // input.dtype.itemsize
    if layout.numel and offset + layout.extent > capacity:
        raise RuntimeError(
            f"as_strided: size {layout.shape}, stride {layout.strides} and offset {offset} are "
            f"out of bounds for a storage of {capacity} elements."
        )
    return window_of(input, layout, offset - input._offset)


@remembered
def _resolved(op: str, old: Shape, shape: Shape) -> Shape:
    """The shape with its -1 worked out."""
    count = math.prod(old)
    known = math.prod(size for size in shape if size != -1)
    resolved = shape
    if shape.count(-1) == 1 and known > 0:
        resolved = _replaced(shape, shape.index(-1), count // known)
    if math.prod(resolved) != count or min(resolved, default=0) < 0:
        raise RuntimeError(f"{op}: shape {shape} is invalid for input of size {count}, {old}.")
    return resolved


def _bits_as(input: Tensor, element: dtypes.dtype) -> Tensor:
    """The same bytes as another dtype, with no history. The last size follows the dtype's."""
    if element is input.dtype:
        return input.detach()
    old, new, offset = input.dtype.itemsize, element.itemsize, input._offset
    shape, strides = input._layout.shape, input._layout.strides
    if old != new:
        counts = (offset, *shape[-1:], *strides[:-1])
        if strides[-1:] != (1,) or any(count * old % new for count in counts):
            raise RuntimeError(
                f"view: {input.dtype} of shape {shape} and strides {strides} is not whole "
                f"{element} elements along a last dimension of stride 1."
            )
        offset, length, *outer = (count * old // new for count in counts)
        shape, strides = (*shape[:-1], length), (*outer, 1)
    if state.tracer is not None:
        state.tracer.pin(input._storage, unless_aligned_to=new)
    return wrap(input._storage, Layout(element, shape, strides), offset)


def view(input: Tensor, *shape: Any, size: Sequence[int] = ()) -> Tensor:
    """The same elements in another shape or, given a dtype, the same bytes as that."""
    if shape and type(shape[0]) is dtypes.dtype:
        return _bits_as(input, *shape)
    return RESHAPE(input, shape=_resolved("view", input._layout.shape, as_ints(shape or size)))


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] = ()) -> Tensor:
    """A view if the strides allow one, else a copy."""
    return reshaped(input, _resolved("reshape", input._layout.shape, as_ints(sizes or shape)))


def reshaped(input: Tensor, shape: Shape) -> Tensor:
    """`reshape`, to a shape that is known to be whole and right."""
    if input._layout.reshaped(shape):
        return RESHAPE(input, shape=shape)
    return RESHAPE(input.contiguous(), shape=shape)._as_own()


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return view(input, other.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = (check_dim("flatten", dim, input.ndim) for dim in (start_dim, end_dim))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}.")
    shape = input._layout.shape
    if shape and first == last:
        return input
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim, shape = check_dim("unflatten", dim, input.ndim), input._layout.shape
    parts = _resolved("unflatten", shape[dim : dim + 1], as_ints([sizes]))
    return view(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


@numpy_keywords
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    chosen = range(input.ndim) if dim is None else as_ints([dim])
    dims = {check_dim("squeeze", each, input.ndim) for each in chosen}
    kept = (size for d, size in enumerate(input._layout.shape) if size != 1 or d not in dims)
    return RESHAPE(input, shape=tuple(kept))


@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    dim, shape = check_dim("unsqueeze", dim, input.ndim + 1), input._layout.shape
    return RESHAPE(input, shape=(*shape[:dim], 1, *shape[dim:]))


def permute(input: Tensor, *given: Any, dims: Sequence[int] = ()) -> Tensor:
    dims = as_ints(given or dims)
    order = tuple(check_dim("permute", dim, input.ndim) for dim in dims)
    if sorted(order) != list(range(input.ndim)):
        raise RuntimeError(f"permute: {dims} must name each of the {input.ndim} dimensions once.")
    return PERMUTE(input, order=order)


@remembered
def _swapping(ndim: int, dim0: int, dim1: int) -> Shape:
    first, second = (check_dim("transpose", dim, ndim) for dim in (dim0, dim1))
    swapped = {first: second, second: first}
    return tuple(swapped.get(dim, dim) for dim in range(ndim))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return PERMUTE(input, order=_swapping(input.ndim, operator.index(dim0), operator.index(dim1)))


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, but got {input.shape}. Use .mT.")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    moved, places = (
        [check_dim("movedim", dim, input.ndim) for dim in as_ints([dims])]
        for dims in (source, destination)
    )
    if not len(set(moved)) == len(moved) == len(places) == len(set(places)):
        raise RuntimeError(f"movedim: {source} and {destination} must pair distinct dimensions.")
    order = [dim for dim in range(input.ndim) if dim not in moved]
    for place, dim in sorted(zip(places, moved, strict=True)):
        order.insert(place, dim)
    return PERMUTE(input, order=tuple(order[: input.ndim]))


def expand(input: Tensor, *sizes: Any, size: Sequence[int] = ()) -> Tensor:
    wanted = as_ints(sizes or size)
    padded = (None,) * (len(wanted) - input.ndim) + input._layout.shape
    pairs = list(zip(padded, wanted, strict=False))
    shape = tuple(old if new == -1 and old is not None else new for old, new in pairs)
    fits = all(old in (None, 1, new) and new >= 0 for old, new in zip(padded, shape, strict=False))
    if len(wanted) < input.ndim or not fits:
        raise RuntimeError(
            f"expand: cannot expand {input._layout.shape} to {wanted}: only sizes of 1 can grow."
        )
    return EXPAND(input, shape=shape)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, other.shape)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Windows of `size` elements, `step` apart. A new last dimension runs along each."""
    dim, length = size_along("unfold", input, dimension)
    size, step = as_ints([size, step])
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(f"unfold: windows of {size}, {step} apart, do not fit size {length}.")
    return RELAID(input, rule=_windows, sizes=(dim, size, step))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The diagonal of two dimensions, as a new last one."""
    if check_dim("diagonal", dim1, input.ndim) == check_dim("diagonal", dim2, input.ndim):
        raise RuntimeError(f"diagonal: dimensions {dim1} and {dim2} must differ.")
    matrices = movedim(input, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return RELAID(matrices, rule=_diagonals, sizes=())


def size_along(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    if input.ndim == 0:
        raise IndexError(f"{op}: a 0-d tensor has no dimension {dim}. Use .item() for its value.")
    dim = check_dim(op, dim, input.ndim)
    return dim, input._layout.shape[dim]


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    dim, size = size_along("narrow", input, dim)
    first = operator.index(start + size if start < 0 else start)
    if first < 0 or length < 0 or first + length > size:
        raise RuntimeError(f"narrow: start {start} and length {length} exceed the size {size}.")
    return SLICE(input, dim=dim, start=first, length=operator.index(length), step=1)


def select(input: Tensor, dim: int, index: SupportsIndex) -> Tensor:
    dim, size = size_along("select", input, dim)
    position = operator.index(index)
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of bounds for dimension {dim} with size {size}.")
    return squeeze(SLICE(input, dim=dim, start=position % size, length=1, step=1), dim)


@remembered
def _in_steps(size: int, step: int) -> Shape:
    starts = range(0, size, step) if step > 0 else ()
    return tuple(min(step, size - start) for start in starts) or (0,)


@aliases(split_size="split_size_or_sections", axis="dim")
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    dim, size = size_along("split", tensor, dim)
    if type(split_size_or_sections) is not int and isinstance(split_size_or_sections, Sequence):
        sizes = as_ints(split_size_or_sections)
    else:
        sizes = _in_steps(size, operator.index(split_size_or_sections))
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise RuntimeError(
            f"split: {split_size_or_sections} does not divide up size {size} of dimension {dim}."
        )
    return tuple(SPLIT.all_outputs(tensor, dim=dim, sizes=sizes))


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks <= 0:
        raise RuntimeError(f"chunk: chunks must be positive, not {chunks}.")
    size = size_along("chunk", input, dim)[1]
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim, size = size_along("unbind", input, dim)
    return tuple(squeeze(part, dim) for part in split(input, [1] * size, dim))
