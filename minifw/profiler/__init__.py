"""Where the time goes: a table by op and kernel, a Chrome trace, and NVTX ranges."""

from minifw.core.missing import module_getattr
from minifw.profiler._profile import (
    ProfilerAction,
    ProfilerActivity,
    emit_nvtx,
    profile,
    record_function,
    schedule,
    tensorboard_trace_handler,
)

__all__ = [
    "ProfilerAction",
    "ProfilerActivity",
    "emit_nvtx",
    "profile",
    "record_function",
    "schedule",
    "tensorboard_trace_handler",
]
__getattr__ = module_getattr(__name__)
