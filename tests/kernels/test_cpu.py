"""Each native CPU kernel against NumPy's references and the definitions, run in float64."""

import contextlib
import math

import numpy as np
import pytest

import minifw
from minifw import nn
from minifw.core.op import find_plan
from minifw.kernels.cpu import accepting, native
from minifw.kernels.cpu.accepting import SMALLEST_FUSED, SMALLEST_MAP
from minifw.nn import functional as F
from minifw.ops.add_norms import bias_dropout_add_layer_norm
from minifw.ops.dropout import bias_act_dropout, bias_dropout_add

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 88.7, 88.8, -87.5, -103.0, -200, 1e30]
NORM, ADD_NORM = {"add_norm", "norm_backward"}, bias_dropout_add_layer_norm
EPILOGUE, ATTENTION = {"epilogue", "epilogue_backward"}, {"attention", "attention_backward"}
LOSS = {"cross_entropy", "cross_entropy_backward"}
STEP = {"sum_of_squares", "scale_all", "adam_step"}


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """The names of the kernels that have been launched."""
    names, launch = set(), native.Kernel.__call__

    def recording(kernel, *fields):
        names.add(kernel.name)
        launch(kernel, *fields)

    monkeypatch.setattr(native.Kernel, "__call__", recording)
    return names


@contextlib.contextmanager
def numpy_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accepting, "is_available", lambda: False)
        find_plan.cache_clear()
        try:
            yield
        finally:
            find_plan.cache_clear()


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def results(function, arrays, dtype):
    """The outputs, then the inputs' gradients."""
    minifw.manual_seed(1)
    inputs = [minifw.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [minifw.tensor(x, dtype=dtype) for x in normal(*(y.shape for y in outputs))]
    return [x.detach().numpy() for x in (*outputs, *minifw.autograd.grad(outputs, inputs, grads))]


@pytest.fixture
def check(ran):
    def compare(kernels, function, arrays, dtype=minifw.float32):
        with numpy_only():
            expected = results(function, arrays, minifw.float64)
        ran.clear()
        found = results(function, arrays, dtype)
        assert ran >= kernels and (kernels or not ran)
        tolerance = 3e-6 if dtype is minifw.float32 else 1e-13
        for ours, theirs in zip(found, expected, strict=True):
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)

    return compare


def every_function(x, y):
    pairs = x + y, x - y, x * y, x / y, x // y, x % y, x**y, x.maximum(y), x.lerp(y, 0.25)
    singles = x.abs(), x.sign(), x.floor(), x.ceil(), x.round(), x.sqrt(), x.rsqrt(), x.exp()
    curves = x.expm1(), x.log(), x.log1p(), x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.erf()
    activations = F.relu(x), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")
    return *pairs, *singles, *curves, *activations, x.div(y, rounding_mode="trunc")


def test_every_scalar_function_with_its_special_values(ran):
    x, y = normal(SMALLEST_MAP + 3, SMALLEST_MAP + 3)
    x[: len(SPECIAL)] = x[-len(SPECIAL) :] = SPECIAL
    x, y = minifw.tensor(x), minifw.tensor(y)
    with numpy_only():
        expected = every_function(x, y)
    assert not ran
    for ours, theirs in zip(every_function(x, y), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=2e-6, atol=5e-7)
    assert ran == {"map"}


def test_exp_is_accurate_from_underflow_to_overflow(ran):
    x = np.linspace(-105, 88.72, 1 << 20, dtype=np.float32)
    found = minifw.tensor(x).exp().numpy()
    np.testing.assert_allclose(found, np.exp(x.astype(float)), rtol=1.5e-7, atol=1.5e-45)
    assert ran == {"map"}


def test_tanh_is_accurate_from_denormals_to_saturation(ran):
    x = np.hstack([np.geomspace(1e-44, 1e38, 1 << 16), np.linspace(-10, 10, 1 << 20)], dtype="f")
    found = minifw.tensor(x).tanh().numpy()
    np.testing.assert_allclose(found, np.tanh(x.astype(float)), rtol=2.4e-7)
    assert ran == {"map"} and np.abs(found).max() == 1


@pytest.mark.parametrize("size", [0, SMALLEST_MAP - 1, SMALLEST_MAP])
def test_only_large_groups_are_formed_and_they_round_as_numpy_does(ran, size):
    x, y = normal(size, size)
    step = minifw.compile(lambda x, y: (x * y + 0.1) * x)
    found = step(minifw.tensor(x), minifw.tensor(y))
    np.testing.assert_array_equal(found.numpy(), (x * y + 0.1) * x)
    assert step.fusion_stats["fusion_group"] == len(ran) == (size >= SMALLEST_MAP)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "int64"])
def test_groups_of_other_types(ran, dtype):
    def function(x, y):
        return minifw.where(x > y, x * y + 3, x), x < y

    x, y = (minifw.tensor(40 * x).to(getattr(minifw, dtype)) for x in normal((200, 200), 200))
    with numpy_only():
        expected = function(x, y)
    ran.clear()
    found = minifw.compile(function)(x, y)
    assert ran == (set() if dtype == "float16" else {"map"})
    assert [x.tolist() for x in found] == [x.tolist() for x in expected]


def test_map_follows_any_strides(check):
    def function(x, y):
        return x[1:, :, 1::2].permute(2, 0, 1) * y

    check({"map"}, function, normal((31, 37, 90), (45, 1, 37)))


def test_map_writes_in_place_to_a_misaligned_slice(ran):
    (array,) = normal((300, 131))
    x = minifw.tensor(array)
    x[1:, 1:-1] *= 3
    array[1:, 1:-1] *= 3
    np.testing.assert_array_equal(x.numpy(), array)
    assert ran == {"map"}


@pytest.mark.parametrize("sizes", [(65, 64, 64), (131, 300, 277), (4, 600, 530), (800, 4, 141)])
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_matmul(check, sizes, flips):
    shapes = [x[::-1] if flip else x for x, flip in zip((sizes[:2], sizes[1:]), flips, strict=True)]
    check(
        {"matmul"},
        lambda a, b: (a.mT if flips[0] else a) @ (b.mT if flips[1] else b),
        normal(*shapes),
    )


@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float64])
def test_matmul_with_batches_slices_and_bias(check, dtype):
    check({"matmul"}, F.linear, normal((3, 41, 270), (150, 270), 150), dtype)
    check({"matmul"}, lambda a, b: a[..., 1:] @ b, normal((5, 50, 34), (1, 33, 47)), dtype)


@pytest.mark.parametrize("sizes", [(64, 64, 64), (3, 3, 30000), (100, 0, 100)])
def test_numpy_keeps_small_and_thin_products(ran, sizes):
    a, b = normal(sizes[:2], sizes[1:])
    np.testing.assert_allclose((minifw.tensor(a) @ minifw.tensor(b)).numpy(), a @ b, atol=1e-5)
    assert not ran


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(64, 8)] * 3,
        [(3, 101, 17), (3, 53, 17), (3, 53, 5)],
        [(2, 4, 50, 32), (2, 2, 299, 32), (2, 2, 299, 32)],
    ],
)
def test_attention(check, shapes, causal, p):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, None, p, causal, enable_gqa=q.ndim == 4)

    check(ATTENTION, function, normal(*shapes))


def test_attention_with_a_mask_and_strided_heads(check):
    mask = minifw.rand(2, 1, 60, 60) > 0.5
    mask[0, 0, 7] = False

    def function(qkv):
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(q, k[..., :1, :, :], v.mT.contiguous().mT, mask)

    check(ATTENTION, function, normal((2, 60, 3, 2, 9)))


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("position", [2, 90])
def test_a_nan_spreads_through_causal_attention_as_in_the_definition(check, which, position):
    arrays = normal(*[(2, 100, 8)] * 3)
    arrays[which][0, position, 3] = math.nan
    check(ATTENTION, lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), arrays)


@pytest.mark.parametrize("shapes", [[(63, 8)] * 3, [(64, 8)] * 3 + [(64, 64)]])
def test_attention_declines_small_inputs_and_float_masks_both_ways(check, shapes):
    check(set(), F.scaled_dot_product_attention, normal(*shapes))


@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float64])
@pytest.mark.parametrize("shape", [(32, 128), (5, 67, 37), (2, 4099)])
def test_norms(check, shape, dtype):
    row = shape[-1:]
    check(NORM, lambda x, w, b: F.layer_norm(x, row, w, b), normal(shape, row, row), dtype)
    check(NORM, lambda x: F.layer_norm(x, row), normal(shape), dtype)
    check(NORM, lambda x, w: F.rms_norm(x, row, w, 1e-5), normal(shape, row), dtype)
    check(NORM, lambda *x: ADD_NORM(*x, 0.25, True), normal(shape, shape, row, row, row), dtype)
    check(NORM, lambda x, b: ADD_NORM(x.detach(), x, b), normal(shape, row), dtype)


@pytest.mark.parametrize("act", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_epilogue(check, act):
    check(EPILOGUE, lambda x, b: bias_act_dropout(x, b, act, 0.2), normal((31, 301), 301))
    check(EPILOGUE, lambda x: bias_act_dropout(x, None, act), normal(SMALLEST_FUSED))


@pytest.mark.parametrize("p", [0.1, 1.0])
def test_dropout_draws_the_definitions_mask(check, p):
    check(EPILOGUE, lambda x: F.dropout(x, p), normal((7, 3, 259)))
    check(EPILOGUE, lambda *x: bias_dropout_add(*x, p), normal((999, 5), (999, 5), 5))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("shape", [(64, 64), (130, 65), (7, 5001)])
def test_cross_entropy(check, shape, smoothing):
    target = minifw.randint(shape[1], shape[:1])
    target[1] = -100
    (logits,) = normal(shape)
    logits[2] += 1e4

    def function(x):
        return F.cross_entropy(x, target, reduction="none", label_smoothing=smoothing)

    check(LOSS, function, [logits])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_rows_with_special_values(check, value):
    (x,) = normal((70, 70))
    x[3, 5] = x[9] = value
    check(LOSS, lambda x: F.cross_entropy(x, minifw.arange(70), reduction="none"), [x])
    check(NORM, lambda x: F.layer_norm(x, [70]), [x])
    check(EPILOGUE, F.dropout, [x])


@pytest.mark.parametrize("padding", [None, 3])
def test_embedding(check, padding):
    ids = minifw.randint(9, (5, 30))
    check({"embedding_backward"}, lambda x: F.embedding(ids, x, padding), normal((11, 33)))


def test_small_rows_stay_with_numpy(check):
    ids = minifw.randint(65, (63,))

    def function(table):
        return F.cross_entropy(F.dropout(F.layer_norm(F.embedding(ids, table), [65])), ids)

    check(set(), function, normal((65, 65)))


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("optimizer", [minifw.optim.Adam, minifw.optim.AdamW])
@pytest.mark.parametrize(
    ("shapes", "kernels"),
    [([(130, 131), 0], STEP), ([4096], STEP), ([4095], set()), ([3] * 4, STEP), ([3] * 3, set())],
)
def test_clipping_and_adam(ran, shapes, kernels, optimizer, maximize):
    def train(dtype):
        weights = [minifw.tensor(x, dtype=dtype, requires_grad=True) for x in normal(*shapes)]
        stepper = optimizer(weights, 0.01, weight_decay=0.1, maximize=maximize)
        for limit in 0.5, 1e9, 2.0:
            for weight, grad in zip(weights, normal(*shapes), strict=True):
                weight.grad = minifw.tensor(1 + grad**2, dtype=dtype) * (-1 if maximize else 1)
                weight.grad *= weight.detach().sign()  # so that decay never cancels it
            norm = nn.utils.clip_grad_norm_(weights, limit)
            stepper.step()
        return [x.detach().numpy() for x in (norm, *weights)]

    with numpy_only():
        expected = train(minifw.float64)
    for ours, theirs in zip(train(minifw.float32), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)
    assert ran == kernels


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wrong", [-1, 70])
@pytest.mark.parametrize("op", ["embedding", "cross_entropy"])
def test_a_bad_index_raises_at_once_and_leaves_the_weights_alone(ran, op, wrong, compiled):
    table = nn.Embedding(70, 70)
    optimizer = minifw.optim.AdamW(table.parameters())

    def step(embedding, cross_entropy):
        optimizer.zero_grad()
        F.cross_entropy(table(embedding), cross_entropy).backward()
        optimizer.step()

    step = minifw.compile(step) if compiled else step
    indices = {"embedding": minifw.arange(70), "cross_entropy": minifw.arange(70)}
    for _ in range(3):
        step(**indices)
    assert ran >= {"cross_entropy", "adam_step"}
    before = table.weight.detach().clone()
    indices[op][69] = wrong
    with pytest.raises(IndexError, match=f"{op}: index {wrong} is out of range for size 70"):
        step(**indices)
    assert minifw.equal(table.weight, before)


def test_a_bad_index_raises_when_only_the_gradient_is_computed(ran):
    table, ids = nn.Embedding(70, 70), minifw.arange(70)
    step = minifw.compile(lambda ids: minifw.autograd.grad(table(ids).sum(), table.weight))
    step(ids)
    assert "embedding_backward" in ran
    with pytest.raises(IndexError, match="embedding: index 70"):
        step(ids + 1)
