"""Checks of users' arguments that many ops share. Each error names the op, the facts and a fix."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from minifw.core.modes import is_autocast_enabled
from minifw.core.tensor_base import TensorBase

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def check_floating(op: str, **tensors: Any) -> None:
    """Each is None, or a tensor of real floats."""
    for name, x in tensors.items():
        if x is None:
            continue
        if not isinstance(x, TensorBase):
            raise TypeError(f"{op}: {name} must be a Tensor, not {type(x).__name__}.")
        element = x._layout.dtype
        if not element.is_floating_point:
            fix = ".real, .imag or .abs()" if element.is_complex else ".float()"
            raise RuntimeError(f"{op}: {name} must be floating point, not {element}. Use {fix}.")


def check_product_types(op: str, x: Tensor, **weights: Tensor | None) -> None:
    """The weights of products with `x` have its type, unless autocast will see to that."""
    check_floating(op, x=x, **weights)
    for name, weight in weights.items():
        if weight is None or weight.dtype is x.dtype or is_autocast_enabled(x.device.type):
            continue
        raise RuntimeError(
            f"{op}: x is {x.dtype}, but {name} {weight.dtype}. Cast with .to(dtype)."
        )


def check_act(op: str, act: str | None, choices: Collection[str]) -> None:
    if act is not None and act not in choices:
        raise ValueError(f"{op}: act must be None or one of {list(choices)}, not {act!r}.")


def as_number(op: str, name: str, value: Any, fix: str = "Detach it.") -> float:
    """A setting's value. One that was meant to learn would silently stay as it is."""
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{op}: {name} is a number, and gets no gradient. {fix}")
    return float(value)
