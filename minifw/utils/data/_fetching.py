"""Making one batch, in whichever process."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

from minifw._tensor import Tensor
from minifw.ops.creation import tensor
from minifw.utils.data._collate import default_collate
from minifw.utils.data.dataset import IterableDataset, Subset, TensorDataset
from minifw.utils.data.sampler import BatchSampler


class Stream(enum.Enum):
    ENDED = enum.auto()


def _rows(dataset: Any, indices: Any) -> list[Tensor] | None:
    """A TensorDataset's collated batch, in one op per tensor instead of one per sample."""
    if type(dataset) is Subset:
        return _rows(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not TensorDataset or type(indices) is not list:
        return None
    if set(map(type, indices)) != {int} or min(indices) < 0:
        return None
    return [x.index_select(0, tensor(indices, device=x.device)) for x in dataset.tensors]


class Fetcher:
    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        batches: Any,  # the loader's batch sampler, or None
    ) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, batches is not None
        self._stream: Any = dataset if isinstance(dataset, IterableDataset) else None
        if self._stream is not None and self._is_batched:
            self._stream = BatchSampler(dataset, batches.batch_size, batches.drop_last)
        self._items: Iterator[Any] | None = None

    def restart(self) -> None:
        self._items = None

    def fetch(self, index: Any) -> Any:
        """The batch at `index`. A stream gives its next one, or `Stream.ENDED`."""
        is_plain = self._is_batched and self._collate is default_collate
        if is_plain and (rows := _rows(self.dataset, index)):
            return rows
        try:
            samples = self._samples(index)
            return samples if samples is Stream.ENDED else self._collate(samples)
        except StopIteration as error:  # it would pass for the end of the epoch
            raise RuntimeError("the dataset or collate_fn raised StopIteration.") from error

    def _samples(self, index: Any) -> Any:
        if self._stream is not None:
            if self._items is None:
                self._items = iter(self._stream)
            return next(self._items, Stream.ENDED)
        if not self._is_batched:
            return self.dataset[index]
        if fetch_all := getattr(self.dataset, "__getitems__", None):
            return fetch_all(index)
        return [self.dataset[each] for each in index]
