"""Filling weights in place, outside the tape."""

from __future__ import annotations

import math

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.generator import Generator
from minifw.core.missing import module_getattr
from minifw.ops.creation import from_numpy
from minifw.ops.random import rand, randn

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]
__getattr__ = module_getattr(__name__)


def constant_(tensor: Tensor, val: float) -> Tensor:
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, good to 0.2%, and then two steps of Newton's method."""
    scaled_log = (-(y**2)).log1p() / 0.147
    middle = 2 / (math.pi * 0.147) + scaled_log * (0.147 / 2)
    x = y.sign() * ((middle**2 - scaled_log).sqrt() - middle).clamp_min(0).sqrt()
    for _ in range(2):
        x = x - (x.erf() - y) * (x**2).exp() * (math.sqrt(math.pi) / 2)
    return x


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """A normal distribution cut to [a, b]. The bounds are values, not multiples of `std`."""
    if not (a <= b and std > 0):
        raise ValueError(f"trunc_normal_: expected a <= b and std > 0, not {a}, {b} and {std}.")
    width, edge = std * math.sqrt(2), 1 - 2**-52
    low, high = (math.erf((bound - mean) / width) for bound in (a, b))
    fractions = rand(tensor.shape, generator=generator, dtype=dtypes.float64, device=tensor.device)
    deviations = _inverse_erf((low + fractions * (high - low)).clamp(-edge, edge))
    tensor.detach().copy_((mean + deviations * width).clamp(a, b))
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows, or columns if those are fewer, times `gain`. They are made on the CPU."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: expected 2 dimensions or more, not {tensor.shape}.")
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    tall = max(rows, columns), min(rows, columns)
    q, r = np.linalg.qr(
        randn(tall, generator=generator, dtype=dtypes.float64, device="cpu").numpy()
    )
    matrix = from_numpy(q * np.sign(np.diag(r)) * gain)  # QR's own signs would bias it
    tensor.detach().copy_((matrix.T if rows < columns else matrix).reshape(tensor.shape))
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Filters with which each group of a convolution passes on as many channels as it can."""
    if tensor.ndim not in (3, 4, 5) or len(tensor) % groups:
        raise ValueError(
            f"dirac_: expected filters of 3 to 5 dimensions whose number groups={groups} divides, "
            f"not {tensor.shape}."
        )
    centres = tensor.detach().zero_()[(..., *(size // 2 for size in tensor.shape[2:]))]
    centres.unflatten(0, (groups, len(tensor) // groups)).diagonal(0, 1, 2).fill_(1)
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a layer's deviation that keeps a signal's size through `nonlinearity`."""
    slope = 0.01 if param is None else param
    gains = {
        "linear": 1.0,
        "conv1d": 1.0,
        "conv2d": 1.0,
        "conv_transpose1d": 1.0,
        "conv_transpose2d": 1.0,
        "sigmoid": 1.0,
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
        "selu": 3 / 4,
    }
    if nonlinearity not in gains:
        raise ValueError(f"unsupported nonlinearity {nonlinearity!r}; use one of {list(gains)}.")
    return gains[nonlinearity]


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ValueError(f"fan in and fan out need 2 dimensions or more, not {tensor.shape}.")
    field = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * field, "fan_out": tensor.shape[0] * field}


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode] or 1)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_fans(tensor).values()) or 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)
