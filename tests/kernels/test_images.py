"""Batch norm's and pooling's kernels, and cuDNN, in both orders and at sizes that fill a grid."""

import functools

import pytest

import minifw
from minifw.autograd import gradcheck
from minifw.core.op import find_plan
from minifw.kernels.cuda import cudnn_convolution
from minifw.nn import functional as F
from tests.kernels.helpers import launches, relative_error, values_and_gradients

ORDERS = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "nhwc"])
TOLERANCES = {
    minifw.float64: 1e-12,
    minifw.float32: 1e-5,
    minifw.bfloat16: 8e-3,
    minifw.float16: 1e-3,
}


def add_act(x, residual, weight, bias):
    return F.batch_norm_add_act(x, residual, None, None, weight, bias, True)


def act(x, weight, bias):
    return F.batch_norm_act(x, None, None, weight, bias, True, act="silu")


def evaluating(x, weight, bias):
    ones = minifw.ones_like(bias)
    return F.batch_norm_act(x, ones, ones, weight, bias)


TRAINING = {
    "channel_moments": 1,
    "channel_totals": 2,
    "batch_norm_forward": 1,
    "batch_norm_backward": 2,
}
GIVEN = {"batch_norm_forward": 1, "batch_norm_backward": 1, "channel_totals": 1}
POOLING = {"pooling_forward": 1, "pooling_backward": 1}
# Each: the function, how many images and then vectors it takes, and its launches both ways.
OPS = {
    "add_act": (add_act, 2, 2, TRAINING),
    "act": (act, 1, 2, TRAINING),
    "evaluating": (evaluating, 1, 2, GIVEN),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), True), 1, 0, POOLING),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True), 1, 0, POOLING),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (2, 9)), 1, 0, POOLING),
}


def placed(x, device, channels_last):
    x = x.to(device)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last and x.ndim > 1 else x


def inputs_of(name, shape):
    _, images, vectors, _ = OPS[name]
    return [minifw.randn(each) for each in [shape] * images + [shape[1:2]] * vectors]


def check(function, inputs, cuda, channels_last, dtype=minifw.float32):
    """Compare with the CPU in float64, and return the launches of all but copies."""
    inputs = [x.to(dtype) for x in inputs]
    there = [placed(x, cuda, channels_last) for x in inputs]
    with launches() as counts:
        found = values_and_gradients(function, there)
    expected = values_and_gradients(function, [x.double() for x in inputs])
    errors = list(map(relative_error, found, expected))
    assert max(errors) < TOLERANCES[dtype]
    for result in found[:2]:
        assert (result.movedim(1, -1) if channels_last else result).is_contiguous()
    return {file: count for file, count in counts.items() if file != "map"}


@ORDERS
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("shape", [(3, 12, 4, 6), (2, 5, 3, 7)], ids=["vectors", "ragged"])
def test_values_order_and_launches(name, shape, channels_last, cuda):
    assert check(OPS[name][0], inputs_of(name, shape), cuda, channels_last) == OPS[name][3]


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d], ids=["max", "avg"])
@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float16], ids=str)
@pytest.mark.parametrize(
    "window", [(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 5, 1), (12, 2, 4)], ids=str
)
def test_pooling_moves_whole_packs_of_a_row(window, dtype, pool, cuda):
    inputs = [minifw.randn(1, 3, 13, 32)]
    assert check(lambda x: pool(x, *window), inputs, cuda, False, dtype) == POOLING


@ORDERS
@pytest.mark.parametrize("shape", [(5, 4, 3700), (2100, 5, 5), (3, 140, 2, 2, 2)], ids=str)
def test_several_blocks_to_a_channel_and_several_tiles(shape, channels_last, cuda):
    assert check(add_act, inputs_of("add_act", shape), cuda, channels_last) == TRAINING


def compiled_on_cuda(function):
    compiled = minifw.compile(function, fullgraph=True)
    return lambda x, *rest: (compiled if x.is_cuda else function)(x, *rest)


@pytest.mark.parametrize("name", ["add_act", "act"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 5, 3, 7), minifw.float32),
        ((9, 3, 3700), minifw.float32),
        ((3, 140, 2, 8), minifw.bfloat16),
        ((700, 2, 411), minifw.float32),
    ],
    ids=["ragged", "several parts", "more channels than the lag", "more parts than a warp"],
)
def test_both_passes_in_one_launch(name, shape, dtype, cuda, staged_batch_norm):
    function, inputs = OPS[name][0], inputs_of(name, shape)
    eager = {"channel_moments": 1, "channel_totals": 1}
    staged = {"batch_norm_forward": 1, "batch_norm_backward": 1}
    assert check(function, inputs, cuda, False, dtype) == eager | staged
    assert check(compiled_on_cuda(function), inputs, cuda, False, dtype).keys() == staged.keys()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(96, 131, 32, 32), (8, 3, 700, 700), (16, 9000, 8, 8)], ids=str)
def test_one_launch_past_the_cache_never_reads_a_channels_sums_early(shape, cuda):
    """Each call has other values, so what the call before left in memory would be wrong."""

    def step(x, residual, weight, bias, upstream):
        leaves = [each.detach().requires_grad_() for each in (x, residual, weight, bias)]
        y = F.batch_norm_add_act(*leaves[:2], None, None, *leaves[2:], True, act="silu")
        return y.detach(), *minifw.autograd.grad(y, leaves, upstream)

    compiled, sizes = minifw.compile(step, fullgraph=True), (shape, shape, shape[1:2], shape[1:2])
    for call in range(20):
        inputs = [minifw.randn(size, device=cuda) * (call + 1) + call for size in (*sizes, shape)]
        found = compiled(*inputs)
        assert all(map(minifw.equal, found, compiled(*inputs)))
        in_two_launches = step(*(placed(x, cuda, channels_last=True) for x in inputs))
        for result, expected in zip(found, in_two_launches, strict=True):
            assert (result - expected).abs().max() < 1e-4 * expected.abs().max()
    assert compiled.fusion_stats["moments_into_batch_norm"] == 1


@pytest.mark.gpu
@ORDERS
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float16], ids=str)
@pytest.mark.parametrize("shape", [(37, 72, 28, 28), (70_000, 3, 3, 5), (2, 70_001, 3, 5)], ids=str)
def test_large_inputs(name, shape, dtype, channels_last, cuda):
    check(OPS[name][0], inputs_of(name, shape), cuda, channels_last, dtype)


@pytest.mark.parametrize("name", OPS)
def test_float64_gradcheck_runs_the_kernels(name, cuda):
    inputs = [x.double().to(cuda).requires_grad_() for x in inputs_of(name, (2, 3, 4, 6))]
    with launches() as counts:
        assert gradcheck(OPS[name][0], inputs, fast_mode=True)
    assert all(counts[file] for file in OPS[name][3])


def bias_act(x, weight, bias, residual):
    return F.conv2d_bias_act(x, weight, bias, residual, "tanh", padding=1)


def bn_stats(x, weight, scale, bias):
    y, total, squares = F.conv2d_bn_stats(x, weight, scale, bias, padding=1)
    return y + (total + squares)[:, None, None] / 100


def inception(x, *rest):
    return F.conv2d_inception(x, rest[:4], rest[4:], act="tanh")


IMAGES, FILTERS = (2, 4, 3, 3), (4, 4, 3, 3)
FUSED_CONVOLUTIONS = {
    "bias_act": (bias_act, [IMAGES, FILTERS, (4,), IMAGES], GIVEN),
    "bn_stats": (
        bn_stats,
        [IMAGES, FILTERS, (4,), (4,)],
        {**GIVEN, "channel_moments": 1, "channel_totals": 2},
    ),
    "inception": (
        inception,
        [IMAGES, (4, 4, 1, 1), (8, 4, 1, 1), (8, 2, 3, 3), FILTERS, (4,), (8,), (8,), (4,)],
        {**dict.fromkeys(GIVEN, 4), **POOLING},
    ),
}


@ORDERS
@pytest.mark.parametrize("name", FUSED_CONVOLUTIONS)
def test_the_kernels_around_a_convolution(name, channels_last, cuda):
    function, shapes, kernels = FUSED_CONVOLUTIONS[name]
    inputs = [minifw.randn(shape, dtype=minifw.float64) / 4 for shape in shapes]
    counts = check(function, inputs, cuda, channels_last, minifw.float64)
    assert {file: counts[file] for file in kernels} == kernels

    leaves = [placed(x, cuda, channels_last).requires_grad_() for x in inputs]
    with launches() as counts:
        assert gradcheck(function, leaves, fast_mode=True)
    assert counts["batch_norm_backward"] == kernels["batch_norm_backward"]


@pytest.mark.gpu
@ORDERS
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(8, 64, 14, 14), (64, 64, 3, 3)], {"padding": 1}),
        ([(8, 3, 17, 19), (10, 3, 5, 3)], {"padding": (2, 0), "stride": 2}),
        ([(8, 32, 9, 9), (64, 32, 1, 1)], {"stride": 2}),
        ([(8, 16, 9, 9), (16, 1, 3, 3)], {"groups": 16, "padding": 2}),
        ([(1, 16, 9, 9), (32, 8, 3, 3)], {"groups": 2, "dilation": 2}),
    ],
)
def test_cudnn_convolves_in_full_precision(shapes, settings, dtype, channels_last, cuda):
    """TF32 would be off by 3e-4. The timed engines must be as good as the first."""

    def convolve(x, weight):
        return F.conv2d(x, weight, **settings)

    inputs = [minifw.randn(shape) for shape in shapes]
    for function in (convolve, compiled_on_cuda(convolve)):
        check(function, inputs, cuda, channels_last, dtype)
    x, weight = (placed(x.to(dtype), cuda, channels_last).requires_grad_() for x in inputs)
    with launches() as counts:
        y = convolve(x, weight)
        minifw.autograd.grad(y, [x, weight], y.detach())
    assert bool(counts) == (dtype is minifw.float64), "only float64 runs the definition"


@pytest.mark.gpu
@ORDERS
@pytest.mark.parametrize("of_products", ["highest", "high"])
def test_a_large_transposed_convolution_over_tiles(of_products, channels_last, cuda, request):
    """It may run as a product, but not in the TF32 that only products are allowed."""
    minifw.set_float32_matmul_precision(of_products)
    request.addfinalizer(lambda: minifw.set_float32_matmul_precision("highest"))
    inputs = [minifw.randn(9, 8, 64, 64), minifw.randn(8, 16, 4, 4)]
    check(functools.partial(F.conv_transpose2d, stride=4), inputs, cuda, channels_last)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [minifw.float16, minifw.bfloat16], ids=str)
@pytest.mark.parametrize("groups", [1, 8, 32])
def test_every_engine_that_timing_may_choose_rounds_once(groups, dtype, cuda, monkeypatch):
    """Engines are refused by number, so this is what notices another cuDNN's numbering."""

    def step(x, weight, upstream):
        x, weight = (each.detach().requires_grad_() for each in (x, weight))
        y = F.conv2d(x, weight, padding=1, groups=groups)
        return y.detach(), *minifw.autograd.grad(y, [x, weight], upstream)

    images, filters = (16, 32, 14, 14), (32, 32 // groups, 3, 3)
    inputs = [minifw.randn(shape).to(dtype) for shape in (images, filters, images)]
    expected = step(*(x.double() for x in inputs))
    for rank in range(cudnn_convolution.SUGGESTIONS):

        def choose(runtime, kind, key, choices, launch, rank=rank):
            return list(choices)[: rank + 1][-1]

        monkeypatch.setattr(cudnn_convolution, "fastest", choose)
        found = minifw.compile(step, fullgraph=True)(*(placed(x, cuda, True) for x in inputs))
        find_plan.cache_clear()
        for result, exact in zip(found, expected, strict=True):
            assert relative_error(result, exact) < 1.25 * relative_error(exact.to(dtype), exact)


@ORDERS
@pytest.mark.parametrize("compile", [lambda x: x, minifw.compile], ids=["eager", "compiled"])
def test_a_large_mean_does_not_cancel(channels_last, compile, device, staged_batch_norm):
    x = minifw.tensor([[9999.0, 10_000.1, 0.1], [10_001.0, 10_000.1, 0.1]]).repeat(351, 1)
    x = placed(x[..., None].expand(-1, -1, 7).contiguous(), device, channels_last)
    y = compile(lambda x: F.batch_norm(x, None, None, training=True))(x).cpu()
    assert (y[:2, 0, 0] - minifw.tensor([-1.0, 1.0])).abs().max() < 2e-3
    assert not y[:, 1:].any()
