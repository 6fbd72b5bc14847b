"""Indexing by crossed vectors, or by a tensor of coordinates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from minifw.ops.creation import arange
from minifw.ops.gathering import check_index_dtype
from minifw.ops.indexing import index_put

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _crossed(
    op: str, x: Tensor, indices: Sequence[Tensor | None], batched: bool
) -> tuple[Tensor, ...]:
    """Index tensors that broadcast to the mesh. Whole axes at the end need none."""
    axes = [None] * bool(batched) + list(indices)
    if not 0 < len(axes) == x.ndim:
        raise IndexError(
            f"{op}: expected an index or None for each axis of {tuple(x.shape)}"
            f"{' after the first' if batched else ''}, but got {len(indices)}."
        )
    while len(axes) > 1 and axes[-1] is None:
        axes.pop()
    crossed = []
    for dim, index in enumerate(axes):
        shape = [1] * len(axes)
        if index is None:
            index = arange(x.shape[dim], device=x.device)
        else:
            check_index_dtype(op, index)
            if index.ndim == 0 or index.shape[:-1] != (x.shape[:1] if batched else ()):
                wanted = f"({len(x)}, L)" if batched else "(L,)"
                raise IndexError(f"{op}: an index must be {wanted}, not {tuple(index.shape)}.")
            shape[0] = len(x) if batched else 1
        shape[dim] = index.shape[-1]
        crossed.append(index.reshape(shape))
    return tuple(crossed)


def mesh_index(x: Tensor, indices: Sequence[Tensor | None], batched: bool = False) -> Tensor:
    """`y[i, j] = x[a[i], b[j]]`, for one index vector per axis. None takes a whole axis.

    With `batched`, the indices are (N, L), for axes 1 onward: `y[n, i] = x[n, a[n, i]]`.
    """
    return x[_crossed("mesh_index", x, indices, batched)]


def mesh_index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    batched: bool = False,
) -> Tensor:
    """A copy of `x` with `values` put at, or added to, the places that `mesh_index` reads."""
    return index_put(x, _crossed("mesh_index_put", x, indices, batched), values, accumulate)


def index_remap(x: Tensor, index: Tensor) -> Tensor:
    """`y[p] = x[tuple(index[p])]`: the last dimension of `index` holds coordinates in `x`."""
    check_index_dtype("index_remap", index)
    if x.ndim == 0 or index.shape[-1:] != (x.ndim,):
        raise IndexError(
            f"index_remap: the index {tuple(index.shape)} must end in one coordinate for each "
            f"axis of {tuple(x.shape)}."
        )
    return x[index.unsqueeze(0).unbind(-1)].squeeze(0)._as_own()  # 0-d indices would wait
