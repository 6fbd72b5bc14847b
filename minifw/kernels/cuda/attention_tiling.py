"""How an attention problem is cut into tiles: the constants and fields that its kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Signature
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import value_type
from minifw.kernels.shaping import ceil_div, dropout_fields

# Positions among a launch's arguments. Those in the dicts are (batch, heads, length, size).
MASK, KEY, CALL, SPANS, STATISTICS = 3, 4, 5, 6, 8
FORWARD = {"Q": 0, "K": 1, "V": 2, "OUT": 7}
BACKWARD = {**FORWARD, "GRAD": 9, "GRAD_Q": 10, "GRAD_K": 11, "GRAD_V": 12}

TILES, WIDEST = (64, 32), 256
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}  # a block's limit
USUAL_SHARED_KIB = 99


def padded(nbytes: int) -> int:
    return ALIGNMENT * ceil_div(nbytes, ALIGNMENT)


def _has_aligned_rows(x: Layout, multiple: int) -> bool:
    steps = (stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1)
    return not any(count % multiple for count in (x.shape[3], *steps))


class Tiling:
    """`fits` depends on shapes, types and the card alone, so both directions agree on it."""

    def __init__(self, backend: CudaBackend, signature: Signature, places: Mapping[str, int]):
        self.backend, self.settings, self.places = backend, signature.settings, places
        self.layouts: Sequence[Any] = signature.inputs + signature.outputs
        q, k, v, mask = self.layouts[:4]
        self.batch, self.head_count, self.queries, self.key_size = q.shape
        self.keys, self.value_size = v.shape[2:]
        self.all_heads, self.groups = self.batch * self.head_count, self.settings["groups"]
        self.element: dtypes.dtype = q.dtype
        self.value = value_type(q)
        self.mask = mask and mask.broadcast((*q.shape[:3], self.keys))
        self.packed, self.pointers_aligned = self.layouts[SPANS] is not None, signature.aligned

        capability, multiple = backend.runtime.capability, max(ALIGNMENT // q.dtype.itemsize, 4)
        self.aligned = signature.aligned and all(
            _has_aligned_rows(self.layouts[place], multiple) for place in places.values()
        )
        self.tensor_cores = self.aligned and q.dtype in dtypes.HALVES and capability >= (8, 0)
        adds = mask is not None and mask.dtype is not dtypes.bool
        self.scales_first = adds or self.settings["scale"] <= 0 or not self.tensor_cores
        self.row_bytes = (2 + self.scales_first) * self.value.itemsize
        self.key_width = 16 * ceil_div(self.key_size, 16)
        self.widest = max(self.key_size, self.value_size)

        self.room = 1024 * SHARED_KIB.get(capability, USUAL_SHARED_KIB)
        for self.tile in TILES:
            self.key_bytes, self.value_bytes = map(self._bytes, (self.key_size, self.value_size))
            if has_room := self.backward_bytes(1, 0) <= self.room:
                break
        self.query_tiles = ceil_div(self.queries, self.tile)
        self.key_tiles = ceil_div(self.keys, self.tile)
        is_countable = self.all_heads * max(self.queries, self.keys) < 2**31 - TILES[0]
        self.is_empty = 0 in (q.numel, k.numel, v.numel)
        self.fits = has_room and self.widest <= WIDEST and is_countable and not self.is_empty

        # A word for each tile of the mask that differs from the others.
        sizes, steps = (*q.shape[:2], self.query_tiles), self.mask.strides if mask else (0, 0, 0)
        distinct = [size if step else 1 for size, step in zip(sizes, steps, strict=False)]
        self.summaries = Layout.dense(dtypes.int32, (*distinct, self.key_tiles))
        self.summary_strides = self.summaries.broadcast((*sizes, self.key_tiles)).strides[:3]
        self.summary_bytes = padded(self.summaries.nbytes) if mask else 0

    def _bytes(self, size: int) -> int:
        """Of a `Rows<size>`."""
        return self.tile * (16 * ceil_div(size, 16) * self.element.itemsize + ALIGNMENT)

    def backward_bytes(self, stages: int, rows: int) -> int:
        """The shared memory of attention_backward.cu, which needs the most."""
        tiles = (1 + stages) * (self.key_bytes + self.value_bytes) + 2 * self._bytes(self.tile)
        return tiles + (rows * self.row_bytes or 2 * ALIGNMENT)

    def stages(self, widest: int) -> int:
        """Two hide the wait for a tile, but for heads past `widest` they cost too many blocks."""
        has_room = 3 * (self.key_bytes + self.value_bytes) <= self.room
        return 1 + (self.tensor_cores and self.widest <= widest and has_room)

    def resident_blocks(self, *, narrow: int, wide: int) -> int:
        """How many blocks the registers should leave room for, by the bytes of a row of sums."""
        row_bytes = self.widest * self.value.itemsize
        return narrow if row_bytes <= 256 else wide if row_bytes <= 512 else 1

    def _mask_constants(self) -> dict[str, Any]:
        mask = self.mask
        is_aligned = mask and mask.strides[3] == 1 and _has_aligned_rows(mask, 8)
        return {"Mask": mask, "MASK_ALIGNED": bool(is_aligned and self.pointers_aligned)}

    def _constants(self, places: Mapping[str, int]) -> dict[str, Any]:
        # Only tensor cores are fast enough to gain from knowing the strides.
        strides = {
            f"{name}_STRIDE": f"{self.layouts[place].strides[2] * self.tensor_cores}ll"
            for name, place in places.items()
        }
        return {
            "Element": self.element,
            "Value": self.value,
            "KEY_SIZE": self.key_size,
            "VALUE_SIZE": self.value_size,
            "GROUPS": self.groups,
            "TENSOR_CORES": str(int(self.tensor_cores)),  # for the preprocessor
            "ALIGNED": self.aligned,
            "CAUSAL": self.settings["causal"],
            "PACKED": self.packed,
            "DROPS": bool(self.settings["p"]),
            "BLIND_IS_NAN": self.settings["blind_is_nan"],
            "SCALES_FIRST": self.scales_first,
            "WHOLE_TILES": self.queries % self.tile == self.keys % self.tile == 0,
            "WHOLE_OCTETS": bool(self.settings["p"]) and self.keys % 8 == 0,
            **self._mask_constants(),
            **strides,
        }

    def kernel(self, file: str, shared_bytes: int, **own: Any) -> Kernel:
        constants = self._constants(self.places) | own
        return Kernel(self.backend, file, 2 * self.tile, shared_bytes, **constants)

    def heads(self, arguments: Sequence[Any], places: Iterable[int]) -> list[int]:
        """The fields of a `Heads` for each of `places`."""
        return [x for i in places for x in (arguments[i], *self.layouts[i].strides[:3])]

    def _masks_and_problem(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        threshold, keep_scale = dropout_fields(self.settings)
        return (
            *(arguments[MASK], *(self.mask.strides if self.mask else (0, 0, 0, 0))),
            *(arguments[-1], *self.summary_strides, arguments[SPANS]),
            *(self.head_count, self.queries, self.keys, self.settings["scale"]),
            # A threshold that keeps nothing does not fit the kernel's 16 bits.
            *(arguments[KEY], arguments[CALL], threshold, keep_scale * (threshold < 2**16)),
        )

    def operands(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The fields of an `Operands`. The mask's summaries head the workspace."""
        heads = self.heads(arguments, FORWARD.values())
        return *heads, arguments[STATISTICS], *self._masks_and_problem(arguments)

    def summariser(self) -> Callable[[Sequence[Any]], None]:
        """What launches attention_summary.cu, if there is a mask."""
        if self.mask is None:
            return lambda arguments: None
        kernel = Kernel(self.backend, "attention_summary", 2 * self.tile, **self._constants({}))
        blocks, distinct = self.summaries.numel, self.summaries.shape[1:3]
        return lambda arguments: kernel(blocks, *self._masks_and_problem(arguments), *distinct)
