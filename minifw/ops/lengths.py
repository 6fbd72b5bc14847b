"""What the ops over padded batches share: each sequence's length, and checks of such numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from minifw.core import dtypes
from minifw.core.bad_indices import bad_index_message
from minifw.core.dtypes import Array
from minifw.core.tensor_base import TensorBase
from minifw.ops.creation import as_tensor

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Lengths: TypeAlias = "Tensor | Sequence[int] | int"


def check_range(blamed: str, numbers: Array, size: int) -> None:
    """For references: the error that a kernel's `IndexCheck` gives."""
    wrong = numbers[(numbers < 0) | (numbers >= size)]
    if wrong.size:
        raise IndexError(bad_index_message(blamed, wrong[0], size))


def as_integers(op: str, name: str, numbers: Lengths, beside: Tensor) -> Tensor:
    """`numbers` as contiguous int64, on the device of `beside`."""
    found = as_tensor(numbers, device=beside.device)
    is_empty_list = not isinstance(numbers, TensorBase) and not found.numel()
    if (found.dtype.is_differentiable or found.dtype is dtypes.bool) and not is_empty_list:
        raise RuntimeError(f"{op}: {name} must be integers, not {found.dtype}. Use .long().")
    return found.long().contiguous()


def as_lengths(op: str, name: str, lengths: Lengths, batch: int, beside: Tensor) -> Tensor:
    found = as_integers(op, name, lengths, beside)
    if found.numel() != batch:
        raise RuntimeError(
            f"{op}: {name} has shape {tuple(found.shape)}, but must hold one length for each of "
            f"the batch's {batch} sequences. Is the batch in the right dimension?"
        )
    return found.view(batch)
