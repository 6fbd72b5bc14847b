"""Samplers: the order in which a DataLoader visits indices. They draw only as they are read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from minifw._tensor import Tensor
from minifw.core.dtypes import Array
from minifw.core.generator import Generator
from minifw.core.missing import module_getattr
from minifw.ops.random import randint

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]
__getattr__ = module_getattr(__name__)

Index = TypeVar("Index", covariant=True)
CHUNK = 4096  # indices that are drawn, or made Python ints, at a time


def draw_seed(generator: Generator | None) -> int:
    return int(randint(2**62, (), generator=generator, device="cpu"))


def numpy_generator(generator: Generator | None) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))


def _drawn(draw: Callable[[], Array], count: int) -> Iterator[int]:
    """The first `count` indices of repeated draws."""
    while count:
        indices = draw()[:count]
        count -= len(indices)
        for start in range(0, len(indices), CHUNK):
            yield from indices[start : start + CHUNK].tolist()


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value <= 0:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


class Sampler(Generic[Index]):
    """A subclass defines `__iter__`, and `__len__` if the loader should have a length."""

    def __init__(self, data_source: object = None) -> None:
        pass

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__.")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Shuffled passes over the indices, or with `replacement` independent draws."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        _check_positive("the dataset's length", len(data_source))
        _check_positive("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """The length of an epoch."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        source, size = numpy_generator(self.generator), len(self.data_source)
        if self.replacement:
            return _drawn(lambda: source.integers(size, size=CHUNK), self.num_samples)
        return _drawn(lambda: source.permutation(size), self.num_samples)

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, shuffled."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        order = numpy_generator(self.generator).permutation(len(self))
        return (self.indices[position] for position in order.tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws index `i` in proportion to `weights[i]`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_positive("num_samples", num_samples)
        given = weights.numpy(force=True) if isinstance(weights, Tensor) else weights
        self.weights = np.array(given, np.float64)
        if self.weights.ndim != 1 or not 0 < self.weights.sum() < np.inf or self.weights.min() < 0:
            raise ValueError("weights must be one row of finite numbers: none below 0, some above.")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        source, weights = numpy_generator(self.generator), np.asarray(self.weights)
        size, chances = len(weights), weights / weights.sum()
        count = max(size, CHUNK) if self.replacement else self.num_samples
        return _drawn(lambda: source.choice(size, count, self.replacement, chances), len(self))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Lists of `batch_size` items. `drop_last` leaves out a shorter last one."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        _check_positive("batch_size", batch_size)
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)
