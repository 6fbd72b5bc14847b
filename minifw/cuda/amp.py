"""PyTorch's older names for `minifw.amp` on a GPU."""

from __future__ import annotations

from typing import Any

from minifw import amp
from minifw.core import dtypes
from minifw.core.missing import module_getattr

__all__ = ["GradScaler", "autocast"]
__getattr__ = module_getattr(__name__)


class GradScaler(amp.GradScaler):
    """`minifw.amp.GradScaler("cuda", ...)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


class autocast(amp.autocast):
    """`minifw.autocast("cuda", ...)`."""

    def __init__(
        self, enabled: bool = True, dtype: dtypes.dtype = dtypes.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled)
