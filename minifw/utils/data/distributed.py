"""Sharing a dataset out among several processes."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from minifw import distributed
from minifw.core.generator import Generator
from minifw.ops.choosing import randperm
from minifw.utils.data.sampler import Sampler


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index from `rank` on, of an order that all ranks share.

    Call `set_epoch` before each epoch for a new order. All ranks get equally many indices: the
    first ones are repeated, or with `drop_last` the last ones left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"Invalid rank {rank}: expected 0 to {self.num_replicas - 1}.")
        self.dataset, self.shuffle, self.seed, self.epoch = dataset, shuffle, seed, 0
        self.drop_last = drop_last

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.num_replicas)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = (
            randperm(size, generator=generator, device="cpu").tolist()
            if self.shuffle
            else range(size)
        )
        return (order[(self.rank + i * self.num_replicas) % size] for i in range(len(self)))
