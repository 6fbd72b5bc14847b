"""What the launchers of every back end work out from layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minifw.core.backend import Signature
from minifw.core.layout import Layout, merge_dims


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def tensors_of(signature: Signature) -> list[Layout]:
    return [x for x in signature.inputs + signature.outputs if isinstance(x, Layout)]


def all_contiguous(signature: Signature) -> bool:
    return all(x.is_contiguous for x in tensors_of(signature))


def merged(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """`merge_dims`, leaving at least one dimension."""
    sizes, steps = merge_dims(shape, strides)
    return (sizes, steps) if sizes else ([1], [[0] for _ in strides])


def map_dimensions(signature: Signature) -> tuple[list[int], list[list[int]]]:
    """Sizes, and each operand's steps, merged in the order that the first output is stored in."""
    lead: Layout = signature.outputs[0]
    return merged(
        lead.permuted(lead.order).shape,
        [
            x.broadcast(lead.shape).permuted(lead.order).strides
            if isinstance(x, Layout)
            else (0,) * lead.ndim
            for x in signature.inputs + signature.outputs
        ],
    )


def pair_up(*lists: Sequence[Layout]) -> bool:
    """Whether the lists' tensors are dense, and match element by element in memory."""
    return all(
        x.shape == group[0].shape and x.permuted(group[0].order).is_contiguous
        for group in zip(*lists, strict=True)
        for x in group
    )


def dropout_fields(settings: Mapping[str, Any]) -> tuple[int, float]:
    """The fields of a `DropoutArgs` that follow the key and the call number."""
    return settings["threshold"], float(settings["keep_scale"])
