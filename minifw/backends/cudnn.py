"""The switches for convolution on a GPU.

`allow_tf32` lets float32 convolutions round their inputs to TF32; it is off at first. `benchmark`,
`deterministic` and `enabled` can be set, and change nothing: a compiled step always times its
engines, and every engine that minifw takes is deterministic.
"""

from __future__ import annotations

import sys
import types

from minifw.core.missing import missing_name, module_getattr
from minifw.core.op import change_numerics
from minifw.core.state import process
from minifw.cuda import is_available

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available"]
__getattr__ = module_getattr(__name__)

allow_tf32 = benchmark = deterministic = False
enabled = True


class _WithSwitch(types.ModuleType):
    """A module has properties only by way of its class."""

    @property
    def allow_tf32(self) -> bool:
        return process.numerics.tf32_convolutions

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        change_numerics(tf32_convolutions=bool(allowed))

    def __setattr__(self, name: str, value: object) -> None:
        if name not in __all__ and not name.startswith("_"):
            raise missing_name(__name__, name, lambda: __all__)
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _WithSwitch
