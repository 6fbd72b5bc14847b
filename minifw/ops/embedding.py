"""Looking rows up in a table."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.elementwise import widen
from minifw.ops.gathering import GATHER, SCATTER, check_index_dtype, spread

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Embedding(Op):
    """`caller` is the name that a bad id blames."""

    checks_indices = True

    def infer(self, table: Layout, ids: Layout, **settings: Any) -> Layout:
        return Layout.dense(table.dtype, (*ids.shape, table.shape[1]))

    def definition(
        self, table: Tensor, ids: Tensor, *, padding: int, caller: str = "embedding"
    ) -> Tensor:
        rows = GATHER(table, spread(ids, table.shape, 0), dim=0, caller=caller)
        return rows.view(*ids.shape, table.shape[1])

    def grad_table(
        self, grad: Tensor, ids: Tensor, layouts: Sequence[Layout], padding: int
    ) -> Tensor:
        return EMBEDDING_BACKWARD(grad.contiguous(), ids, rows=layouts[0].shape[0], padding=padding)


class EmbeddingBackward(Op):
    """Add each row of `grad` to the row of the table that its id names, except row `padding`."""

    checks_indices = True
    reads_any_float = ("grad",)

    def infer(self, grad: Layout, ids: Layout, *, rows: int, padding: int) -> Layout:
        return Layout.dense(dtypes.widened(grad.dtype), (rows, grad.shape[-1]))

    def definition(self, grad: Tensor, ids: Tensor, *, rows: int, padding: int) -> Tensor:
        source = widen(grad).reshape(ids.numel(), grad.shape[-1])
        if padding >= 0:
            source = source.masked_fill(ids.reshape(ids.numel(), 1) == padding, 0)
        table = source.new_zeros(()).expand(rows, grad.shape[-1])
        places = spread(ids, table.shape, 0)
        return SCATTER(table, places, source, dim=0, add=True, caller="embedding")


EMBEDDING, EMBEDDING_BACKWARD = Embedding(), EmbeddingBackward()


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[input]`. Row `padding_idx` gets no gradient."""
    check_index_dtype("embedding", input)
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: weight must be 2-d, but has shape {tuple(weight.shape)}.")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {rows} rows.")
    padding = -1 if padding_idx is None else operator.index(padding_idx) % rows
    return EMBEDDING(weight.contiguous(), input.contiguous(), padding=padding)
