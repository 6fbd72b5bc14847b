"""minifw's tensor-core attention against its definition in float64, with the same dropout mask."""

import functools

import pytest

import minifw
from minifw.nn import functional as F
from tests.kernels.helpers import relative_error, values_and_gradients

ROUNDING = {minifw.bfloat16: 2**-8, minifw.float16: 2**-11}


def errors(cuda, shape, keys, dtype=minifw.bfloat16, spread=1, **options):
    key_shape = (*shape[:2], keys, shape[3])
    inputs = [(spread * minifw.randn(each)).to(dtype) for each in (shape, key_shape, key_shape)]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **options)

    found = values_and_gradients(attend, [x.to(cuda) for x in inputs])
    expected = values_and_gradients(attend, [x.double() for x in inputs])
    return [relative_error(*pair) / ROUNDING[dtype] for pair in zip(found, expected, strict=True)]


@pytest.mark.parametrize("length", [2, 31, 63, 64, 65, 130])
@pytest.mark.parametrize("causal", [False, True])
def test_partial_tiles(cuda, length, causal):
    assert max(errors(cuda, (1, 2, length, 16), length, is_causal=causal)) < 2


@pytest.mark.parametrize(("queries", "keys"), [(1, 65), (70, 9), (5, 140)])
def test_other_numbers_of_queries_and_keys(cuda, queries, keys):
    assert max(errors(cuda, (2, 1, queries, 16), keys)) < 2


@pytest.mark.parametrize(
    ("size", "length", "causal", "dtype"),
    [
        (64, 136, True, minifw.bfloat16),
        (32, 72, False, minifw.float16),
        (64, 128, True, minifw.float16),
    ],
)
def test_dropout_draws_the_mask_of_the_definition(cuda, size, length, causal, dtype):
    assert (
        max(errors(cuda, (2, 2, length, size), length, dtype, is_causal=causal, dropout_p=0.3)) < 2
    )


def test_a_single_key_takes_all_the_weight(cuda):
    q, k, v = (minifw.randn(1, 1, n, 16).bfloat16().to(cuda) for n in (3, 1, 1))
    out, grad_q, grad_k, grad_v = values_and_gradients(F.scaled_dot_product_attention, [q, k, v])
    assert minifw.equal(out, v.expand_as(out))
    assert max(grad_q.abs().max().item(), grad_k.abs().max().item()) < 1e-5
    assert grad_v.isfinite().all()


def test_large_scores_do_not_overflow(cuda):
    assert errors(cuda, (1, 1, 70, 16), 70, spread=30, is_causal=True)[0] < 2


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 257, 1024])
@pytest.mark.parametrize("size", [64, 128])
def test_both_sides_of_the_choice_of_cudnn(cuda, length, size):
    assert max(errors(cuda, (2, 3, length, size), length, is_causal=True)) < 2


@pytest.mark.gpu
@pytest.mark.parametrize("length", [200, 640, 704, 712])
@pytest.mark.parametrize("causal", [False, True])
def test_very_low_scores_give_finite_gradients(cuda, length, causal):
    q, k, v = (minifw.randn(1, 2, length, 64, device=cuda).bfloat16() for _ in range(3))
    q[..., 0], k[..., 0] = 1, -960
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
    assert all(x.isfinite().all() for x in values_and_gradients(attend, [q, k, v]))


@pytest.mark.gpu
def test_a_batch_past_the_limit_of_a_grid_axis(cuda):
    assert max(errors(cuda, (70000, 1, 8, 16), 8, is_causal=True, dropout_p=0.1)) < 2


@pytest.mark.gpu
class TestCudnnDropout:
    """cuDNN keeps its mask to itself. With equal scores and v = I, the output shows it."""

    def attend(self, cuda):
        zeros = minifw.zeros(4, 4, 128, 128, dtype=minifw.bfloat16, device=cuda)
        v = (zeros + minifw.eye(128, device=cuda).bfloat16()).requires_grad_()
        return F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=0.25), v

    def test_it_drops_the_right_share_afresh_at_each_call(self, cuda):
        first, second = (self.attend(cuda)[0] == 0 for _ in range(2))
        assert first.float().mean().item() == pytest.approx(0.25, abs=0.005)
        assert (first & second).float().mean().item() == pytest.approx(0.25**2, abs=0.005)

    def test_a_seed_repeats_it_and_a_replay_renews_it(self, cuda):
        compiled = minifw.compile(lambda: self.attend(cuda)[0].detach())
        runs = []
        for function in (lambda: self.attend(cuda)[0], compiled):
            minifw.manual_seed(1)
            runs.append(minifw.stack([function() for _ in range(3)]))
        assert minifw.equal(*runs)
        assert not minifw.equal(runs[1][1], runs[1][2])

    def test_backward_uses_the_same_mask(self, cuda):
        out, v = self.attend(cuda)
        (grad_v,) = minifw.autograd.grad(out, v, v.detach())
        assert minifw.equal(grad_v.mT == 0, out == 0)

    def test_a_second_derivative_is_refused(self, cuda):
        out, v = self.attend(cuda)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            minifw.autograd.grad(out.sum(), v, create_graph=True)
