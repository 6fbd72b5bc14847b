"""Keys and values kept between tokens.

Shapes never change and the position is a tensor, so one compiled step serves every length.
"""

from __future__ import annotations

from typing import NamedTuple

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import functional as F
from minifw.ops.comparison import where
from minifw.ops.creation import arange, zeros


class LayerCache(NamedTuple):
    keys: Tensor  # (batch, heads, capacity, head size)
    values: Tensor
    places: Tensor  # 0 to capacity - 1
    position: Tensor


class KeyValueCache:
    def __init__(
        self, layers: int, shape: tuple[int, int, int, int], dtype: dtypes.dtype, device: DeviceLike
    ) -> None:
        self.position = zeros(1, dtype=dtypes.int64, device=device)  # of the next token
        places = arange(shape[2], device=device)

        def blank() -> Tensor:
            return zeros(shape, dtype=dtype, device=device)

        self.layers = [LayerCache(blank(), blank(), places, self.position) for _ in range(layers)]


def attend(q: Tensor, k: Tensor, v: Tensor, cache: LayerCache | None, dropout: float) -> Tensor:
    """Causal attention. A cache takes in one more token or, while it is empty, several."""
    length, grouped = q.size(2), q.size(1) != k.size(1)
    if cache is not None and length == 1:
        is_here = (cache.places == cache.position).view(-1, 1)
        keys = cache.keys.copy_(where(is_here, k, cache.keys))
        values = cache.values.copy_(where(is_here, v, cache.values))
        is_seen = (cache.places <= cache.position).view(1, -1)
        return F.scaled_dot_product_attention(q, keys, values, is_seen, enable_gqa=grouped)
    if cache is not None:
        cache.keys[:, :, :length], cache.values[:, :, :length] = k, v
    return F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped
    )
