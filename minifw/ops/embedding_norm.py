"""LayerNorm of a sum of embeddings. The sum is never stored: backward looks its rows up again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout, broadcast_shapes
from minifw.core.tape import Gradients
from minifw.core.tensor_base import TensorBase
from minifw.ops.checks import as_number
from minifw.ops.dropout import Wanted, check_row_operands, packed, wanted_types
from minifw.ops.elementwise import widen
from minifw.ops.embedding import EMBEDDING, EMBEDDING_BACKWARD
from minifw.ops.gathering import check_index_dtype
from minifw.ops.norms import NORM, NORM_BACKWARD, NormKernel, autocast_type, result_layout
from minifw.ops.variadic import Variadic

if TYPE_CHECKING:
    from minifw._tensor import Tensor

NAME = "embedding_sum_layer_norm"


def _pairs(lookups: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each table with its ids. `lookups` are the tables, and then as many tensors of ids."""
    count = len(lookups) // 2
    return list(zip(lookups[:count], lookups[count:], strict=True))


def _summed(lookups: Sequence[Tensor]) -> Tensor:
    terms = (
        widen(EMBEDDING(table, ids.contiguous(), padding=-1, caller=NAME))
        for table, ids in _pairs(lookups)
    )
    return functools.reduce(operator.add, terms)


class EmbeddingNorm(NormKernel, Variadic):
    """The tables are contiguous and of one type. The ids broadcast, and have any strides."""

    checks_indices = True
    writes_any_float = ("out",)

    def infer(self, weight: Any, shift: Any, *lookups: Layout, **settings: Any) -> Layout:
        rows = broadcast_shapes(NAME, *(ids.shape for _, ids in _pairs(lookups)))
        return result_layout(lookups[0].dtype, (*rows, lookups[0].shape[1]), settings.get("stored"))

    def definition(self, weight: Any, shift: Any, *lookups: Tensor, **settings: Any) -> Tensor:
        return NORM(_summed(lookups), weight, shift, **settings)

    def gradients(
        self,
        grad: Tensor,
        weight: Any,
        rest: Sequence[Tensor],
        layouts: Sequence[Any],
        needs: Sequence[bool],
        eps: float,
        rms: bool,
    ) -> Gradients:
        wanted = wanted_types(layouts, needs, *range(2 + len(rest) // 2))
        return EMBEDDING_NORM_BACKWARD.all_outputs(
            grad.contiguous(), weight, *rest, wanted=wanted, eps=eps, rms=rms
        )


class EmbeddingNormBackward(NormKernel):
    """The gradients of the weight, the shift and each table. A table's is at least float32."""

    checks_indices = True
    reads_any_float = ("grad",)
    outputs = ("grad_weight", "grad_shift", "grad_tables")
    writes_any_float = ("grad_weight", "grad_shift")

    def infer(
        self, grad: Layout, weight: Any, *lookups: Layout, wanted: Wanted, **settings: Any
    ) -> Any:
        vectors = [t and Layout.dense(t, grad.shape[-1:]) for t in wanted[:2]]
        tables = zip(wanted[2:], lookups, strict=False)
        return vectors + [t and Layout.dense(dtypes.widened(t), x.shape) for t, x in tables]

    def definition(
        self, grad: Tensor, weight: Any, *lookups: Tensor, wanted: Wanted, **settings: Any
    ) -> Gradients:
        h = _summed(lookups)
        of_norm = h.dtype, *wanted[:2], None, None
        grad_h, *results = NORM_BACKWARD.all_outputs(
            grad, None, h, weight, None, None, None, wanted=of_norm, **settings
        )[:3]
        for element, (table, ids) in zip(wanted[2:], _pairs(lookups), strict=True):
            terms = element and (grad_h.sum_to_size(*ids.shape, h.shape[-1]), ids.contiguous())
            results.append(terms and EMBEDDING_BACKWARD(*terms, rows=len(table), padding=-1))
        return results


EMBEDDING_NORM, EMBEDDING_NORM_BACKWARD = EmbeddingNorm(), EmbeddingNormBackward()


def embedding_sum_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm of the sum of `tables[i][ids[i]]`, as one kernel. The ids broadcast."""
    if isinstance(ids, TensorBase) or isinstance(tables, TensorBase):
        raise TypeError(f"{NAME}: ids and tables must be lists, as in [tokens, positions].")
    if len(ids) != len(tables) or not len(ids):
        raise ValueError(
            f"{NAME}: expected one tensor of ids per table, and at least one, "
            f"but got {len(ids)} and {len(tables)}."
        )
    for each in ids:
        check_index_dtype(NAME, each)
    first = tables[0]
    if any(x.ndim != 2 or (x.dtype, x.shape[1:]) != (first.dtype, first.shape[1:]) for x in tables):
        found = ", ".join(f"{tuple(x.shape)} {x.dtype}" for x in tables)
        raise RuntimeError(
            f"{NAME}: the tables must be (rows, E), with one E and one dtype, but are {found}."
        )
    check_row_operands(NAME, first, None, ln_weight=ln_weight, ln_bias=ln_bias)
    operands = *packed(ln_weight, ln_bias, *tables), *ids
    return EMBEDDING_NORM(
        *operands, eps=as_number(NAME, "eps", eps), rms=False, stored=autocast_type(first)
    )
