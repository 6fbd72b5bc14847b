"""Einstein summation, as matrix products from left to right."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

from minifw.core.layout import broadcast_shapes
from minifw.ops.matmul import matmul

if TYPE_CHECKING:
    from minifw._tensor import Tensor

TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def _labels(term: str, ndim: int) -> list[str]:
    """A label per dimension. An ellipsis becomes numbers that count from its right end."""
    before, dots, after = term.partition("...")
    covered = ndim - len(before + after) if dots else 0
    return [*before, *map(str, reversed(range(covered))), *after]


def _spread(x: Tensor, own: list[str], labels: list[str]) -> Tensor:
    """A view with a dimension per label: 1 where x lacks it, a diagonal where x repeats it."""
    sizes = dict(zip(own, x.shape, strict=False))
    if len(own) != x.ndim or tuple(sizes[label] for label in own) != x.shape:
        raise RuntimeError(f"einsum: subscripts {own} do not fit shape {tuple(x.shape)}.")
    if len(sizes) < x.ndim:
        pairs = list(zip(own, x.stride(), strict=True))
        strides = [sum(step for name, step in pairs if name == label) for label in sizes]
        x = x.as_strided(list(sizes.values()), strides)
    order = [list(sizes).index(label) for label in labels if label in sizes]
    return x.permute(order).view([sizes.get(label, 1) for label in labels])


def _contract(a: Tensor, b: Tensor, summed: list[int]) -> Tensor:
    """(a * b).sum(summed, keepdim=True), without ever making a * b."""
    shape = broadcast_shapes("einsum", a.shape, b.shape)
    inner = [d for d in summed if a.shape[d] != 1 and b.shape[d] != 1]
    if not inner:
        return a * b
    rows = [d for d in range(a.ndim) if b.shape[d] == 1]
    columns = [d for d in range(a.ndim) if a.shape[d] == 1 and d not in rows]
    if rows and columns and max(columns) < min(rows, key=lambda d: (a.shape[d] == 1, d)):
        a, b, rows, columns = b, a, columns, rows  # the product then comes out in the right order
    batch = [d for d in range(a.ndim) if d not in inner + rows + columns]
    m, k, n = (math.prod(shape[d] for d in dims) for dims in (rows, inner, columns))
    stack = [shape[d] for d in batch]  # left apart, so that the compiler sees the heads
    order = batch + rows + inner + columns
    result = matmul(a.permute(order).reshape(*stack, m, k), b.permute(order).reshape(*stack, k, n))
    return result.view([1 if d in inner else shape[d] for d in order]).movedim(range(a.ndim), order)


def einsum(equation: str, *operands: Any) -> Tensor:
    tensors = operands[0] if operands and isinstance(operands[0], list | tuple) else operands
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors) or not all(re.fullmatch(TERM, x) for x in (*terms, right)):
        raise RuntimeError(f"einsum: {equation!r} is no equation for {len(tensors)} operands.")
    inputs = [_labels(term, x.ndim) for term, x in zip(terms, tensors, strict=True)]
    labels = sorted({label for own in inputs for label in own})
    if not arrow:
        right = "..." + "".join(x for x in labels if left.count(x) == 1)
    output = _labels(right, len(right.replace(".", "")) + sum(map(str.isdigit, labels)))
    if len(set(output) & set(labels)) < len(output):
        raise RuntimeError(f"einsum: the output of {equation!r} repeats or invents a subscript.")
    labels = output + [label for label in labels if label not in output]
    result, *others = (_spread(x, own, labels) for x, own in zip(tensors, inputs, strict=True))
    summed = range(len(output), len(labels))
    while others:
        other = others.pop(0)
        finished = [d for d in summed if all(x.shape[d] == 1 for x in others)]
        result = _contract(result, other, finished)
    if not summed:
        return result if len(tensors) == 1 else result._as_own()
    if len(tensors) == 1 or result.shape[len(output) :].numel() != 1:
        return result.sum(tuple(summed), dtype=result.dtype)
    return result.squeeze(tuple(summed))._as_own()
