"""Fake quantisation for training, and saturating arithmetic on quantised integers."""

from minifw.core.missing import module_getattr
from minifw.ops.fake_quantisation import (
    fake_quantize_per_channel_affine,
    fake_quantize_per_tensor_affine,
    lsq,
    tqt,
)
from minifw.ops.fixed_point import elemwise, mul_add, requantize, rmulh, round_shift

__all__ = [
    "elemwise",
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "lsq",
    "mul_add",
    "requantize",
    "rmulh",
    "round_shift",
    "tqt",
]
__getattr__ = module_getattr(__name__)
