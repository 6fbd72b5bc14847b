"""Initial weights have PyTorch's distributions, though not its bits."""

import numpy as np
import pytest
import torch
from scipy import stats

import minifw
from minifw.nn import init
from tests.oracle import assert_same_as_torch, values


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
        ("trunc_normal_", (0, 0.02)),
        ("trunc_normal_", (1, 2, -0.5, 4)),
        ("trunc_normal_", (0, 1, 2, 5)),
        ("orthogonal_", (2,)),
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
        lambda library: library.nn.ConvTranspose2d(200, 20, 3).weight,
        lambda library: library.nn.GroupNorm(2, 100).weight,
        lambda library: library.nn.Embedding(400, 100).weight,
        lambda library: library.nn.Embedding(4, 100, padding_idx=2).weight[2],
        lambda library: library.nn.LayerNorm(100).weight,
        lambda library: library.nn.LayerNorm(100).bias,
        lambda library: library.nn.RMSNorm(100).weight,
    ],
)
def test_layers_start_as_pytorchs_do(draw):
    assert_same_distribution(draw)


@pytest.mark.parametrize(
    ("shape", "groups"), [((4, 3, 3, 3), 1), ((6, 2, 4), 2), ((4, 5, 1, 2), 4)]
)
def test_dirac(shape, groups, device):
    def scenario(library, device):
        return [library.nn.init.dirac_(library.ones(shape, device=device), groups)]

    assert_same_as_torch(scenario, device)


@pytest.mark.parametrize("shape", [(3, 8), (8, 2, 2)])
def test_orthogonal(shape, device):
    matrix = values(init.orthogonal_(minifw.empty(shape, device=device), 2)).reshape(shape[0], -1)
    assert np.linalg.svd(matrix, compute_uv=False) == pytest.approx(2, rel=1e-5)


def test_a_truncated_normal_is_the_quantile_of_a_uniform_draw(device):
    fractions = values(minifw.rand(2000, dtype=minifw.float64))
    minifw.manual_seed(0)
    drawn = init.trunc_normal_(minifw.empty(2000, device=device), 0, 1, 1, 6)
    assert values(drawn) == pytest.approx(stats.truncnorm.ppf(fractions, 1, 6), rel=1e-6)


def test_gains():
    for name in ("linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        assert init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: init.calculate_gain("gelu"),
        lambda: init.dirac_(minifw.empty(3, 3)),
        lambda: init.orthogonal_(minifw.empty(3)),
        lambda: init.trunc_normal_(minifw.empty(3), a=1, b=0),
        lambda: init.xavier_uniform_(minifw.empty(3)),
        lambda: init.kaiming_normal_(minifw.empty(3, 3), mode="fan"),
    ],
)
def test_misuse(misuse):
    with pytest.raises(ValueError):
        misuse()
