"""minifw's tiled attention against its definition in float64, with the same dropout mask."""

import functools
import math

import pytest

import minifw
from minifw import bfloat16, float16, float32, float64
from minifw.core.backend import backend_for
from minifw.core.op import find_plan
from minifw.kernels.cuda import cudnn_attention
from minifw.nn import functional as F
from minifw.ops.attention import attend
from minifw.ops.dropout import dropout_draw
from tests.kernels.helpers import launches, relative_error, values_and_gradients

ROUNDING = {bfloat16: 2**-8, float16: 2**-11, float32: 2**-21, float64: 2**-49}
FORWARD, SUMMARY = {"attention_forward": 1}, {"attention_summary": 2}
WHOLE_HEAD = {**FORWARD, "attention_backward": 1}
SPLIT = {**WHOLE_HEAD, "attention_backward_queries": 1}
MASK_GRADIENT = {**SUMMARY, "attention_backward_mask": 1, "reduce": 1}


def compare(cuda, function, inputs, kernels=None):
    """Each result's error, in roundings of the first input's type."""
    on_device = [x.to(cuda) for x in inputs]
    with launches() as counts:
        found = values_and_gradients(function, on_device)
    if kernels is not None:
        assert {name: n for name, n in counts.items() if name not in ("map", "random")} == kernels
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    pairs = zip(found, values_and_gradients(function, wide), strict=True)
    return [relative_error(*pair) / ROUNDING[inputs[0].dtype] for pair in pairs]


def operands(shape, keys, dtype=bfloat16, spread=1, key_heads=None, value_size=None):
    rows = (shape[0], key_heads or shape[1], keys)
    shapes = shape, (*rows, shape[3]), (*rows, value_size or shape[3])
    return [(spread * minifw.randn(each)).to(dtype) for each in shapes]


def errors(cuda, shape, keys, dtype=bfloat16, spread=1, **options):
    function = functools.partial(F.scaled_dot_product_attention, **options)
    return compare(cuda, function, operands(shape, keys, dtype, spread))


def with_philox(q, k, v, mask=None, p=0.0, causal=False, scale=0.25, **options):
    """Attention that never leaves its dropout to cuDNN."""
    key, call, p = dropout_draw("attention", q, p, True)
    groups = q.shape[1] // k.shape[1]
    return attend(
        q, k, v, mask, key, call, p=p, causal=causal, scale=scale, groups=groups, **options
    )


def patchy(*shape):
    """A bool mask with wholly hidden tiles, wholly visible ones, mixed ones and blind rows."""
    mask = minifw.rand(shape) < 0.7
    mask[..., :64], mask[..., 64:, 64:128], mask[..., 2:3, :] = False, True, False
    mask[..., 16:32, 64:96], mask[..., 70:100, :32] = False, True
    return mask


def additive(mask, dtype=float32):
    return minifw.where(mask, minifw.randn(mask.shape), -math.inf).to(dtype)


@pytest.mark.parametrize("length", [2, 31, 63, 64, 65, 130])
@pytest.mark.parametrize("causal", [False, True])
def test_partial_tiles(cuda, length, causal):
    assert max(errors(cuda, (1, 2, length, 16), length, is_causal=causal)) < 2


@pytest.mark.parametrize(("queries", "keys"), [(1, 65), (70, 9), (5, 140), (140, 70)])
@pytest.mark.parametrize("causal", [False, True])
def test_other_numbers_of_queries_and_keys(cuda, queries, keys, causal):
    if (queries, causal) == (1, True):
        queries = 2  # one query would see one key, and have no gradient to compare
    assert max(errors(cuda, (2, 1, queries, 16), keys, is_causal=causal)) < 2


@pytest.mark.parametrize(
    ("shape", "keys", "layout", "options", "kernels"),
    [
        ((2, 2, 136, 64), 136, {}, {"causal": True}, WHOLE_HEAD),
        ((2, 2, 128, 32), 128, {"dtype": float16}, {"scale": -0.3}, WHOLE_HEAD),
        ((1, 1, 259, 24), 261, {"value_size": 40}, {"causal": True}, SPLIT),
        ((1, 4, 70, 128), 75, {"key_heads": 2}, {}, SPLIT),
        ((1, 2, 70, 20), 90, {"dtype": float32, "key_heads": 1}, {"causal": True}, SPLIT),
        ((1, 1, 40, 128), 70, {"dtype": float64, "value_size": 99}, {"causal": True}, SPLIT),
        ((1, 2, 30, 5), 31, {"dtype": float16}, {}, WHOLE_HEAD),
    ],
)
def test_dropout_draws_the_mask_of_the_definition(cuda, shape, keys, layout, options, kernels):
    function = functools.partial(with_philox, p=0.3, **options)
    assert max(compare(cuda, function, operands(shape, keys, **layout), kernels)) < 2


@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_a_long_head_is_one_block_when_there_are_many(cuda, monkeypatch, dtype):
    monkeypatch.setattr(backend_for(cuda).runtime, "multiprocessors", 1)
    function = functools.partial(with_philox, p=0.1, causal=True)
    assert max(compare(cuda, function, operands((1, 2, 258, 8), 130, dtype), WHOLE_HEAD)) < 2


@pytest.mark.parametrize("p", [1, 1 - 2**-20])
def test_dropout_that_keeps_nothing(cuda, p):
    inputs = [x.to(cuda) for x in operands((2, 2, 136, 64), 136)]
    function = functools.partial(with_philox, p=p, causal=True)
    assert not any(x.any() for x in values_and_gradients(function, inputs))


@pytest.mark.parametrize("shape", [(150, 136), (2, 1, 1, 136), (2, 150, 136)])
@pytest.mark.parametrize("causal", [False, True])
def test_bool_masks(cuda, shape, causal):
    inputs = [*operands((2, 2, 150, 16), 136), patchy(*shape)]
    function = functools.partial(with_philox, p=0.2, causal=causal)
    assert max(compare(cuda, function, inputs, WHOLE_HEAD | SUMMARY)) < 2


@pytest.mark.parametrize("shape", [(100, 140), (2, 1, 1, 140), (2, 100, 140), (2, 2, 100, 140)])
@pytest.mark.parametrize(
    ("layout", "kernels"), [({}, WHOLE_HEAD), ({"dtype": float32, "key_heads": 1}, SPLIT)]
)
def test_additive_masks_and_their_gradients(cuda, shape, layout, kernels):
    mask = additive(patchy(*shape)).mT.contiguous().mT
    inputs = [*operands((2, 2, 100, 16), 140, **layout), mask]
    assert max(compare(cuda, with_philox, inputs, kernels | MASK_GRADIENT)) < 2


def test_a_mask_that_is_one_number_a_row_has_no_gradient(cuda):
    inputs = [x.to(cuda) for x in (*operands((2, 2, 100, 16), 140), minifw.randn(100, 1))]
    out, *_, grad_mask = values_and_gradients(with_philox, inputs)
    assert relative_error(out, with_philox(*inputs[:3])) < ROUNDING[bfloat16]
    assert not grad_mask.any()


@pytest.mark.parametrize("low", [-1e9, -3.4028234e38])
@pytest.mark.parametrize("layout", [{}, {"dtype": float32, "key_heads": 1}])
def test_a_finite_mask_over_a_whole_row_spreads_its_weight_evenly(cuda, low, layout):
    q, k, v = operands((2, 2, 100, 16), 140, **layout)
    mask = minifw.zeros(100, 140)
    mask[5], mask[:, 130:] = low, low
    q[:, :, 5] = 0  # in float64 too, that row's scores are then all alike
    assert max(compare(cuda, with_philox, [q, k, v, mask])) < 2


def test_blind_rows_are_zero_or_on_request_nan(cuda):
    mask = patchy(150, 136)
    mask[32:64] = False  # whole warps
    inputs = [x.to(cuda) for x in (*operands((2, 2, 150, 16), 136), mask)]
    blind = ~inputs[3].any(-1)
    out, grad_q, *others = values_and_gradients(functools.partial(with_philox, p=0.2), inputs)
    assert not out[:, :, blind].any() and not grad_q[:, :, blind].any()
    assert all(x.isfinite().all() for x in others)
    function = functools.partial(with_philox, p=0.2, blind_is_nan=True)
    for result in values_and_gradients(function, inputs)[:2]:
        assert minifw.equal(result.isnan(), blind[:, None].expand_as(result))


def test_a_row_of_minus_infinity_needs_no_mask_to_be_blind(device):
    q, k, v = operands((1, 2, 31, 16), 31)
    q[0, 0, 3], k = -1e30, 1e30 * k.abs().add(1)
    q[0, 1], q[0, 0, :3], q[0, 0, 4:] = 0, 0, 0
    out, *grads = values_and_gradients(with_philox, [x.to(device) for x in (q, k, v)])
    assert not out[0, 0, 3].any() and out[0, 0, 2].any()
    assert all(x.isfinite().all() for x in grads)


def offsets(*lengths):
    return minifw.tensor([0, *lengths]).cumsum(0).int()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_packed_sequences(cuda, causal, dtype):
    of_queries, of_keys = offsets(3, 0, 140, 5, 70, 1, 0), offsets(9, 80, 100, 0, 75, 1, 2)
    heads = [x.transpose(1, 2) for x in operands((1, 2, 219, 16), 267, dtype, key_heads=1)]

    def function(q, k, v, *cu_seqlens):
        return F.memory_efficient_attention(q, k, v, None, 0.2, causal, None, *cu_seqlens)

    kernels = SPLIT | {"attention_spans": 1}
    assert max(compare(cuda, function, [*heads, of_queries, of_keys], kernels)) < 2


def test_packed_heads_get_one_packed_gradient(cuda):
    qkv = minifw.randn(2, 70, 3, 2, 16).bfloat16().to(cuda).requires_grad_()
    upstream = minifw.randn(2, 70, 2, 16).bfloat16().to(cuda)
    with launches() as counts:
        (grad,) = minifw.autograd.grad(F.packed_self_attention(qkv), qkv, upstream)
    assert counts == WHOLE_HEAD
    apart = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind()).transpose(1, 2)
    assert minifw.equal(grad, minifw.autograd.grad(apart, qkv, upstream)[0])


def test_gradcheck_runs_the_kernels(cuda):
    shapes = (1, 2, 4, 3), (1, 1, 5, 3), (1, 1, 5, 2), (4, 5)
    inputs = [minifw.randn(x, dtype=float64, device=cuda, requires_grad=True) for x in shapes]

    def function(*inputs):
        minifw.manual_seed(3)
        return with_philox(*inputs, p=0.3, causal=True)

    with launches() as counts:
        assert minifw.autograd.gradcheck(function, inputs)
    assert counts.keys() >= (SPLIT | MASK_GRADIENT).keys()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 40, 64, 72, 96, 128, 136, 256])
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_head_sizes(cuda, size, dtype):
    inputs = [*operands((2, 2, 300, size), 333, dtype), patchy(300, 333)]
    function = functools.partial(with_philox, p=0.1, scale=size**-0.5)
    assert max(compare(cuda, function, inputs, SPLIT | SUMMARY)) < 2


@pytest.mark.gpu
def test_rows_that_start_past_2_to_the_31(cuda):
    qkv = minifw.empty(66000, 32768, dtype=bfloat16, device=cuda)[::1000, :48]
    qkv.copy_(minifw.randn(66, 48))
    found, expected = (
        values_and_gradients(lambda x: with_philox(*x[None, None].chunk(3, -1)), [x])
        for x in (qkv, qkv.contiguous())
    )
    assert all(map(minifw.equal, found, expected))


def test_a_single_key_takes_all_the_weight(cuda):
    q, k, v = (minifw.randn(1, 1, n, 16).bfloat16().to(cuda) for n in (3, 1, 1))
    out, grad_q, grad_k, grad_v = values_and_gradients(F.scaled_dot_product_attention, [q, k, v])
    assert minifw.equal(out, v.expand_as(out))
    assert max(grad_q.abs().max().item(), grad_k.abs().max().item()) < 1e-5
    assert grad_v.isfinite().all()


def test_large_scores_do_not_overflow(cuda):
    assert errors(cuda, (1, 1, 70, 16), 70, spread=30, is_causal=True)[0] < 2


@pytest.mark.parametrize("use", ["generating", "frozen", "training", "dropping", "compiled"])
def test_a_growing_context_builds_no_cudnn_graph(cuda, use, monkeypatch):
    asked = []
    monkeypatch.setattr(cudnn_attention, "accepts", lambda *question: asked.append(question))
    find_plan.cache_clear()
    x = minifw.randn(1, 1, 3, 80).bfloat16().to(cuda).requires_grad_(use != "frozen")

    def attention(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * (use == "dropping"))

    with minifw.set_grad_enabled(use in ("frozen", "training")):
        (minifw.compile(attention) if use == "compiled" else attention)(x)
    find_plan.cache_clear()
    assert bool(asked) == (use not in ("generating", "frozen"))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [256, 257, 1024])
@pytest.mark.parametrize("size", [64, 128])
def test_both_sides_of_the_choice_of_cudnn(cuda, length, size):
    assert max(errors(cuda, (2, 3, length, size), length, is_causal=True)) < 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, float16])
@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "causal"),
    [
        (512, 512, 4, True),
        (333, 333, 2, True),
        (40, 40, 1, True),
        (1100, 1100, 4, True),
        (300, 70, 4, False),
        (5, 512, 2, False),
        (384, 1001, 1, False),
    ],
)
def test_the_kernels_for_hopper(cuda, dtype, queries, keys, key_heads, causal):
    def function(q, k, v):
        by_position = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
        return F.scaled_dot_product_attention(*by_position, v, is_causal=causal, enable_gqa=True)

    inputs = operands((3, 4, queries, 64), keys, dtype, key_heads=key_heads)
    on_hopper = minifw.cuda.get_device_capability() == (9, 0)
    own = {f"hopper_attention_{part}": 1 for part in ("forward", "queries", "keys")}
    assert max(compare(cuda, function, inputs, own if on_hopper else {})) < 2
    if on_hopper:
        first, second = (values_and_gradients(function, [x.to(cuda) for x in inputs]) for _ in "ab")
        assert all(map(minifw.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("length", [200, 640, 704, 712])
@pytest.mark.parametrize("causal", [False, True])
def test_very_low_scores_give_finite_gradients(cuda, length, causal):
    q, k, v = (minifw.randn(1, 2, length, 64, device=cuda).bfloat16() for _ in range(3))
    q[..., 0], k[..., 0] = 1, -960
    function = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
    assert all(x.isfinite().all() for x in values_and_gradients(function, [q, k, v]))


@pytest.mark.gpu
def test_a_batch_past_the_limit_of_a_grid_axis(cuda):
    assert max(errors(cuda, (70000, 1, 8, 16), 8, is_causal=True, dropout_p=0.1)) < 2
    inputs = [*operands((70000, 2, 3, 4), 5, float32, key_heads=1), minifw.randn(70000, 1, 1, 5)]
    assert max(compare(cuda, with_philox, inputs, SPLIT | MASK_GRADIENT)) < 2


@pytest.mark.gpu
class TestCudnnDropout:
    """cuDNN keeps its mask to itself. With equal scores and v = I, the output shows it."""

    def attend(self, cuda):
        zeros = minifw.zeros(4, 4, 128, 128, dtype=bfloat16, device=cuda)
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
