"""Initial weights have PyTorch's distributions, though not its bits."""

import pytest
import torch
from scipy import stats

import minifw
from minifw.nn import init
from tests.oracle import values


def assert_same_distribution(draw):
    torch.manual_seed(0)
    ours, theirs = (values(draw(library)).ravel() for library in (minifw, torch))
    assert ours.shape == theirs.shape
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3
    assert ours.std() == pytest.approx(theirs.std(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("zeros_", ()),
        ("ones_", ()),
        ("constant_", (0.3,)),
        ("uniform_", (-1, 2)),
        ("normal_", (1, 0.02)),
        ("kaiming_uniform_", ()),
        ("kaiming_uniform_", (5**0.5, "fan_out")),
        ("kaiming_normal_", (0, "fan_in", "tanh")),
        ("xavier_uniform_", (2.0,)),
        ("xavier_normal_", ()),
    ],
)
def test_initialisers(name, arguments):
    def draw(library):
        weight = library.nn.Parameter(library.empty(200, 50, 4))
        assert getattr(library.nn.init, name)(weight, *arguments) is weight and weight.is_leaf
        return weight

    assert_same_distribution(draw)


@pytest.mark.parametrize(
    "draw",
    [
        lambda library: library.nn.Linear(100, 400).weight,
        lambda library: library.nn.Linear(4, 20_000).bias,
        lambda library: library.nn.Embedding(400, 100).weight,
        lambda library: library.nn.Embedding(4, 100, padding_idx=2).weight[2],
        lambda library: library.nn.LayerNorm(100).weight,
        lambda library: library.nn.LayerNorm(100).bias,
        lambda library: library.nn.RMSNorm(100).weight,
    ],
)
def test_layers_start_as_pytorchs_do(draw):
    assert_same_distribution(draw)


def test_gains():
    for name in ("linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: init.calculate_gain("gelu"),
        lambda: init.xavier_uniform_(minifw.empty(3)),
        lambda: init.kaiming_normal_(minifw.empty(3, 3), mode="fan"),
    ],
)
def test_misuse(misuse):
    with pytest.raises(ValueError):
        misuse()
