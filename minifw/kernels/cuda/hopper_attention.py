"""Launches attention's kernels for Hopper, which take heads of 64 with no mask and no dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.attention_tiling import BACKWARD, STATISTICS, Tiling
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.shaping import ceil_div

# As in the kernels.
THREADS, TILE, STAGES = 128, 64, 3
TILE_BYTES, ROWS_BYTES, SPARE_BYTES = 8192, 512, 3072


def accepts(tiling: Tiling) -> bool:
    settings = tiling.settings
    is_plain = not settings["p"] and settings["scale"] > 0
    is_square = tiling.queries == tiling.keys or not settings["causal"]
    on_hopper = tiling.backend.runtime.capability == (9, 0)
    return (
        on_hopper
        and tiling.key_size == tiling.value_size == TILE
        and is_plain
        and is_square
        and tiling.fits
    )


class _Launcher:
    def __init__(self, backend: CudaBackend, signature: Signature) -> None:
        self.backend, self.settings = backend, signature.settings
        self.layouts = signature.inputs + signature.outputs
        (batch, heads, queries, _), (_, key_heads, keys, _) = (x.shape for x in self.layouts[:2])
        self.query_tiles = batch * heads * ceil_div(queries, TILE)
        self.key_tiles = batch * key_heads * ceil_div(keys, TILE)
        self.sizes = heads, queries, keys, self.settings["scale"]

    def kernel(self, part: str, own_tiles: int, tables: Sequence[Layout] = ()) -> Kernel:
        return Kernel(
            self.backend,
            f"hopper_attention_{part}",
            THREADS,
            (2 * STAGES + own_tiles) * TILE_BYTES + SPARE_BYTES,
            Half=self.layouts[0],
            CAUSAL=self.settings["causal"],
            GROUPS=self.settings["groups"],
            Table=tables[0] if tables else dtypes.float32,
            TABLES=len(tables),
            ANGLE_STRIDE=tables[0].strides[2] if tables else 0,
            INTERLEAVED=self.settings.get("interleaved", False),
            SIGN=self.settings.get("sign", 0),
        )

    def maps(self, arguments: Sequence[Any], *names: str) -> list[int]:
        encode, places = self.backend.runtime.tensor_map, map(BACKWARD.__getitem__, names)
        return [x for i in places for x in encode(self.layouts[i], TILE, arguments[i])]

    def targets(self, arguments: Sequence[Any], *names: str) -> list[int]:
        places = map(BACKWARD.__getitem__, names)
        return [x for i in places for x in (arguments[i], *self.layouts[i].strides[:3])]


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan | None:
    if not signature.aligned:
        return None
    own = _Launcher(backend, signature)
    kernel = own.kernel("forward", own_tiles=1)

    def launch(given: Sequence[Any]) -> None:
        operands = *own.maps(given, "Q", "K", "V"), given[STATISTICS], *own.targets(given, "OUT")
        kernel(own.query_tiles, *operands, *own.sizes)

    return Plan(launch)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan | None:
    """Any inputs past attention's own are the four tables of rotary positions."""
    count = BACKWARD["GRAD_Q"]
    tables = list(filter(None, signature.inputs[count:]))
    if not signature.aligned or len(set(tables)) > 1:
        return None
    own = _Launcher(backend, signature._replace(inputs=signature.inputs[:count]))
    first, second = (own.kernel(part, 2, tables) for part in ("queries", "keys"))
    table_strides = tables[0].strides[:2] if tables else (0, 0)

    def launch(arguments: Sequence[Any]) -> None:
        given = *arguments[:count], *arguments[len(signature.inputs) :]
        fields = (
            *own.maps(given, "Q", "K", "V", "OUT", "GRAD"),
            *(given[STATISTICS], given[-1]),
            *own.targets(given, "GRAD_Q", "GRAD_K", "GRAD_V"),
            *(arguments[count : count + 4] if tables else (0, 0, 0, 0)),
            *table_strides,
            *own.sizes,
        )
        first(own.query_tiles, *fields)
        second(own.key_tiles, *fields)

    return Plan(launch, own.query_tiles * ROWS_BYTES, kernels=2)
