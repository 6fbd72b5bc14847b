"""Small ops around training. `data`, `checkpoint` and `tensorboard` are imported on first use."""

from minifw.core.missing import module_getattr
from minifw.ops.sleeping import sleep
from minifw.ops.upkeep import add_update_, check_non_finite
from minifw.utils._comparing import checksum, max_tensor_diff
from minifw.utils._packing import pack_params, relayout, unpack_params

__all__ = [  # no submodule, since `import *` must not need an extra
    "add_update_",
    "check_non_finite",
    "checksum",
    "max_tensor_diff",
    "pack_params",
    "relayout",
    "sleep",
    "unpack_params",
]
__getattr__ = module_getattr(__name__)
