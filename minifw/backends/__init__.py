"""Switches that choose how ops run. Each holds for every thread."""

from __future__ import annotations

from minifw.core.missing import module_getattr
from minifw.core.op import change_numerics
from minifw.core.state import process, strided

__all__ = ["cuda", "cudnn", "mps", "strided"]
__getattr__ = module_getattr(__name__)

PRECISIONS = ("highest", "high", "medium")


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU rounds the inputs of float32 products to TF32."""
    if precision not in PRECISIONS:
        raise ValueError(f"the precision must be one of {PRECISIONS}, not {precision!r}.")
    change_numerics(product_precision=precision)


def get_float32_matmul_precision() -> str:
    return process.numerics.product_precision


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make a run repeat bit for bit: no atomic sums, and no kernel chosen by timing."""
    change_numerics(deterministic=bool(mode))


def are_deterministic_algorithms_enabled() -> bool:
    return process.numerics.deterministic
