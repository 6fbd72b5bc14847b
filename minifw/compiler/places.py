"""Where a traced value lives: a layout over a slot of memory."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass
from typing import NamedTuple

from minifw.core.backend import ALIGNMENT, Backend
from minifw.core.layout import Layout
from minifw.core.storage import Storage, Writes


class Origin(enum.Enum):
    STEP = enum.auto()  # made by the step itself
    OUTSIDE = enum.auto()  # there before the step, and used where it is: a weight
    ARGUMENT = enum.auto()  # copied in before each replay
    FEED = enum.auto()  # uploaded before each replay: a learning rate, a random key


@dataclass(eq=False)
class Slot:
    """A storage, as the compiler sees it."""

    origin: Origin
    backend: Backend
    nbytes: int
    writes: Writes  # the counts that its Storages share
    storage: Storage | None = None  # the real one, for OUTSIDE and ARGUMENT
    first_byte: int = 0  # of an argument within its storage: only its own span is copied


class Place(NamedTuple):
    """A tensor without its history."""

    slot: Slot
    layout: Layout
    offset: int

    @property
    def byte(self) -> int:
        return self.offset * self.layout.dtype.itemsize - self.slot.first_byte

    @property
    def is_aligned(self) -> bool:
        storage = self.slot.storage
        start = storage.pointer if storage and self.slot.origin is Origin.OUTSIDE else 0
        return (start + self.byte) % ALIGNMENT == 0

    @property
    def fills_slot(self) -> bool:
        return self.byte == 0 and self.layout.is_dense and self.layout.nbytes == self.slot.nbytes


def _band(place: Place, period: int) -> range:
    """The offsets that a place can touch, modulo `period`."""
    pairs = zip(place.layout.shape, place.layout.strides, strict=True)
    width = 1 + sum((size - 1) * stride for size, stride in pairs if stride % period)
    start = place.offset % period
    return range(start, start + width) if start + width <= period else range(period)


def are_apart(one: Place, other: Place) -> bool:
    """Whether two places of a slot surely share no element, as column slices of a matrix do not."""
    if one.layout.dtype.itemsize != other.layout.dtype.itemsize:
        return False  # complex numbers, and their parts
    for period in filter(None, (*one.layout.strides, one.slot.nbytes)):
        first, second = _band(one, period), _band(other, period)
        if first.stop <= second.start or second.stop <= first.start:
            return True
    return False


def new_place(backend: Backend, layout: Layout) -> Place:
    return Place(Slot(Origin.STEP, backend, layout.nbytes, Writes()), layout, 0)


def steps_of(layout: Layout) -> tuple[tuple[int, int], ...]:
    """Each dimension's size and stride. The stride of a dimension of size one means nothing."""
    pairs = zip(layout.shape, layout.strides, strict=True)
    return tuple((size, stride if size > 1 else 0) for size, stride in pairs)


def rearranged(twin: Layout, whole: Layout, view: Layout) -> Layout | None:
    """The view of `twin` that `view` is of `whole`, if permuting and reshaping make one.

    `twin` has the shape of `whole`, and `view` has all of its elements.
    """
    if view.numel != whole.numel:
        return None
    in_order = twin.permuted(whole.order).reshaped(view.permuted(view.order).shape)
    if in_order is None:
        return None
    placed = in_order.permuted([view.order.index(dim) for dim in range(view.ndim)])
    triples = zip(view.shape, view.strides, placed.strides, strict=True)
    return placed._replace(strides=tuple(old if n == 1 else new for n, old, new in triples))


def counterpart(part: Place, whole: Place, twin: Place) -> Place | None:
    """The elements of `twin` that match those of `part` in `whole`, which fills its slot."""
    if part.layout.dtype is not whole.layout.dtype:
        return None
    if part.fills_slot:
        layout = rearranged(twin.layout, whole.layout, part.layout)
        return layout and twin._replace(layout=layout)
    source = whole.layout
    if part.layout.strides != source.strides:
        return None
    corner, rest = [0] * source.ndim, part.offset
    for dim in source.order:
        if source.shape[dim] > 1:
            corner[dim], rest = divmod(rest, source.strides[dim])
    if not all(map(operator.le, map(operator.add, corner, part.layout.shape), source.shape)):
        return None
    offset = twin.offset + sum(map(operator.mul, corner, twin.layout.strides))
    return Place(twin.slot, twin.layout._replace(shape=part.layout.shape), offset)
