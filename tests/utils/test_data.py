"""Datasets, samplers and the loader, against PyTorch's where no random number is drawn."""

import collections
import itertools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch

import minifw
from minifw.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = collections.namedtuple("Pair", "a b")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


class Calls(data.Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


def described(batch):
    if hasattr(batch, "tolist"):
        return str(batch.dtype).rpartition(".")[2], batch.tolist()
    if isinstance(batch, dict):
        return {key: described(item) for key, item in batch.items()}
    return (
        batch if isinstance(batch, str | int | float) else (type(batch), [*map(described, batch)])
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"batch_size": 2, "drop_last": True, "num_workers": 2, "pin_memory": True},
        {"batch_size": None},
        {"batch_sampler": [[4, 0], [1]], "num_workers": 1},
        {"sampler": [3, 1], "collate_fn": len},
    ],
)
@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_batches_are_pytorchs(options):
    def batches(library):
        def sample(i):
            numbers = {"n": i, "x": i / 2, "flag": i > 1, "text": str(i), "s": np.int16(i)}
            tensor = library.full((2, 3), i).t().bfloat16()
            return tensor, np.full(2, i, np.float32), numbers, Pair(i, [i, i])

        loader = library.utils.data.DataLoader(Calls(sample, 5), **options)
        return len(loader), [str(described(x)).replace("tuple", "list") for x in loader]

    assert batches(minifw) == batches(torch)


@pytest.mark.parametrize(("workers", "persists"), [(0, False), (3, False), (2, True)])
def test_streams_interleave_as_in_pytorch(workers, persists):
    def epochs(library):
        class Uneven(library.utils.data.IterableDataset):
            def __iter__(self):
                info = library.utils.data.get_worker_info()
                own = info.id if info else 2
                return iter(range(100 * own, 100 * own + 1 + 4 * own))

        options = {"num_workers": workers, "persistent_workers": persists}
        loader = library.utils.data.DataLoader(Uneven(), 2, **options)
        next(iter(loader))
        return [[x.tolist() for x in loader] for _ in range(2)]

    assert epochs(minifw) == epochs(torch)


def test_endless_data_is_read_lazily():
    class Endless(data.IterableDataset):
        def __iter__(self):
            return itertools.count()

    assert next(iter(data.DataLoader(Endless(), 3, num_workers=1))).tolist() == [0, 1, 2]
    sampler = data.RandomSampler(range(5), replacement=True, num_samples=int(1e10))
    loader = data.DataLoader(range(5), 200, sampler=sampler, num_workers=1)
    assert len(loader) == 5 * 10**7 and set(next(iter(loader)).tolist()) == set(range(5))


def test_shuffling_repeats_with_a_seed_whatever_the_workers():
    def epochs(**options):
        minifw.manual_seed(3)
        loader = data.DataLoader(range(20), 4, shuffle=True, **options)
        return [minifw.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs()
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert epochs(num_workers=2, persistent_workers=True) == [first, second]


def test_workers_have_distinct_repeatable_streams():
    def draws(index):
        return minifw.rand(()).item(), random.random(), np.random.rand()

    def run():
        minifw.manual_seed(1)
        loader = data.DataLoader(Calls(draws), None, num_workers=2)
        return [x for _ in range(2) for sample in loader for x in sample]

    assert run() == run() and len(set(run())) == 24


def test_worker_init_fn_sees_its_own_dataset():
    def set_up(worker):
        data.get_worker_info().dataset.function = lambda index: 10 * worker + index

    loader = data.DataLoader(Calls(None), None, num_workers=2, worker_init_fn=set_up)
    assert list(loader) == [0, 11, 2, 13] and data.get_worker_info() is None


def test_forked_workers_compute_after_the_parent_has(device):
    def product(index):
        return (minifw.ones(256, 256) @ minifw.ones(256, 256)).exp().isinf().sum().item()

    on_device = minifw.ones(4, device=device) + product(0)
    assert list(data.DataLoader(Calls(product, 2), None, num_workers=2, timeout=60)) == [65536] * 2
    assert on_device.sum().item() == 4 * 65537


def test_spawned_workers():
    dataset = data.TensorDataset(minifw.arange(4))
    loader = data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    assert [x.tolist() for (x,) in loader] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_surfaces_in_its_turn(workers):
    batches = iter(data.DataLoader(Calls(lambda i: 6 // (i - 1)), None, num_workers=workers))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6, 3]


@pytest.mark.parametrize(
    ("sample", "timeout", "message"),
    [
        (lambda i: os._exit(3), 0, "exited unexpectedly, with code 3"),
        (lambda i: time.sleep(60), 0.05, "timed out"),
        (lambda i: next(iter(())), 0, "StopIteration"),
    ],
)
def test_failing_workers(sample, timeout, message, monkeypatch):
    monkeypatch.setattr("minifw.utils.data._workers.SECONDS_TO_FINISH", 0.5)
    with pytest.raises(RuntimeError, match=message):
        list(data.DataLoader(Calls(sample), num_workers=1, timeout=timeout))


def test_a_tensor_datasets_batches(device):
    table = minifw.arange(12, device=device).view(3, 4).t()
    dataset = data.Subset(data.TensorDataset(table, table[:, 0]), [3, 2, -4])
    batches = [[part.tolist() for part in batch] for batch in data.DataLoader(dataset, 2)]
    assert batches == [[[[3, 7, 11], [2, 6, 10]], [3, 2]], [[[0, 4, 8]], [0]]]


def test_cutting_and_joining():
    joined = data.TensorDataset(minifw.arange(3)) + data.Subset([(7,), (8,), (9,)], [2, 0])
    assert [int(joined[i][0]) for i in (0, 2, 3, -1)] == [0, 2, 9, 7] and len(joined) == 5
    for lengths in ([0.25, 0.25, 0.5], [3, 8]):
        parts = data.random_split(range(11), lengths, minifw.Generator().manual_seed(1))
        theirs = torch.utils.data.random_split(range(11), lengths)
        assert list(map(len, parts)) == list(map(len, theirs))
        assert sorted(itertools.chain(*parts)) == list(range(11))


def test_random_samplers():
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert sorted(data.SubsetRandomSampler([5, 9, 7])) == [5, 7, 9]
    assert sorted(data.WeightedRandomSampler([1, 0, 9], 2, replacement=False)) == [0, 2]
    counts = collections.Counter(data.WeightedRandomSampler(minifw.tensor([1.0, 0, 3]), 8000))
    assert counts.keys() == {0, 2} and abs(counts[0] - 2000) < 160


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"persistent_workers": True},
        {"num_workers": -1},
    ],
)
def test_misuse_raises_as_in_pytorch(options):
    for library in (minifw, torch):
        with pytest.raises(ValueError):
            library.utils.data.dataloader.DataLoader([1], **options)
