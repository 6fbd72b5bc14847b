"""Offsets past 32 bits, rows past every threshold, and graphs deeper than Python's stack."""

import mmap
import sys

import numpy as np
import pytest

import minifw
from minifw.core.layout import Layout
from minifw.core.storage import Storage
from minifw.core.tensor_base import wrap
from minifw.kernels.cuda.softmax import HELD, THREADS
from minifw.nn import functional as F
from tests.compiler.twins import randn
from tests.kernels.helpers import relative_error, values_and_gradients
from tests.oracle import assert_close

FAR = 2**32 + 64  # elements: an offset that wraps around lands in another place


def far_apart(x, is_real_gpu):
    """The two rows of `x`, `FAR` apart. On the host, the pages between them are never touched."""
    layout = Layout(x.dtype, tuple(x.shape), (FAR, 1))
    if is_real_gpu:
        return x.new_empty(layout.extent).as_strided(x.shape, layout.strides).copy_(x)
    pages = np.frombuffer(
        mmap.mmap(-1, layout.nbytes, flags=mmap.MAP_SHARED | NO_RESERVE), np.uint8
    )
    return wrap(Storage(x._storage.backend, layout.nbytes, pages, pages.ctypes.data), layout).copy_(
        x
    )


NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # `mmap` names it from Python 3.13 on
ON_TWO_ROWS = {
    "map": lambda x, rows: x.add_(1).clone(),
    "sum": lambda x, rows: x.sum(0),
    "cat": lambda x, rows: minifw.cat([x, x], 1),
    "take": lambda x, rows: x[rows],
    "gather": lambda x, rows: x.index_select(0, rows),
    "scatter": lambda x, rows: x.index_copy_(0, rows, x * 2).clone(),
    "rotary": lambda x, rows: F.rotary_embedding(x, x[:, :4], x[:, 4:]),
}


@pytest.mark.parametrize("name", ON_TWO_ROWS)
def test_a_small_view_with_a_huge_stride(name, device, request):
    x, rows = randn(2, 8).bfloat16(), minifw.tensor([1, 0])
    spread = far_apart(x.to(device), request.config.option.device == "cuda")
    assert_close(ON_TWO_ROWS[name](spread, rows.to(device)), ON_TWO_ROWS[name](x, rows))


ON_LONG_ROWS = {
    "softmax": lambda x: x.softmax(-1),
    "cross_entropy": lambda x: F.cross_entropy(x, x.new_full((2,), x.shape[1] - 1).long()),
}


@pytest.mark.parametrize("width", [HELD * THREADS, HELD * THREADS + 1, 100_003])
@pytest.mark.parametrize("name", ON_LONG_ROWS)
def test_rows_that_fit_in_registers_and_longer_ones(name, width, cuda):
    x = randn(2, width)
    found = values_and_gradients(ON_LONG_ROWS[name], [x.to(cuda)])
    expected = values_and_gradients(ON_LONG_ROWS[name], [x.double()])
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.gpu
def test_a_large_result_can_be_fed_back():
    step, expected = minifw.compile(lambda s: s.t() + 1), randn(1024, 1024)
    s = expected.cuda()
    for _ in range(7):
        s, expected = step(s), expected.t() + 1
    assert_close(s, expected, exact=True)


DEEPENING = {
    "views": lambda y: y[None][0],
    "writes": lambda y: (y[:1].add_(1), y)[1],
}


@pytest.mark.parametrize("name", DEEPENING)
def test_deep_histories_of_views_and_writes_need_no_recursion(name):
    x = minifw.zeros(2, requires_grad=True)
    y = x * 3
    for _ in range(2 * sys.getrecursionlimit()):
        y = DEEPENING[name](y)
    y.backward(minifw.tensor([1.0, 2.0]))
    del y
    assert x.grad.tolist() == [3, 6]
