"""Views made in place: the tensor itself takes another layout over the same elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.state import Mode, interrupt_trace, state
from minifw.ops import views

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _relay(input: Tensor, view_of: Callable[..., Tensor], *settings: Any) -> Tensor:
    op = f"{view_of.__name__}_"
    if state.grad_enabled and input.requires_grad and input.is_leaf:
        raise RuntimeError(
            f"{op}: a leaf Variable that requires grad is being used in an in-place operation. "
            f"Use {view_of.__name__}."
        )
    if input._storage.owner is not None:  # it may outlive the step, and a replay moves only values
        interrupt_trace(f"{op} changes the shape of a tensor from outside the step")
    with Mode(grad_enabled=True):  # its history must end in its new shape
        view = view_of(input, *settings)
    if not input.is_leaf:
        input._set_history(view._edge)
    input._layout = view._layout
    input._refit_leaf()
    return input


def squeeze_(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    return _relay(input, views.squeeze, dim)


def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    return _relay(input, views.unsqueeze, dim)


def transpose_(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return _relay(input, views.transpose, dim0, dim1)


def t_(input: Tensor) -> Tensor:
    return _relay(input, views.t)
