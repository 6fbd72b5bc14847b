"""NVRTC compiles every kernel for real cards. That needs no GPU."""

import importlib
import pkgutil
import sys
from pathlib import Path

import pytest

import minifw
from minifw.core import backend as backends
from minifw.core.backend import Plan
from minifw.kernels import cuda
from minifw.kernels.cuda.backend import CudaBackend, Kernel, Runtime
from minifw.nn import functional as F
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.elementwise import COPY, Elementwise
from tests.kernels.uses import USES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC has wheels for Linux only")
DEVICE = minifw.device("cuda", 99)
HOPPER_ONLY = {"product_map", *(f"hopper_attention_{x}" for x in ("forward", "queries", "keys"))}


class CollectingRuntime(Runtime):
    """Keeps the sources that the launchers ask for, and runs nothing."""

    name, multiprocessors = "collector", 132

    def __init__(self, capability):
        self.capability, self.sources = capability, {}

    def load(self, name, source, shared_bytes):
        self.sources[source] = name.removeprefix("minifw_")
        return self.ignore

    def allocate(self, nbytes):
        return object(), 4096

    def ignore(self, *arguments):
        pass

    def tensor_map(self, *arguments):
        return [0] * 16

    def capture(self, tasks):
        return self.ignore

    upload = download = copy = zero = ignore


@pytest.fixture
def compiled_files(monkeypatch):
    def run(capability, work):
        from minifw.kernels.cuda.nvrtc import compile_cubin

        backend = CudaBackend(DEVICE, CollectingRuntime(capability))
        backend.planners = {**backend.planners, "matmul": lambda *_: Plan(backend.runtime.ignore)}
        monkeypatch.setitem(backends._backends, DEVICE, backend)
        backends._backend_named.cache_clear()
        work(backend)
        for source in backend.runtime.sources:
            assert compile_cubin(source, capability, "--Ofast-compile=max").startswith(b"\x7fELF")
        return set(backend.runtime.sources.values())

    yield run
    backends._backend_named.cache_clear()


def use_every_kernel(backend, dtype):
    table = minifw.randn(16, 64, dtype=dtype, device=DEVICE, requires_grad=True)
    vector = minifw.ones(64, dtype=dtype, device=DEVICE, requires_grad=True)
    ids = minifw.arange(16, device=DEVICE)
    x = F.bias_act_dropout(F.embedding(ids, table), vector, p=0.1)
    x = F.bias_dropout_add_layer_norm(x, table, vector, vector, vector, p=0.1)
    if backend.runtime.capability >= (8, 0) and dtype is not minifw.float64:
        heads = x.view(1, 1, 16, 64)
        x = F.scaled_dot_product_attention(heads, heads, heads, None, 0.1, True).view(16, 64)
    F.cross_entropy(x.softmax(-1).index_select(0, ids), ids, reduction="sum").backward()
    minifw.nn.utils.clip_grad_norm_([table, vector], 1.0)
    minifw.optim.AdamW([table, vector]).step()
    for weight in (lambda x: x, lambda x: x.T):
        rows, matrix = (minifw.empty(n, 256, dtype=dtype, device=DEVICE) for n in (2**16, 256))
        minifw.compile(lambda a, b, weight=weight: F.gelu(a @ weight(b)))(rows, matrix)
    Kernel(backend, "cudnn_seed", 1)  # only cuDNN asks for this one
    long = minifw.empty(1, 1, 300, 64, dtype=dtype, device=DEVICE, requires_grad=True)
    F.scaled_dot_product_attention(long, long, long, is_causal=True).backward(long.detach())
    table = minifw.empty(300, 32, device=DEVICE)

    def rotated(x):
        q, k = (F.rotary_embedding(each, table, table) for each in (x, x.sin()))
        return minifw.autograd.grad(F.scaled_dot_product_attention(q, k, x), x, x.detach())

    minifw.compile(rotated)(long)
    for use in USES:
        use(backend, dtype)


@pytest.mark.parametrize(
    ("capability", "dtype"), [((8, 0), minifw.float16), ((9, 0), minifw.bfloat16)], ids=str
)
def test_every_kernel_compiles(compiled_files, capability, dtype):
    files = compiled_files(capability, lambda backend: use_every_kernel(backend, dtype))
    missing = {path.stem for path in Path(cuda.__file__).parent.glob("*.cu")} - files
    assert missing == (set() if capability == (9, 0) else HOPPER_ONLY)


def test_float64_compiles_for_a_card_before_ampere(compiled_files):
    files = compiled_files((7, 5), lambda backend: use_every_kernel(backend, minifw.float64))
    assert {"norm_backward", "adam_step"} <= files


@pytest.mark.parametrize("dtype", [minifw.float32, minifw.bfloat16], ids=str)
def test_batch_norm_in_one_launch_compiles(compiled_files, dtype):
    def step(x):
        y = F.batch_norm_add_act(x, x, None, None, training=True)
        return minifw.autograd.grad(y, x, x.detach())

    def use(backend):
        x = minifw.empty(256, 64, 32, 32, dtype=dtype, device=DEVICE, requires_grad=True)
        minifw.compile(step)(x)

    assert compiled_files((7, 5), use) - {"map"} == {"batch_norm_forward", "batch_norm_backward"}


def elementwise_ops():
    found = {op for pair in ACTIVATIONS.values() for op in pair}
    for module in pkgutil.iter_modules(minifw.ops.__path__, "minifw.ops."):
        values = vars(importlib.import_module(module.name)).values()
        found.update(value for value in values if isinstance(value, Elementwise))
    return found - {COPY}


def test_every_scalar_function_compiles(compiled_files):
    def use_all(backend):
        for op in elementwise_ops():
            element = minifw.int32 if op.name.startswith("bitwise") else minifw.float32
            types = [
                minifw.bool if name in ("condition", "mask") else element for name in op.inputs
            ]
            op(*(minifw.empty(1, dtype=each, device=DEVICE) for each in types))
        assert len(backend.runtime.sources) > 40

    assert compiled_files((8, 0), use_all) == {"map"}
