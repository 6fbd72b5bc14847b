import pytest
import torch.utils.data

from minifw.utils.data import DataLoader, DistributedSampler, Subset


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [2, 9, 10])
def test_ranks_get_pytorchs_shares(size, drop_last):
    for rank in range(3):
        options = range(size), 3, rank, False, 0, drop_last
        theirs = torch.utils.data.DistributedSampler(*options)
        assert list(DistributedSampler(*options)) == list(theirs)


def test_ranks_share_one_shuffle_per_epoch():
    samplers, epochs = [DistributedSampler(range(30), 3, rank) for rank in range(3)], []
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        epochs.append([index for sampler in samplers for index in sampler])
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(30))


def test_a_subset_fetches_whole_batches_if_its_dataset_can():
    class Negated(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert next(iter(DataLoader(Subset(Negated(range(9)), [7, 3]), 2))).tolist() == [-7, -3]
