"""The state of the random numbers: a seed and a count of calls."""

from __future__ import annotations

import operator
import secrets
import warnings
import zlib
from typing import TYPE_CHECKING

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, backend_for
from minifw.core.device import DeviceLike
from minifw.core.device import device as Device
from minifw.core.dtypes import Array
from minifw.core.host import to_array, upload
from minifw.core.state import interrupt_trace, state

if TYPE_CHECKING:
    from minifw._tensor import Tensor

PYTORCH_STATE_BYTES = 5056  # of its CPU generator, which checkpoints hold


def _key(seed: int, call: int) -> Array:
    return np.array([seed, call], "<u8").view(np.int64)


class Generator:
    """An independent stream of random numbers, which gives the same bits on every device."""

    _unguarded = ("_seed", "_calls", "_keys")  # a compiled step reads these at each replay

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self.device = Device(device)
        self._seed = 0
        self._calls = 0
        self._keys: dict[tuple[Backend, int], Tensor] = {}  # by device and seed

    def manual_seed(self, seed: int) -> Generator:
        interrupt_trace("it seeds a generator")
        self._seed, self._calls, self._keys = operator.index(seed) % 2**64, 0, {}
        return self

    def seed(self) -> int:
        """Seed from the system's entropy, and return the seed."""
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        interrupt_trace("it reads a generator's state")
        return self._seed

    def get_state(self) -> Tensor:
        interrupt_trace("it reads a generator's state")
        return upload(backend_for("cpu"), _key(*self._advance(0)).view(np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        if new_state.dtype is dtypes.uint8 and new_state.shape == (PYTORCH_STATE_BYTES,):
            message = "set_state: this state is PyTorch's, so it only serves as a seed."
            warnings.warn(message, stacklevel=2)
            return self.manual_seed(zlib.crc32(to_array(new_state).tobytes()))
        if new_state.dtype is not dtypes.uint8 or new_state.shape != (16,):
            raise RuntimeError("set_state: expected the 16 bytes that get_state() returns.")
        seed, calls = to_array(new_state).copy().view("<u8").tolist()
        self.manual_seed(seed)._calls = calls
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_keys": {}}

    def _advance(self, calls: int) -> tuple[int, int]:
        """Set aside the next `calls` call numbers, and return the seed and the first of them."""
        # The interpreter switches threads only at calls and loops, so none must come in between.
        first, self._calls = self._calls, self._calls + calls
        return self._seed, first

    def _reserve(self, calls: int) -> Array:
        """The key for a replay's draws."""
        return _key(*(state.advance or Generator._advance)(self, calls))

    def _draw(self, backend: Backend) -> tuple[Tensor, int]:
        """The `key` and `call` of one random op. Its call number is `key[1] + call`."""
        return (state.draw or Generator._draw_anew)(self, backend)

    def _draw_anew(self, backend: Backend) -> tuple[Tensor, int]:
        if state.tracer is not None:
            return state.tracer.draw(backend, self)
        seed, call = (state.advance or Generator._advance)(self, 1)
        if (key := self._keys.get((backend, seed))) is None:
            key = self._keys[backend, seed] = upload(backend, _key(seed, 0))
        return key, call


default_generator = Generator()
default_generator.seed()
