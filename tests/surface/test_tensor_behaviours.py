"""What scripts rely on of tensors. tests/core/test_tensor.py has promotion and 0-d tensors."""

import math
import random

import numpy as np
import pytest
import torch

import minifw
from tests.oracle import assert_same_as_torch, make, normal


def test_python_numbers_choose_the_dtype(device):
    def scenario(library, device):
        whole, half = library.tensor([3], device=device), library.ones(1, device=device).half()
        return [library.tensor(0.5, device=device), whole, whole / whole, whole * 0.5, half * 0.5]

    assert_same_as_torch(scenario, device)


def test_a_0d_tensor_in_percent_formats_and_as_a_fill_value(device):
    two = minifw.tensor(2, device=device)
    assert "%d %.1f" % (two, two / 4) == "2 0.5"  # noqa: UP031
    assert minifw.zeros(2, device=device).fill_(two).tolist() == [2, 2]


def test_shapes_slice_and_concatenate():
    def scenario(library, device):
        x = library.ones(2, 3, 4)
        shape = x.shape[:-1] + (2, 2)  # noqa: RUF005
        made = x.view(shape), x.view(*shape), library.zeros(x.size()[1:]), x.new_ones(x.shape * 2)
        return [*made, x.shape[1:].numel(), x.shape == (2, 3, 4), len(x), *x]

    assert_same_as_torch(scenario, "cpu")


def test_aliases_write_through(device):
    layer = minifw.nn.Linear(2, 2, device=device)
    layer.state_dict()["weight"].zero_()
    layer.weight.data[0] += 1
    layer.weight.detach().t()[1].add_(2)
    assert layer.weight.tolist() == [[1, 3], [0, 2]]


def test_a_key_value_cache_is_written_in_place(device):
    def scenario(library, device):
        cache = library.zeros(2, 6, 3, device=device)
        seen = cache[:, :5]
        new = make(library, normal(2, 2, 3), device)
        cache[:1, 0:2] = new[:1]
        cache[:, library.tensor([2, 3], device=device)] = new
        cache.index_copy_(1, library.tensor([5, 4], device=device), new)
        return seen, cache

    assert_same_as_torch(scenario, device)


def test_a_cast_that_changes_nothing_returns_the_tensor(device):
    x = minifw.ones(2, device=device)
    casts = x.float(), x.to(device), x.to(x), x.type_as(x), x.type(x.type()), x.contiguous()
    assert all(y is x for y in casts)


def test_extremes_come_with_their_indices(device):
    def scenario(library, device):
        x = make(library, normal(3, 5), device)
        for found in (x.max(1), x.min(dim=0), x.topk(2), x.sort(descending=True)):
            values, indices = found
            assert found.values is values and found.indices is indices
            yield from found

    assert_same_as_torch(scenario, device)


def test_variance_is_unbiased_unless_told(device):
    x = minifw.tensor([0.0, 4.0], device=device)
    assert [x.var().item(), x.var(unbiased=False).item(), x.var(correction=0).item()] == [8, 4, 4]


def test_multinomial_takes_unnormalised_rows(device):
    weights = minifw.tensor([[30.0, 10.0], [0.0, 0.001]], device=device)
    shares = minifw.multinomial(weights, num_samples=2000, replacement=True).float().mean(1)
    assert shares.tolist() == pytest.approx([0.25, 1], abs=0.04)


@pytest.mark.filterwarnings("error")
def test_masks_of_minus_infinity_and_the_log_of_zero_are_silent(device):
    scores = minifw.zeros(2, 2, device=device)
    future = minifw.ones(2, 2, device=device).triu_(1).bool()
    chances = scores.masked_fill(future, float("-inf")).softmax(-1)
    assert chances.tolist() == [[1, 0], [0.5, 0.5]]
    assert chances[0].log().tolist() == [0, -math.inf]


def test_three_spellings_of_rotary_positions(device):
    def scenario(library, device):
        x, angles = make(library, normal(3, 8), device, True), make(library, normal(3, 4), device)
        cos, sin, turns = angles.cos(), angles.sin(), library.polar(angles * 0 + 1, angles)
        a, b = x[..., :4], x[..., 4:]
        even, odd = x.reshape(3, -1, 2).unbind(-1)
        for y in (
            library.cat([a * cos - b * sin, a * sin + b * cos], dim=-1),
            library.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(1),
            library.view_as_real(library.view_as_complex(x.view(3, 4, 2)) * turns).flatten(1),
        ):
            yield y
            yield from library.autograd.grad(y, x, make(library, normal(3, 8, seed=1), device))

    assert_same_as_torch(scenario, device)


def random_key(seed, library, device):
    choose, numbers = random.Random(seed).choice, np.random.default_rng(seed)

    def item():
        places = numbers.integers(-3, 3, choose([(2,), (1,), (2, 1), (), (0,)]))
        flags = numbers.random(choose([(3,), (3, 3), ()])) < 0.6
        steps = slice(choose([None, 1, -2]), choose([None, 2, -1, 9]), choose([None, 2]))
        tensors = [make(library, x, device) for x in (places, flags)]
        lists = [[2, -1], [True, False, True], np.array([1, 0]), range(2)]
        return choose([choose(range(-3, 3)), steps, steps, None, True, choose(lists), *tensors])

    key = [item() for _ in range(choose([1, 2, 3, 4]))]
    if choose([True, False]):
        key.insert(choose(range(len(key) + 1)), ...)
    return tuple(key)


def indexed(seed, library, device):
    """A read, a fill and an update by one key, and their gradients. None if the key is invalid."""
    key = random_key(seed, library, device)
    x = make(library, np.arange(81, dtype="float32").reshape(3, 3, 3, 3), device, True)
    filled, updated = x * 1, x * 1
    try:
        read = x[key]
    except IndexError:
        return None
    filled[key] = -1
    updated[key] *= 2
    results = []
    for y in (read, filled, updated):
        uneven = library.arange(float(y.numel()), device=device).view(y.shape)
        results += [tuple(y.shape), y.tolist(), library.autograd.grad(y, x, uneven)[0].tolist()]
    return results


def test_mixed_keys_get_and_set_as_in_pytorch(device):
    seeds = range(200 if device == "cpu" else 8)
    expected = [indexed(seed, torch, "cpu") for seed in seeds]
    assert expected.count(None) < len(seeds) / 2
    for seed in seeds:
        assert indexed(seed, minifw, device) == expected[seed], random_key(seed, torch, "cpu")


def test_other_names_for_keywords():
    def scenario(library, device):
        x, places = make(library, normal(2, 3)), library.tensor([[1], [0]])
        yield from (x.sum(axis=1, keepdims=True), x.mean(1, keepdims=True), x.argmax(axis=0))
        yield from (*x.max(axis=1, keepdims=True), x.softmax(axis=0), x.unsqueeze(axis=0))
        yield from (library.cat([x, x], axis=1), library.stack([x, x], axis=2), x.flip(dims=[1]))
        yield from (x.permute(dims=(1, 0)), library.reshape(x, shape=(3, 2)), x.view(size=(6,)))
        yield from (*x.split(split_size=2, dim=1), x.scatter(dim=1, index=places, value=5))
        yield from (x[:1].expand(size=(2, 3)), x.clip(max=0), library.concat([x, x]))

    assert_same_as_torch(scenario, "cpu")
    with pytest.raises(TypeError, match="both axis and dim"):
        minifw.ones(2).sum(axis=0, dim=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: minifw.exp(x, out=x),
        lambda x: x.scatter_(0, x.long(), x, reduce="add"),
        lambda x: minifw.nn.Embedding(2, 2, max_norm=1.0),
        lambda x: minifw.nn.MSELoss(size_average=False),
        lambda x: minifw.nn.BCELoss(None, False),
        lambda x: minifw.nn.functional.cross_entropy(x, x, None, False),
    ],
)
def test_a_keyword_that_minifw_lacks_is_refused(call):
    with pytest.raises(TypeError, match="argument"):
        call(minifw.zeros(2))


def test_tensor_types():
    def scenario(library, device):
        x = library.FloatTensor([[1, 2]])
        yield from (x, library.LongTensor(np.arange(3)), library.BoolTensor([1, 0]))
        yield from (library.FloatTensor(2, 3).fill_(1), library.ByteTensor(x.shape).zero_())
        yield from (x.type(library.LongTensor), x.type("torch.DoubleTensor"), library.IntTensor())
        yield [x.type(), x.half().type(), library.LongTensor.dtype is library.int64]
        yield [isinstance(y, library.FloatTensor) for y in (x, x.long(), 1.0)]

    assert_same_as_torch(scenario, "cpu")


def test_tensor_types_name_a_device(cuda):
    x = minifw.ones(2, device=cuda)
    assert x.type() == "torch.cuda.FloatTensor" and not isinstance(x, minifw.FloatTensor)
    assert not x.type(minifw.FloatTensor).is_cuda and x.cpu().type(x.type()).is_cuda
    assert x.new([1]).is_cuda and x.new_tensor([1]).is_cuda and x.type(minifw.int8).is_cuda


def test_limits_of_dtypes():
    def scenario(library, device):
        for name in ("float16", "bfloat16", "float32", "float64", "complex64"):
            facts = library.finfo(getattr(library, name))
            yield facts.bits, facts.eps, facts.min, facts.max, facts.tiny, facts.dtype
        for name in ("uint8", "int8", "int64"):
            facts = library.iinfo(getattr(library, name))
            yield facts.bits, facts.min, facts.max, facts.dtype
        for wrong in (lambda: library.finfo(library.int8), lambda: library.iinfo(library.bool)):
            with pytest.raises(TypeError):
                wrong()

    assert_same_as_torch(scenario, "cpu")


def test_antialiasing_is_refused():
    with pytest.raises(NotImplementedError, match="antialias"):
        minifw.nn.functional.interpolate(
            minifw.ones(1, 1, 4, 4), 2, mode="bilinear", antialias=True
        )


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "key",
    [
        lambda fw: [[0, 1], [1, 2]],
        lambda fw: [fw.tensor([0, 2]), fw.tensor([1, 3])],
        lambda fw: [fw.tensor(0), fw.tensor(1)],
        lambda fw: [slice(None), 1],
        lambda fw: [fw.tensor(1)] * 32,
        lambda fw: [0, 1],
    ],
)
def test_a_list_of_more_than_numbers_indexes_like_a_tuple(key):
    def read_and_written(fw):
        x = fw.arange(12).view(3, 4)
        read = x[key(fw)].tolist()
        x[key(fw)] = -1
        return read, x.tolist()

    assert read_and_written(minifw) == read_and_written(torch)
