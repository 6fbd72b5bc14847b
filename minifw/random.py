"""The default generator, which serves every device, and the samplers that PyTorch lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from minifw.core.generator import default_generator
from minifw.core.missing import module_getattr
from minifw.ops.choosing import shuffle
from minifw.ops.random import get_rng_state, initial_seed, manual_seed, set_rng_state
from minifw.ops.rejection import beta, gamma

__all__ = [
    "beta",
    "fork_rng",
    "gamma",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
    "shuffle",
]
__getattr__ = module_getattr(__name__)


def seed() -> int:
    """Seed from the system's entropy, and return the seed."""
    return default_generator.seed()


@contextlib.contextmanager
def fork_rng(devices: object = None, enabled: bool = True) -> Iterator[None]:
    """Put the generator back as it was, after a `with` block."""
    before = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(before)
