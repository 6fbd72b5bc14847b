"""`device` runs a test on the CPU and on CUDA.

CUDA is the simulator by default, and a real GPU with `pytest --device cuda`.
"""

import functools
import os
import sys

import pytest

import minifw
from minifw.core.op import find_plan
from minifw.kernels.cuda import batch_norm
from minifw.ops import linear, matmul


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "simulator", "cuda"],
        help="run the per-device tests here only (default: cpu, and on Linux the simulator)",
    )
    parser.addoption("--download", action="store_true", help="also run the tests that download")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, so runs only with --device cuda")
    config.addinivalue_line("markers", "download: needs a model hub, so runs only with --download")
    if config.getoption("numprocesses", None):  # the workers fill the cores already
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    if config.getoption("--device") == "cuda" and not minifw.cuda.is_available():
        raise pytest.UsageError("--device cuda: no usable GPU was found. Run `minifw doctor`.")


def pytest_collection_modifyitems(config, items):
    allowed = {"gpu": config.getoption("--device") == "cuda", "download": config.option.download}
    for marker in (name for name, may_run in allowed.items() if not may_run):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--device")
        default = ["cpu", "simulator"] if sys.platform == "linux" else ["cpu"]
        metafunc.parametrize("device", [chosen] if chosen else default, indirect=True)


@functools.cache
def start_simulator():
    from tests.simulator import install

    install()


@pytest.fixture
def device(request):
    if request.param == "simulator":
        start_simulator()
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def cuda(request):
    """For tests of the CUDA back end alone."""
    if request.config.getoption("--device") != "cuda":
        start_simulator()
    return "cuda"


@pytest.fixture
def pad_small_products(monkeypatch):
    """Call it to have products of any size padded."""

    def forget():
        matmul.is_one_matmul.cache_clear()
        linear._as_plain.cache_clear()

    def start():
        monkeypatch.setattr(matmul, "SMALLEST_PADDED_PRODUCT", 0)
        forget()

    yield start
    forget()


@pytest.fixture
def staged_batch_norm(monkeypatch):
    """Channels-first batch norm of any size runs both its passes in one launch."""
    monkeypatch.setattr(batch_norm, "SMALLEST_STAGED", 0)
    find_plan.cache_clear()
    yield
    find_plan.cache_clear()


@pytest.fixture(autouse=True)
def seeded():
    minifw.manual_seed(0)
