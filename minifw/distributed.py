"""What single-process scripts import and ask. minifw does not train on several processes."""

from __future__ import annotations

import enum
from typing import NoReturn

from minifw.core.missing import module_getattr

__all__ = ["ReduceOp", "is_available", "is_initialized"]
__getattr__ = module_getattr(__name__)

ReduceOp = enum.Enum("ReduceOp", "SUM AVG MAX MIN")


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("minifw trains in one process. Start the script without a launcher.")


# A script imports these at its top, and calls them only under a launcher.
init_process_group = destroy_process_group = get_rank = get_world_size = barrier = _refuse
all_reduce = broadcast = all_gather_into_tensor = reduce_scatter_tensor = _refuse
