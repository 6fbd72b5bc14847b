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
    keys: Tensor  # (batch, heads, context, head size)
    values: Tensor
    places: Tensor  # 0 to context - 1
    position: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store one token's key and value, and attend to all the tokens so far."""
        is_here = (self.places == self.position).view(-1, 1)
        self.keys.copy_(where(is_here, k, self.keys))
        self.values.copy_(where(is_here, v, self.values))
        is_seen = (self.places <= self.position).view(1, -1)
        return F.scaled_dot_product_attention(q, self.keys, self.values, is_seen)


class KeyValueCache:
    def __init__(
        self, layers: int, shape: tuple[int, int, int, int], dtype: dtypes.dtype, device: DeviceLike
    ) -> None:
        self.position = zeros(1, dtype=dtypes.int64, device=device)  # of the next token
        places = arange(shape[2], device=device)

        def blank() -> Tensor:
            return zeros(shape, dtype=dtype, device=device)

        self.layers = [LayerCache(blank(), blank(), places, self.position) for _ in range(layers)]
