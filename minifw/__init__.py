"""minifw: a small deep-learning framework with PyTorch's names and its own fused CUDA kernels."""

import builtins
from math import inf, nan, pi
from typing import TYPE_CHECKING

from minifw import _functions, backends
from minifw._functions import *  # noqa: F403
from minifw._tensor import Tensor
from minifw.backends import (
    are_deterministic_algorithms_enabled,
    get_float32_matmul_precision,
    set_float32_matmul_precision,
    use_deterministic_algorithms,
)
from minifw.core.backend import OutOfMemoryError
from minifw.core.device import device, get_default_device, set_default_device
from minifw.core.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    dtype,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
)
from minifw.core.generator import Generator, default_generator
from minifw.core.layout import Size, channels_last, contiguous_format, preserve_format
from minifw.core.missing import module_getattr
from minifw.core.modes import (
    autocast,
    enable_grad,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from minifw.ops.sharing import from_dlpack
from minifw.random import seed

if TYPE_CHECKING:  # these are imported on first use
    from minifw import amp, autograd, compiler, cuda, fft, nn, optim
    from minifw._compile import compile
    from minifw.serialization import load, save

__version__ = "0.1.0"

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
cfloat, cdouble = complex64, complex128


def as_torch() -> None:
    """From now on, `import torch` and its submodules give minifw. Call it before they are imported.

    That holds in this process and its `multiprocessing` workers, not in programs that it starts.
    """
    from minifw._as_torch import install  # which imports multiprocessing

    install()


def get_default_dtype() -> dtype:
    """It is always float32."""
    return float32


def is_floating_point(input: Tensor) -> builtins.bool:
    return input.is_floating_point()


def is_tensor(obj: object) -> builtins.bool:
    return isinstance(obj, Tensor)


__all__ = [
    "Generator",
    "OutOfMemoryError",
    "Size",
    "Tensor",
    "amp",
    "are_deterministic_algorithms_enabled",
    "as_torch",
    "autocast",
    "autograd",
    "backends",
    "bfloat16",
    "bool",
    "cdouble",
    "cfloat",
    "channels_last",
    "compile",
    "compiler",
    "complex64",
    "complex128",
    "contiguous_format",
    "cuda",
    "default_generator",
    "device",
    "double",
    "dtype",
    "enable_grad",
    "fft",
    "float",
    "float16",
    "float32",
    "float64",
    "from_dlpack",
    "get_default_device",
    "get_default_dtype",
    "get_float32_matmul_precision",
    "half",
    "inf",
    "inference_mode",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_autocast_enabled",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "load",
    "long",
    "nan",
    "nn",
    "no_grad",
    "optim",
    "pi",
    "preserve_format",
    "promote_types",
    "save",
    "seed",
    "set_default_device",
    "set_float32_matmul_precision",
    "set_grad_enabled",
    "short",
    "uint8",
    "use_deterministic_algorithms",
]
__all__ += _functions.__all__
__getattr__ = module_getattr(
    __name__, compile="minifw._compile", load="minifw.serialization", save="minifw.serialization"
)


def __dir__() -> list[str]:
    return __all__
