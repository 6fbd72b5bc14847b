"""Joining samples into a batch, and walking through one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.ops.creation import from_numpy, tensor
from minifw.ops.joining import stack


def _mapping_like(example: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    if not isinstance(example, MutableMapping):
        return entries
    result = copy.copy(example)  # a subclass's constructor may take anything
    result.update(entries)
    return result


def _sequence_like(example: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(example)
    return kind(*items) if hasattr(example, "_fields") else items


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers, keeping the dicts and tuples that they are nested in."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray | np.generic):
        if len(shapes := {np.shape(array) for array in batch}) > 1:
            raise RuntimeError(f"default_collate: the samples' shapes differ: {sorted(shapes)}.")
        return from_numpy(np.stack(batch))
    if isinstance(first, int | float):
        return tensor(batch, dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _mapping_like(first, {k: default_collate([x[k] for x in batch]) for k in first})
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(f"default_collate: the samples' lengths differ: {sorted(lengths)}.")
        return _sequence_like(first, list(map(default_collate, zip(*batch, strict=True))))
    raise TypeError(f"default_collate cannot batch a {type(first).__name__}. Pass a collate_fn.")


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return _mapping_like(value, {key: change(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _sequence_like(value, list(map(change, value)))
    return value


def default_convert(sample: Any) -> Any:
    """For a sample that is not batched: its NumPy numbers become tensors."""
    if isinstance(sample, np.ndarray | np.generic) and sample.dtype.kind not in "OSU":
        return from_numpy(np.asarray(sample))
    return _mapped(default_convert, sample)


def pinned(batch: Any) -> Any:
    if isinstance(batch, Tensor) and batch.is_cuda:
        return batch
    return batch.pin_memory() if hasattr(batch, "pin_memory") else _mapped(pinned, batch)
