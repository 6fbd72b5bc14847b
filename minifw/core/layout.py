"""How elements sit in a storage. Strides count elements and are never negative."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from minifw.core import dtypes

Shape: TypeAlias = tuple[int, ...]

# For cheap questions about layouts, which every op asks. A step has few distinct layouts, and
# keeping many more would make memory grow with each new shape of batch.
remembered = functools.lru_cache(1024)


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if isinstance(item, tuple) else item

    def __repr__(self) -> str:
        return f"minifw.Size({list(self)})"


class MemoryFormat(enum.Enum):
    """A choice of strides by name. No tensor remembers one: it has only its strides."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()  # (N, C, H, W) stored as (N, H, W, C)
    preserve_format = enum.auto()

    def __repr__(self) -> str:
        return f"minifw.{self.name}"

    __str__ = __repr__


contiguous_format = MemoryFormat.contiguous_format
channels_last = MemoryFormat.channels_last
preserve_format = MemoryFormat.preserve_format


def channels_last_order(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


class Layout(NamedTuple):
    """All that a shape rule or a kernel plan may know of a tensor."""

    dtype: dtypes.dtype
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(
        element: dtypes.dtype, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> Layout:
        """Packed elements, with the dimensions in `order` from outermost to innermost."""
        return _dense(element, tuple(shape), None if order is None else tuple(order))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)

    @property
    @remembered
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The dimensions from the largest stride to the smallest."""
        return sorted(range(self.ndim), key=self.strides.__getitem__, reverse=True)

    @property
    def moving_dims(self) -> list[int]:
        """The dimensions along which the address changes."""
        return [dim for dim, size in enumerate(self.shape) if size > 1 and self.strides[dim]]

    @property
    @remembered
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True

    @property
    def is_channels_last(self) -> bool:
        """Contiguous once dimension 1 has moved to the end. Any rank from 2 up can be."""
        return self.ndim > 1 and self.permuted(channels_last_order(self.ndim)).is_contiguous

    @property
    def is_dense(self) -> bool:
        """Contiguous in some order of the dimensions."""
        return self.is_contiguous or self.permuted(self.order).is_contiguous

    @property
    @remembered
    def is_expanded(self) -> bool:
        pairs = zip(self.shape, self.strides, strict=True)
        return any(size > 1 and stride == 0 for size, stride in pairs)

    @property
    @remembered
    def overlaps_itself(self) -> bool:
        """Whether two indices name one element."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.numel > 0 and (self.is_expanded or self._interleaves_collide())
            reach += (size - 1) * stride
        return False

    def _interleaves_collide(self) -> bool:
        """Dimensions may interleave and still miss each other, as in a diagonal of windows."""
        if self.numel > self.extent:
            return True
        marks = np.zeros(self.extent, bool)
        np.ndarray(self.shape, bool, marks, 0, self.strides).fill(True)
        return bool(np.count_nonzero(marks) < self.numel)

    def matrix_order(self) -> tuple[bool, int] | None:
        """Whether the last two dimensions are row-major, and BLAS's leading dimension for them."""
        (rows, columns), (row_stride, column_stride) = self.shape[-2:], self.strides[-2:]
        if (columns == 1 or column_stride == 1) and (rows == 1 or row_stride >= columns):
            return True, columns if rows == 1 else row_stride
        if (rows == 1 or row_stride == 1) and (columns == 1 or column_stride >= rows):
            return False, rows if columns == 1 else column_stride
        return None

    @remembered
    def like(self, element: dtypes.dtype | None = None) -> Layout:
        """A dense layout that keeps this one's order of dimensions."""
        order = common_order(self.shape, [self]) if self.is_expanded else self.order
        element = element or self.dtype
        return Layout.dense(element, self.shape, None if self.is_contiguous else order)

    def has_format(self, op: str, memory_format: MemoryFormat) -> bool:
        if _checked_format(op, memory_format) is channels_last:
            return self.ndim == 4 and self.is_channels_last
        return self.is_contiguous

    def in_format(self, op: str, memory_format: MemoryFormat | None) -> Layout:
        """A dense layout of this shape. None preserves the order of dimensions."""
        if memory_format is None or _checked_format(op, memory_format) is preserve_format:
            return self.like()
        if memory_format is contiguous_format:
            return Layout.dense(self.dtype, self.shape)
        if self.ndim != 4:
            raise RuntimeError(
                f"{op}: channels_last needs a tensor of rank 4, (N, C, H, W), not {self.shape}."
            )
        return Layout.dense(self.dtype, self.shape, channels_last_order(4))

    def permuted(self, order: Sequence[int]) -> Layout:
        shape = tuple(self.shape[dim] for dim in order)
        return Layout(self.dtype, shape, tuple(self.strides[dim] for dim in order))

    def broadcast(self, shape: Shape) -> Layout:
        """Repeat along new and size-one dimensions. `shape` must be compatible."""
        extra = len(shape) - self.ndim
        kept = zip(self.shape, self.strides, shape[extra:], strict=True)
        strides = tuple(stride if size == wanted else 0 for size, stride, wanted in kept)
        return Layout(self.dtype, shape, (0,) * extra + strides)

    @remembered
    def reshaped(self, shape: Shape) -> Layout | None:
        """The same elements in another shape, or None if that takes a copy."""
        if self.is_contiguous:
            return Layout.dense(self.dtype, shape)
        sizes, (steps,) = merge_dims(self.shape, [self.strides])
        runs = list(zip(sizes, steps, strict=True))
        strides = []
        remaining = step = 1
        for size in reversed(shape):
            if remaining == 1 and size != 1:
                remaining, step = runs.pop()
            if remaining % size:
                return None
            strides.append(step)
            remaining //= size
            step *= size
        return Layout(self.dtype, shape, tuple(reversed(strides)))


def _checked_format(op: str, given: object) -> MemoryFormat:
    if not isinstance(given, MemoryFormat):
        raise TypeError(f"{op}: memory_format must be one of {list(MemoryFormat)}, not {given!r}.")
    return given


@remembered
def _dense(element: dtypes.dtype, shape: Shape, order: Shape | None) -> Layout:
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return Layout(element, shape, tuple(strides))


def common_order(shape: Shape, operands: Sequence[Layout]) -> list[int]:
    """PyTorch's order of dimensions for a broadcast result, outermost first.

    Of two dimensions, the first operand that moves along both says which is the outer one.
    """
    strides = [x.broadcast(shape).strides for x in operands]
    long = [dim for dim, size in enumerate(shape) if size > 1]
    order = list(long)
    for start in reversed(range(len(order))):
        place = start
        for other in range(start + 1, len(order)):
            pairs = ((x[order[place]], x[order[other]]) for x in strides)
            gap = next((mine - its for mine, its in pairs if mine and its and mine != its), 0)
            if gap > 0:
                break
            if gap < 0:
                order[place], order[other], place = order[other], order[place], other
    moved = dict(zip(long, order, strict=True))
    return [moved.get(dim, dim) for dim in range(len(shape))]


def merge_dims(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Drop size-one dimensions, and join neighbours that every operand steps through as one."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    pairs = list(zip(merged, strides, strict=True))
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(new[-1] == old[dim] * size for new, old in pairs):
            sizes[-1] *= size
            for new, old in pairs:
                new[-1] = old[dim]
        else:
            sizes.append(size)
            for new, old in pairs:
                new.append(old[dim])
    return sizes, merged


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise RuntimeError(
                    f"{op}: shapes {listed} do not broadcast: counted from the right, sizes "
                    f"must be equal or 1, but {result[dim]} meets {size}."
                )
    return tuple(result)


def check_dim(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the left. A 0-d tensor accepts 0 and -1."""
    count, index = ndim or 1, operator.index(dim)
    if not -count <= index < count:
        raise IndexError(f"{op}: dim {dim} is out of range; expected {-count} to {count - 1}.")
    return index % count


def as_ints(values: Sequence[Any]) -> Shape:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], (tuple, Sequence)):  # a tuple is found sooner
        values = values[0]
    return tuple(map(operator.index, values))
