"""The samplers that take parameters, against SciPy. Seeds are fixed, so no test is flaky."""

import math

import numpy as np
import pytest
from scipy import special, stats

import minifw
from tests.ops.test_random import UNLIKELY, assert_frequencies
from tests.oracle import assert_close, values

COUNT = 10_000


def assert_fits(samples, cdf, edges):
    """Chi-square between `edges`. Unlike Kolmogorov-Smirnov, it allows counts and rounded ends."""
    edges = np.unique(edges)
    chances = np.diff([0, *cdf(edges), 1])
    assert_frequencies(np.searchsorted(edges, samples), chances)


def quantiles(law):
    return law.ppf([0.002, *np.linspace(0.05, 0.95, 19), 0.998])


def full(value, device, dtype=minifw.float32):
    return minifw.tensor(value, dtype=dtype, device=device).expand(COUNT)


@pytest.mark.parametrize("shape", [0.2, 0.999, 1, 3.5, 300, 1e8])
def test_gamma(shape, device):
    drawn = values(minifw.random.gamma(full(shape, device), 2.5))
    assert stats.kstest(drawn.astype(float), stats.gamma(shape, scale=2.5).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(("shape", "scale"), [(0.01, 1), (0.01, 1e30), (1e-3, 1)])
def test_gamma_of_a_tiny_shape_is_never_zero(shape, scale, device):
    drawn = values(minifw.random.gamma(full(shape, device), scale))
    assert drawn.min() == np.finfo(np.float32).tiny
    assert_fits(drawn, stats.gamma(shape, scale=scale).cdf, np.logspace(-37, -1, 10))


def test_gamma_of_a_huge_shape(device):
    drawn = values(minifw.random.gamma(full(1e20, device, minifw.float64)))
    assert stats.kstest((drawn - 1e20) / 1e10, "norm").pvalue > UNLIKELY


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (0.3, 4), (2, 0.7), (2, 5), (1e6, 3e6)])
def test_beta(a, b, device):
    drawn = values(minifw.random.beta(a, b, COUNT, device=device))
    assert stats.kstest(drawn.astype(float), stats.beta(a, b).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("a", [1e-2, 1e-4, 2e-38])
def test_beta_of_tiny_parameters_lies_at_both_ends(a, device):
    drawn = values(minifw.random.beta(a, 3 * a, COUNT, device=device))
    edges = [1e-30, 1e-3, 0.999] if a > 1e-9 else [0.5]
    assert_fits(drawn, lambda x: special.betainc(a, 3 * a, x), edges)
    assert drawn.mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize("rate", [1e-3, 0.7, 9.99, 10, 37, 1e4, 1e17])
def test_poisson(rate, device):
    drawn = values(minifw.poisson(full(rate, device, minifw.float64)))
    law = stats.poisson(rate) if rate < 1e9 else stats.norm(rate, math.sqrt(rate))
    assert (drawn == np.floor(drawn)).all()
    assert_fits(drawn, law.cdf, quantiles(law))


def test_poisson_at_the_ends_of_its_rates(device):
    rates = minifw.tensor([0, 1e-300, 1e300], dtype=minifw.float64, device=device)
    assert minifw.poisson(rates).tolist() == [0, 0, 1e300]


@pytest.mark.parametrize("rate", [1e-30, 1, 1e30])
def test_exponential(rate, device):
    drawn = values(minifw.empty(COUNT, device=device).exponential_(rate)).astype(float)
    assert stats.kstest(drawn * rate, "expon").pvalue > UNLIKELY


@pytest.mark.parametrize("p", [0, 1e-30, 0.003, 0.5, 0.997, 1])
def test_bernoulli(p, device):
    by_number = minifw.empty(COUNT, device=device).bernoulli_(p)
    for drawn in (by_number, minifw.bernoulli(full(p, device))):
        assert stats.binomtest(int(values(drawn).sum()), COUNT, p).pvalue > UNLIKELY


def test_successive_calls_and_neighbours_are_independent(device):
    first, second = (values(minifw.random.gamma(full(1, device), 1)) for _ in range(2))
    for x, y in (first, second), (first[1:], first[:-1]), (first[1:], second[:-1]):
        assert stats.spearmanr(x, y).pvalue > UNLIKELY


@pytest.mark.parametrize("span", [1, 3, 2**32 + 1, 2**63 - 1])
def test_integers_of_any_span_match_on_every_device(span, device):
    found = minifw.randint(span, (3001,), device=device)
    minifw.manual_seed(0)
    assert_close(found, minifw.randint(span, (3001,)), exact=True)


def test_a_fill_stays_inside_a_misaligned_slice(device):
    x = minifw.zeros(12, device=device)
    x[1:10].uniform_(2, 5)
    minifw.manual_seed(0)
    assert x.tolist() == [0, *minifw.empty(9).uniform_(2, 5).tolist(), 0, 0]


def test_a_fill_ends_the_history_of_what_it_replaces(device):
    x = minifw.ones(4, device=device, requires_grad=True)
    y = x * 2
    y[:2].uniform_()
    y.sum().backward()
    assert x.grad.tolist() == [0, 0, 2, 2]


def test_shuffle_moves_whole_slices_and_sends_gradients_back(device):
    x = minifw.arange(42.0, device=device).view(2, 7, 3).requires_grad_()
    y = minifw.random.shuffle(x, 1)
    order = (values(y)[0, :, 0] // 3).astype(int)
    assert sorted(order) == list(range(7)) != list(order)
    np.testing.assert_array_equal(values(y), values(x)[:, order])
    y.backward(y.detach())
    assert_close(x.grad, x, exact=True)


SAMPLERS = {
    "rand": minifw.rand_like,
    "randn": minifw.randn_like,
    "randint": lambda x: minifw.randint(9, (3,), device=x.device),
    "uniform_": lambda x: x.uniform_(1, 2),
    "normal_": lambda x: x.normal_(1, 2),
    "exponential_": lambda x: x.exponential_(2),
    "bernoulli": minifw.bernoulli,
    "poisson": lambda x: minifw.poisson(x),
    "gamma": minifw.random.gamma,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_is_one_kernel(name, cuda):
    x = minifw.full((3,), 0.5, device=cuda)
    with minifw.profiler.profile() as profile:
        SAMPLERS[name](x)
    assert sum(event.name.startswith("minifw_") for event in profile.events()) == 1


@pytest.mark.parametrize("sampler", [minifw.random.gamma, lambda x: minifw.multinomial(x, 1)])
def test_a_replay_reports_invalid_parameters(sampler, device):
    step = minifw.compile(sampler, fullgraph=True)
    step(minifw.ones(3, device=device)).tolist()
    with pytest.raises(RuntimeError if device == "cpu" else IndexError, match=r"finite|`nan`"):
        step(minifw.tensor([1, math.nan, 1], device=device)).tolist()
