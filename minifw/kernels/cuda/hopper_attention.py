"""Launches attention's kernels for Hopper, which take heads of 64 with no mask and no dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import Plan, Signature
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

    def kernel(self, part: str, own_tiles: int) -> Kernel:
        return Kernel(
            self.backend,
            f"hopper_attention_{part}",
            THREADS,
            (2 * STAGES + own_tiles) * TILE_BYTES + SPARE_BYTES,
            Half=self.layouts[0],
            CAUSAL=self.settings["causal"],
            GROUPS=self.settings["groups"],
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
    if not signature.aligned:
        return None
    own = _Launcher(backend, signature)
    first, second = (own.kernel(part, own_tiles=2) for part in ("queries", "keys"))

    def launch(given: Sequence[Any]) -> None:
        fields = (
            *own.maps(given, "Q", "K", "V", "OUT", "GRAD"),
            *(given[STATISTICS], given[-1]),
            *own.targets(given, "GRAD_Q", "GRAD_K", "GRAD_V"),
            *own.sizes,
        )
        first(own.query_tiles, *fields)
        second(own.key_tiles, *fields)

    return Plan(launch, own.query_tiles * ROWS_BYTES, kernels=2)
