"""Parameter: a tensor that a Module owns and an optimizer moves."""

from __future__ import annotations

from typing import Any, Self

from minifw._tensor import Tensor

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A leaf that shares `data`'s memory, and is registered when assigned to a Module."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Parameter: expected a Tensor, but got {type(data).__name__}.")
        self._become(Tensor() if data is None else data)
        self.requires_grad = requires_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model starts with no gradients."""
        return self._deep_copy_without_grad(memo)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
