"""Empty batches and large means, across the layers that they can touch."""

import copy

import pytest

import minifw
from minifw import nn
from minifw.nn import functional as F
from tests.oracle import assert_same_as_torch

EMPTY_BATCHES = {
    "linear": (lambda: nn.Linear(3, 2), (0, 3)),
    "layer_norm": (lambda: nn.LayerNorm(3), (0, 3)),
    "group_norm": (lambda: nn.GroupNorm(1, 2), (2, 2, 0)),
    "convolution": (lambda: nn.Conv2d(3, 2, 3), (0, 3, 4, 4)),
}


@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", EMPTY_BATCHES)
def test_an_empty_batch_gives_the_weights_zeros(name, compile, device):
    build, shape = EMPTY_BATCHES[name]
    layer = build().to(device)
    forward = compile(layer)
    for _ in range(2):
        layer.zero_grad()
        forward(minifw.empty(shape, device=device)).sum().backward()
        for weight in layer.parameters():
            assert weight.grad.cpu().equal(minifw.zeros(weight.shape))


def test_a_write_to_an_empty_input_does_not_stop_backward():
    layer, x = nn.BatchNorm1d(2), minifw.empty(0, 2)
    loss = layer(x).sum()
    x.mul_(2)
    loss.backward()
    assert layer.weight.grad.tolist() == [0, 0]


# Each takes rows of 9999 and 10001 in turn, and must find a deviation of 1 in them.
DEVIATIONS = {
    "var": lambda x: x.var(1, correction=0),
    "std": lambda x: x.std(1, correction=0),
    "group_norm": lambda x: F.group_norm(x, 1).abs(),
    "skip_layer_norm": lambda x: F.skip_layer_norm(x / 2, x / 2, None, None).abs(),
    "tracked": lambda x: tracked_variance(x.t()) * 7 / 8,
}


def tracked_variance(x):
    layer = nn.BatchNorm1d(x.shape[1], momentum=1.0, device=x.device)
    layer(x)
    return layer.running_var


@pytest.mark.parametrize("name", DEVIATIONS)
def test_a_large_mean_does_not_cancel(name, device):
    found = DEVIATIONS[name](minifw.tensor([[9999.0, 10_001.0] * 4] * 3, device=device))
    assert found.flatten().tolist() == pytest.approx([1] * found.numel(), abs=1e-4)


def test_a_copy_of_a_model_starts_without_gradients(device):
    def scenario(library, device):
        layer, x = library.nn.Linear(2, 1, device=device), library.ones(2, device=device)
        layer(x).backward()
        twin = copy.deepcopy(layer)
        twin(x).backward()
        return [twin.weight.grad]

    assert_same_as_torch(scenario, device)


@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("count", [7, 41, 5003])
def test_a_constant_has_no_spread_at_all(count, compile, device):
    """Programs find constant features by `std == 0`, and divide by the rest."""
    x = minifw.tensor([0.1, -7.3, 1e4 / 3, 1e-3], device=device).repeat(count, 1)
    spreads = compile(lambda x, y: (x.std(0), x.var(0), y.std(1), y[2].var()))
    assert not any(spread.any() for spread in spreads(x, x.t().contiguous()))
