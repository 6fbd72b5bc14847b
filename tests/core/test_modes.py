"""Grad modes and autocast."""

import threading

import pytest

import minifw
from minifw.nn import functional as F
from tests.oracle import assert_same_as_torch, dtype_name, make, normal


def records():
    tracked = (minifw.ones(1, requires_grad=True) * 2).requires_grad
    assert tracked == minifw.is_grad_enabled()
    return tracked


def test_grad_modes_nest_and_survive_errors():
    with pytest.raises(KeyError), minifw.no_grad():
        with minifw.enable_grad():
            assert records()
            with minifw.inference_mode():
                assert not records()
        assert not records()
        raise KeyError
    assert records()


@pytest.mark.parametrize(
    "decorator",
    [
        lambda: minifw.no_grad,
        minifw.no_grad,
        lambda: minifw.inference_mode,
        minifw.inference_mode,
        lambda: minifw.set_grad_enabled(False),
    ],
)
def test_grad_modes_decorate_functions_and_generators(decorator):
    @decorator()
    def function(depth):
        return [records(), *(function(depth - 1) if depth else [])]

    @decorator()
    def generator():
        sent = yield records()
        yield sent, records()

    assert records() and function.__name__ == "function"
    assert function(1) == [False, False]
    running = generator()
    assert (next(running), records(), running.send("sent")) == (False, True, ("sent", False))


def test_a_decorated_generator_handles_errors_and_cleans_up_within_the_mode():
    seen = []

    @minifw.no_grad()
    def generator():
        try:
            yield
        except KeyError:
            yield records()
        finally:
            seen.append(records())

    running = generator()
    next(running)
    assert running.throw(KeyError()) is False
    running.close()
    assert seen == [False]


def test_set_grad_enabled_works_as_a_call_and_as_a_block():
    with minifw.set_grad_enabled(False):
        assert not records()
        minifw.set_grad_enabled(True)
        assert records()
        minifw.set_grad_enabled(False)
    assert records()


def test_modes_belong_to_a_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(records()))
    with minifw.no_grad():
        thread.start()
        thread.join()
    assert seen == [True]


def autocast_results(library, device, **options):
    functional = library.nn.functional
    x, w = (make(library, normal(8, 8, seed=seed) / 3, device) for seed in range(2))
    target = library.arange(8, device=device)
    with library.autocast(device, **options):
        h = functional.linear(x, w, w[0])
        return {
            "linear": h,
            "matmul": x @ w,
            "einsum": library.einsum("ij,jk", x, w),
            "attention": functional.scaled_dot_product_attention(x[None], h[None], h[None]),
            "double": x.double() @ w.double(),
            "residual": x + h,
            "gelu": functional.gelu(h),
            "embedding": functional.embedding(target, w),
            "cat": library.cat([x, h]),
            "cross_entropy": functional.cross_entropy(h, target),
            "mse_loss": functional.mse_loss(h, h * 2),
            "layer_norm": functional.layer_norm(h, (8,)),
            "softmax": h.softmax(-1),
            "log_softmax": h.log_softmax(-1),
            "exp": h.exp(),
            "pow": h**2,
            "sum": h.sum(),
            "cumsum": h.cumsum(0),
            "logsumexp": h.logsumexp(0),
            "norm": h.norm(),
            "mean": h.mean(),
        }


@pytest.mark.parametrize("options", [{}, {"enabled": False}])
def test_cpu_autocast_is_pytorchs(options):
    def scenario(library, device):
        return list(autocast_results(library, device, **options).values())

    assert_same_as_torch(scenario, "cpu", precision="bfloat16")


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_cuda_autocast_follows_pytorchs_lists(half, cuda):
    results = autocast_results(minifw, cuda, dtype=getattr(minifw, half))
    expected = dict.fromkeys(results, "float32") | {"double": "float64"}
    expected |= dict.fromkeys(["linear", "matmul", "einsum", "attention", "gelu", "mean"], half)
    assert {name: dtype_name(x) for name, x in results.items()} == expected


def test_autocast_nests_decorates_and_keeps_to_its_device():
    x = minifw.ones(2, 2)
    with minifw.autocast("cuda"):
        assert (x @ x).dtype is minifw.float32
        assert minifw.is_autocast_enabled() and not minifw.is_autocast_enabled("cpu")
    with minifw.autocast("cpu", minifw.float16):
        with minifw.autocast("cpu", enabled=False):
            assert (x @ x).dtype is minifw.float32
        assert (x @ x).dtype is minifw.float16
    assert minifw.amp.autocast("cpu")(minifw.matmul)(x, x).dtype is minifw.bfloat16
    with pytest.raises(ValueError, match="bfloat16 or float16"):
        minifw.autocast("cpu", minifw.int8)


def test_gradients_under_autocast_have_their_leaves_dtypes(device):
    def scenario(library, device):
        x, w = (make(library, normal(8, 8, seed=seed) / 3, device, True) for seed in range(2))
        with library.autocast(device, library.bfloat16):
            y = library.nn.functional.linear(x, w)
        y.backward(x.detach().bfloat16())
        return [x.grad, w.grad]

    assert_same_as_torch(scenario, device, precision="bfloat16")


def test_a_fused_norm_keeps_the_residual_stream_in_float32(device):
    residual = minifw.randn(3, 8, device=device)
    with minifw.autocast(device, minifw.bfloat16):
        y, h = F.bias_dropout_add_layer_norm(residual.bfloat16(), residual, return_sum=True)
    assert (y.dtype, h.dtype) == (minifw.bfloat16, minifw.float32)
