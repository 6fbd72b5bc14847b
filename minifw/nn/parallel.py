"""What single-process scripts import. minifw does not train on several processes."""

from __future__ import annotations

from minifw.core.missing import module_getattr
from minifw.distributed import init_process_group
from minifw.nn.modules.module import Module

__getattr__ = module_getattr(__name__)


class DistributedDataParallel(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        init_process_group()
