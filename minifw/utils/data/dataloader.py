"""DataLoader: batches from a dataset, made here or ahead of time by worker processes."""

from __future__ import annotations

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from minifw.core.generator import Generator
from minifw.core.missing import module_getattr
from minifw.utils.data._collate import default_collate, default_convert, pinned
from minifw.utils.data._fetching import Fetcher, Stream
from minifw.utils.data._workers import Pool
from minifw.utils.data.dataset import IterableDataset
from minifw.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, draw_seed

__all__ = ["DataLoader", "default_collate"]
__getattr__ = module_getattr(__name__)

Sample = TypeVar("Sample", covariant=True)


class DataLoader(Generic[Sample]):
    """Iterates batches, in the sampler's order however many workers make them.

    Each worker keeps `prefetch_factor` batches ready, and has its own streams of minifw's,
    `random`'s and NumPy's numbers. `timeout` is in seconds. `batch_size=None` gives single samples.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        is_stream, has_order = isinstance(dataset, IterableDataset), shuffle or sampler is not None
        has_batches = batch_sampler is not None
        mistakes = {
            "num_workers and timeout cannot be negative": min(num_workers, timeout) < 0,
            "prefetch_factor must be at least 1": prefetch_factor is not None
            and prefetch_factor < 1,
            "prefetch_factor, persistent_workers and timeout need num_workers > 0": (
                not num_workers and (prefetch_factor or persistent_workers or timeout)
            ),
            "an IterableDataset takes no shuffle or sampler": is_stream
            and (has_order or has_batches),
            "give a sampler or shuffle, not both": shuffle and sampler is not None,
            "a batch_sampler excludes batch_size, shuffle, sampler and drop_last": (
                has_batches and (batch_size != 1 or has_order or drop_last)
            ),
            "drop_last needs a batch_size": batch_size is None and drop_last,
        }
        if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
            raise ValueError(f"DataLoader: {mistake}.")
        if shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        self.sampler: Any = SequentialSampler(dataset) if sampler is None else sampler
        self.batch_size = None if has_batches else batch_size
        self.batch_sampler: Any = batch_sampler
        if self.batch_size is not None:
            self.batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        is_batched = self.batch_sampler is not None
        self.collate_fn = collate_fn or (default_collate if is_batched else default_convert)
        self.dataset, self.drop_last, self.generator = dataset, drop_last, generator
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.multiprocessing_context = multiprocessing_context
        self._kept: _WorkerEpoch | None = None

    @property
    def _order(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        # Drawn even if unused, so that the number of workers changes no later draw.
        seed = draw_seed(self.generator)
        if not self.num_workers:
            return _Epoch(self)
        if self._kept is not None and self._kept.pool.stop.alive:
            return self._kept.start()
        epoch = _WorkerEpoch(self, seed)
        self._kept = epoch if self.persistent_workers else None
        return epoch.start()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}


class _Epoch:
    """Not a generator, so that iteration can go on after a bad sample. It holds no loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, loader.batch_sampler)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._order, self._pins = loader._order, loader.pin_memory
        self._indices: Iterator[Any] | None = None

    def _next_index(self) -> Any:
        if self._indices is None:
            self._indices = itertools.repeat(None) if self._is_stream else iter(self._order)
        return next(self._indices, Stream.ENDED)

    def _next_batch(self) -> Any:
        index = self._next_index()
        return index if index is Stream.ENDED else self._fetcher.fetch(index)

    def __next__(self) -> Any:
        if (batch := self._next_batch()) is Stream.ENDED:
            raise StopIteration
        return pinned(batch) if self._pins else batch

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._order)


class _WorkerEpoch(_Epoch):
    """Workers take turns, and each answer earns its worker the next request."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(loader)
        context = loader.multiprocessing_context
        if isinstance(context, str | None):
            context = multiprocessing.get_context(context)
        self.pool = Pool(context, loader.num_workers, self._fetcher, seed, loader.worker_init_fn)
        self._workers, self._depth = range(loader.num_workers), loader.prefetch_factor or 1
        self._timeout, self._persists = loader.timeout, loader.persistent_workers
        self._awaited: deque[int] = deque()

    def start(self) -> Self:
        while self._awaited:  # from an epoch that was left early
            self._answer()
        self._indices = None
        for turn, worker in itertools.product(range(self._depth), self._workers):
            self._ask(worker, restarts=turn == 0)
        return self

    def _ask(self, worker: int, restarts: bool = False) -> None:
        if (index := self._next_index()) is not Stream.ENDED:
            self.pool.ask(worker, index, restarts)
            self._awaited.append(worker)

    def _answer(self) -> tuple[int, Any, Exception | None]:
        if not self.pool.stop.alive:
            raise RuntimeError("DataLoader: this iterator's workers have been stopped.")
        try:
            batch, error = self.pool.answer(self._awaited[0], self._timeout)
        except BaseException:  # such as Ctrl-C: whether the answer was read is unknown
            self.pool.stop()
            raise
        return self._awaited.popleft(), batch, error

    def _next_batch(self) -> Any:
        while self._awaited:
            worker, batch, error = self._answer()
            if batch is Stream.ENDED:
                continue
            self._ask(worker)
            if error is None:
                return batch
            try:
                raise error
            finally:
                del error  # a cycle through this frame would keep the workers alive
        if not self._persists:
            self.pool.stop()
        return Stream.ENDED
