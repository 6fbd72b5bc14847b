"""What scripts ask and set before they train, and the error for a name that minifw lacks."""

import pickle
import subprocess
import sys

import pytest

import minifw
from minifw import nn
from minifw.nn import functional as F


@pytest.fixture(autouse=True)
def defaults():
    yield
    minifw.use_deterministic_algorithms(False)
    minifw.backends.cuda.matmul.allow_tf32 = minifw.backends.cudnn.allow_tf32 = False


def test_the_tf32_switches_agree_and_leave_the_cpu_exact():
    x = minifw.randn(64, 64)
    exact = x @ x
    minifw.set_float32_matmul_precision("high")
    assert minifw.backends.cuda.matmul.allow_tf32 and minifw.equal(x @ x, exact)
    minifw.backends.cuda.matmul.allow_tf32 = False
    assert minifw.get_float32_matmul_precision() == "highest"
    minifw.backends.cudnn.allow_tf32 = minifw.backends.cudnn.benchmark = True
    assert minifw.backends.cudnn.allow_tf32 and minifw.backends.cudnn.benchmark
    with pytest.raises(ValueError, match="highest"):
        minifw.set_float32_matmul_precision("low")


@pytest.mark.gpu
@pytest.mark.parametrize("owner", ["cuda.matmul", "cudnn"])
def test_tf32_is_honoured_eager_and_compiled(owner):
    x = minifw.randn(64, 64, 32, 32, device="cuda").to(memory_format=minifw.channels_last)
    if owner == "cudnn":
        switch, function = minifw.backends.cudnn, lambda x: F.conv2d(x, x[:, :, :3, :3])
    else:
        switch, function = minifw.backends.cuda.matmul, lambda x: x.flatten(1) @ x.flatten(1).T
        x = x[:, :8].reshape(1024, -1)
    exact, compiled = function(x.double()), minifw.compile(function)
    for switch.allow_tf32 in (False, True, False):
        for each in (function, compiled):
            error = ((each(x) - exact).abs().mean() / exact.abs().mean()).item()
            assert (1e-5 < error < 1e-2) if switch.allow_tf32 else error < 5e-6


def test_deterministic_sums_follow_the_order_of_the_indices(device):
    minifw.use_deterministic_algorithms(True)
    assert minifw.are_deterministic_algorithms_enabled()
    values, ids = minifw.randn(300, 4) * 1e3, minifw.randint(5, (300,))
    expected = minifw.zeros(5, 4)
    for row, value in zip(ids.tolist(), values, strict=True):
        expected[row] += value
    table = minifw.zeros(5, 4, device=device, requires_grad=True)
    for look_up in (F.embedding, lambda ids, table: table[ids]):
        (grad,) = minifw.autograd.grad(look_up(ids.to(device), table), table, values.to(device))
        assert minifw.equal(grad.cpu(), expected)
    key = ids.to(device).view(20, 15, 1) - 5, minifw.arange(4, device=device)
    added = table.detach().index_put(key, values.to(device).view(20, 15, 4), accumulate=True)
    assert minifw.equal(added.cpu(), expected)
    places = ids.to(device)[:, None].expand(300, 4)
    last = table.detach().scatter(0, places, values.to(device))
    assert minifw.equal(last[ids[-1]].cpu(), values[-1])
    with pytest.raises(IndexError):
        table.scatter_add(0, places + 1, values.to(device)).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128])
def test_deterministic_training_repeats_bit_for_bit(head_size):
    minifw.use_deterministic_algorithms(True)

    def trained():
        minifw.manual_seed(0)
        layer = nn.TransformerEncoderLayer(2 * head_size, 2, 256, batch_first=True)
        model = nn.Sequential(nn.Embedding(9, 2 * head_size), layer).cuda()
        optimizer, ids = minifw.optim.AdamW(model.parameters()), minifw.randint(9, (8, 640)).cuda()

        @minifw.compile
        def step():
            optimizer.zero_grad()
            with minifw.autocast("cuda", minifw.bfloat16):
                model(ids)[..., 0].square().mean().backward()
            optimizer.step()

        for _ in range(4):
            step()
        return list(model.parameters())

    assert all(map(minifw.equal, trained(), trained()))


def test_a_script_can_ask_for_every_accelerator():
    has_gpu = minifw.cuda.is_available()
    assert minifw.accelerator.is_available() == has_gpu == (minifw.cuda.device_count() > 0)
    assert minifw.accelerator.current_accelerator() == (minifw.device("cuda") if has_gpu else None)
    assert has_gpu or not minifw.cuda.is_bf16_supported()
    others = minifw.backends.mps, minifw.mps, minifw.xpu
    assert not any(other.is_available() for other in others)
    before = minifw.get_rng_state()
    minifw.cuda.manual_seed(5)
    assert has_gpu or (before.equal(minifw.get_rng_state()) and not minifw.cuda.memory_allocated())
    with minifw.cuda.nvtx.range("harmless without a GPU"):
        assert minifw.ones(1).pin_memory().is_pinned() or not has_gpu


def test_set_device_chooses_what_cuda_means(cuda):
    minifw.cuda.set_device(0)
    assert minifw.ones(1, device=cuda).device.index == minifw.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="Cannot use cuda:99"):
        minifw.cuda.set_device(99)


def test_every_way_to_seed_reaches_the_one_generator():
    draws = []
    for seed in (minifw.random.manual_seed, minifw.cuda.manual_seed, minifw.cuda.manual_seed_all):
        minifw.manual_seed(0 if minifw.cuda.is_available() else 7)
        seed(7)
        with minifw.random.fork_rng():
            draws.append(minifw.rand(3).tolist())
        draws.append(minifw.rand(3).tolist())
    assert draws == [minifw.rand(3, generator=minifw.Generator().manual_seed(7)).tolist()] * 6


def test_onnx_imports_and_refuses():
    with pytest.raises(NotImplementedError, match="ONNX"):
        minifw.onnx.export(nn.Identity(), (), "model.onnx")


@pytest.mark.parametrize(
    ("owner", "name", "nearest"),
    [
        (minifw, "sparse_softmax", "softmax"),
        (nn, "LazyLinear", "Linear"),
        (F, "gumbel_softmax", "log_softmax"),
        (minifw.optim, "NAdam", "Adam"),
        (minifw.cuda, "memory_summary", "memory_stats"),
        (minifw.ones(1), "nansum", "sum"),
        (nn.Linear(1, 1), "weights", "weight"),
    ],
)
def test_a_missing_name_says_so_and_offers_the_nearest(owner, name, nearest):
    with pytest.raises(AttributeError, match=f"{name}.*minifw lacks it.*'{nearest}'") as caught:
        getattr(owner, name)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_importing_minifw_imports_no_large_library():
    program = "import sys, minifw; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    packages = {name.partition(".")[0] for name in output.decode().split()}
    assert "numpy" in packages
    assert not packages & {"cupy", "cuda", "torch", "scipy", "matplotlib", "huggingface_hub"}


def test_the_other_names_of_dtypes_and_constants():
    import torch

    for name in ("half", "float", "double", "short", "int", "long", "cfloat", "cdouble"):
        assert isinstance(getattr(minifw, name), minifw.dtype)
        assert str(getattr(minifw, name)) == str(getattr(torch, name)).replace("torch", "minifw")
    assert (minifw.pi, minifw.inf) == (torch.pi, torch.inf)
    assert [part.isdigit() for part in minifw.__version__.split(".")] == [True] * 3


@pytest.mark.filterwarnings("ignore:GradScaler does nothing")
def test_the_older_names_of_mixed_precision(cuda):
    x, scaler = minifw.ones(8, 8, device=cuda), minifw.cuda.amp.GradScaler(init_scale=4.0)
    with minifw.cuda.amp.autocast():
        assert (x @ x).dtype is minifw.float16
    assert scaler.scale(x.mean()).item() == (4 if minifw.cuda.is_available() else 1)


def test_pytorchs_generator_state_serves_as_a_seed():
    import torch

    state, draws = minifw.from_dlpack(torch.get_rng_state()), []
    for _ in range(2):
        with pytest.warns(UserWarning, match="only serves as a seed"):
            minifw.set_rng_state(state)
        draws.append(minifw.rand(2).tolist())
    assert draws[0] == draws[1]


def test_python_types_name_dtypes_and_old_spellings_work():
    assert [minifw.zeros(1, dtype=x).dtype for x in (bool, int, float)] == [
        minifw.bool,
        minifw.int64,
        minifw.float64,
    ]
    assert minifw.tensor([1], dtype=float).dtype is minifw.float64
    x = minifw.autograd.Variable(minifw.arange(end=3.0), requires_grad=True)
    assert minifw.autograd.grad(x.square().sum(), x, only_inputs=True)[0].tolist() == [0, 2, 4]
    assert minifw.is_floating_point(x) and x.dtype is minifw.get_default_dtype()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert F.scaled_dot_product_attention(*minifw.ones(3, 1, 2, 4)).mean() == 1
    with pytest.raises(TypeError, match="never call"):
        type("Logged", (minifw.Tensor,), {"__torch_function__": print})
