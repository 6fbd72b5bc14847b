"""Datasets, samplers, and the DataLoader that turns them into batches."""

from minifw.core.missing import module_getattr
from minifw.utils.data._collate import default_collate
from minifw.utils.data._workers import get_worker_info
from minifw.utils.data.dataloader import DataLoader
from minifw.utils.data.dataset import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from minifw.utils.data.distributed import DistributedSampler
from minifw.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "get_worker_info",
    "random_split",
]
__getattr__ = module_getattr(__name__)
