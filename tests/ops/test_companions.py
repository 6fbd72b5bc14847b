"""What the table cannot say of the small compositions."""

import functools
import math

import pytest
import torch
from scipy import stats

import minifw
from minifw.nn import functional as F
from tests.oracle import assert_close, assert_same_as_torch, make, normal, values


def test_reshaping_in_place_keeps_history_and_aliases(device):
    def scenario(library, device):
        leaf = make(library, normal(2, 3), device, True)
        x = leaf * 2
        row = x[1]
        assert x.t_().unsqueeze_(0) is x
        x.mul_(make(library, normal(3, 2), device))
        column = x[..., :1].squeeze_()
        (row.sin().sum() + column.cos().sum() + (x**2).sum()).backward()
        return x, row, column, leaf.grad

    assert_same_as_torch(scenario, device)


def test_a_leaf_is_reshaped_in_place_only_without_grad_mode():
    x = minifw.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        x.unsqueeze_(0)
    with minifw.no_grad():
        x.unsqueeze_(0)
    x.sum().backward()
    assert x.is_leaf and x.grad.tolist() == [[1, 1]]


@pytest.mark.filterwarnings("ignore:minifw.compile")
def test_a_compiled_step_reshapes_outside_tensors_on_every_call():
    kept = minifw.ones(2)
    for step in (lambda x: x.unsqueeze_(0) * 2, lambda x: kept.unsqueeze_(0) * x.unsqueeze_(0)):
        compiled = minifw.compile(step)
        for x in [minifw.ones(2) for _ in range(3)]:
            compiled(x)
            assert x.shape == (1, 2)
    assert kept.shape == (1, 1, 1, 2)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x * 3).bfloat16().view(minifw.int16) + 1,
        lambda x: (x * 3).bfloat16().view(minifw.float16).float(),
        lambda x: (x.view(minifw.int32) & 0x7FFFFFFF).view(minifw.float32) * 2,
        lambda x: ((y := x + 1).view(minifw.int32).zero_(), y + 2)[1],
        lambda x: (x + 1).unsqueeze_(0).transpose_(0, 2).exp(),
    ],
)
def test_reinterpreted_intermediates_compile(step, device):
    compiled = minifw.compile(step, fullgraph=True)
    for seed in range(3):
        x = make(minifw, normal(4, 8, seed=seed), device)
        assert_close(compiled(x), step(x))


def test_distributions(device):
    x = minifw.empty(5000, device=device)
    assert stats.kstest(values(x.exponential_(4)), stats.expon(0, 0.25).cdf).pvalue > 1e-3
    assert stats.kstest(values(minifw.normal(x.fill_(3), 2)), stats.norm(3, 2).cdf).pvalue > 1e-3
    assert x.bernoulli_(0.2).mean().item() == pytest.approx(0.2, abs=0.02)
    assert x[:2].bernoulli_(minifw.tensor([1.0, 0.0], device=device)).tolist() == [1, 0]
    assert set(minifw.randint_like(x, -1, 2).tolist()) == {-1, 0, 1}
    assert x.half().exponential_(1e6).min() > 0


def test_prod_has_a_second_derivative_at_zeros():
    x = minifw.tensor([[2.0, 0, 3], [0, 0, 2], [0, 0, 0]]).double().requires_grad_()
    assert minifw.autograd.gradgradcheck(lambda x: x.prod(1), [x])


def test_logarithms_of_powers_are_whole(device):
    twos, tens = (
        make(minifw, [float(base**n) for n in range(11)], device).float().repeat(10_000)
        for base in (2, 10)
    )
    assert twos.log2()[-11:].tolist() == tens.log10()[-11:].tolist() == list(range(11))


def test_large_inputs_reach_the_native_kernels():
    def scenario(library, device):
        x = make(library, normal(300, 400))
        functional, p = library.nn.functional, x.sigmoid()
        yield from (functional.leaky_relu(x), functional.elu(x), functional.logsigmoid(x))
        yield functional.binary_cross_entropy(p, p.flip(0), reduction="none")
        yield (1 + x / 100).prod(1)

    assert_same_as_torch(scenario, "cpu")


def test_binary_cross_entropy_shows_values_that_are_no_probabilities(device):
    for pair in ([1.5, 1], [-0.5, 0], [0.5, -1], [0.5, 2]):
        assert math.isnan(F.binary_cross_entropy(*minifw.tensor(pair, device=device)).item())


def test_eigh_reads_one_triangle():
    x = normal(4, 4)
    for triangle in "LU":
        ours, theirs = (each.linalg.eigh(make(each, x), triangle) for each in (minifw, torch))
        assert_close(ours.eigenvalues, theirs.eigenvalues)


@pytest.mark.parametrize(
    "draw",
    [
        minifw.rand_like,
        minifw.randn_like,
        minifw.normal,
        minifw.Tensor.bernoulli_,
        minifw.Tensor.exponential_,
        functools.partial(minifw.randint_like, high=9),
        minifw.nn.init.trunc_normal_,
        minifw.nn.init.orthogonal_,
    ],
)
def test_a_generator_is_honoured(draw):
    first, again, other = (
        draw(minifw.zeros(6, 6), generator=minifw.Generator().manual_seed(x)) for x in (1, 1, 2)
    )
    assert first.equal(again) and not first.equal(other)
