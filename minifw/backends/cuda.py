"""The switch for matrix products on a GPU."""

from __future__ import annotations

from minifw.backends import get_float32_matmul_precision, set_float32_matmul_precision
from minifw.core.missing import module_getattr

__all__ = ["matmul"]
__getattr__ = module_getattr(__name__)


class _Matmul:
    # Products always sum in float32, so permissions to sum in less are accepted and not used.
    __slots__ = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")

    @property
    def allow_tf32(self) -> bool:
        return get_float32_matmul_precision() != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, name: str) -> None:
        if name not in ("tf32", "ieee", "none"):
            raise ValueError(f"fp32_precision must be 'tf32', 'ieee' or 'none', not {name!r}.")
        self.allow_tf32 = name == "tf32"


matmul = _Matmul()
