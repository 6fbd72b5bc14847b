"""The CPU's recurrent kernels against NumPy's reference and the definition, run in float64."""

import math

import numpy as np
import pytest

import minifw
from minifw import nn
from minifw.core.op import find_plan
from minifw.kernels.cpu import recurrent
from minifw.ops.cells import GATES
from minifw.ops.recurrence import RECURRENCE
from tests.kernels.test_cpu import check, normal, numpy_only, ran, results  # noqa: F401
from tests.kernels.test_cpu_runtime import run

# ruff: noqa: F811 (the imported fixtures are arguments too)
KERNELS = {"recurrence", "recurrence_backward"}


@pytest.fixture(params=["by sequence", "by slice"])
def sharing(request, monkeypatch):
    """Both ways to share the work, whatever the shape and this machine's threads."""
    smallest = 0 if request.param == "by slice" else math.inf
    monkeypatch.setattr(recurrent, "SMALLEST_SPLIT_STEP", smallest)
    monkeypatch.setattr(recurrent, "LARGEST_CACHED_WEIGHT", 0)
    find_plan.cache_clear()
    yield
    find_plan.cache_clear()


def operands(cell, steps, batch, size, peephole=False):
    """a, h0, the weight, the bias, and for an LSTM c0 and perhaps the peephole."""
    rows = GATES[cell] * size
    shapes = [(steps, batch, rows), (batch, size), (rows, size), rows]
    arrays = normal(*shapes, *[(batch, size), (3, size)][: (cell == "lstm") + peephole])
    arrays[2] *= 0.5 / math.sqrt(size)
    return arrays


def layer(cell, lengths=None, reverse=False, op=RECURRENCE.all_outputs):
    def function(a, h0, weight, bias, c0=None, peephole=None):
        outputs = op(a, h0, c0, weight, bias, peephole, lengths, cell=cell, reverse=reverse)
        return tuple(outputs[: 2 if c0 is None else 3])

    return function


def ragged(steps, batch):
    return minifw.tensor([steps, 0, 1, *(5 * i % steps for i in range(batch))][:batch])


# Between them: every height of tile, whole and partial slices, and more than one block of depth.
@pytest.mark.parametrize("sizes", [(9, 23, 37), (1, 64, 64), (16, 1, 259), (60, 75, 1)])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", GATES)
def test_cells(check, sharing, cell, reverse, sizes):
    check(KERNELS, layer(cell, None, reverse), operands(cell, *sizes))
    check(KERNELS, layer(cell, ragged(*sizes[:2]), reverse), operands(cell, *sizes, cell == "lstm"))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_float64_against_the_definition(ran, sharing, cell, reverse):
    arrays, lengths = operands(cell, 9, 23, 37, cell == "lstm"), ragged(9, 23)
    with numpy_only():
        defined = layer(cell, lengths, reverse, RECURRENCE.definition)
        expected = results(defined, arrays, minifw.float64)
    found = results(layer(cell, lengths, reverse), arrays, minifw.float64)
    assert ran >= KERNELS
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "use",
    [
        lambda out, h, c: h,
        lambda out, h, c: c,
        lambda out, h, c: out.sum(2),
        lambda out, h, c: out.permute(2, 1, 0),
    ],
)
def test_absent_and_strided_gradients(check, use):
    check(KERNELS, lambda *x: use(*layer("lstm")(*x)), operands("lstm", 9, 23, 37))


@pytest.mark.parametrize("cell", GATES)
def test_a_nan_stays_in_its_sequence_and_padding_is_never_read(check, cell):
    arrays, lengths = operands(cell, 9, 23, 37), ragged(9, 23)
    arrays[0][4, 0, 5] = arrays[0][1:, 2] = math.nan
    arrays[0][0, 4, :4] = -200, 200, -1e4, -math.inf
    a, *others = arrays

    def function(a):
        return layer(cell, lengths)(a, *(minifw.tensor(x, dtype=a.dtype) for x in others))

    check(KERNELS, function, [a])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_stacked_layers_in_both_directions(ran, kind, compiled):
    model = kind(11, 37, 2, batch_first=True, bidirectional=True)
    x = minifw.randn(13, 9, 11)

    def step(x):
        out = model(x)[0]
        return out, *minifw.autograd.grad(out.square().sum(), list(model.parameters()))

    with numpy_only():
        expected = step(x)
    found = (minifw.compile(step) if compiled else step)(x)
    assert ran >= KERNELS
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), atol=2e-5)


@pytest.mark.parametrize("wrong", [-1, 10])
def test_a_bad_length_raises(wrong):
    lengths = ragged(9, 23)
    lengths[22] = wrong
    with pytest.raises(IndexError, match=f"length is {wrong}, but must be from 0 to the 9 "):
        layer("gru", lengths)(*map(minifw.tensor, operands("gru", 9, 23, 37)))


def test_a_small_layer_builds_nothing(tmp_path):
    code = "import minifw; minifw.nn.LSTM(8, 16)(minifw.randn(15, 4, 8))[0].sum().backward()"
    run(code, MINIFW_CACHE_DIR=tmp_path)
    assert not list(tmp_path.glob("cpu/*"))


@pytest.mark.parametrize("dtype", [minifw.float32, minifw.float64])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_how_the_work_is_shared_changes_no_bit(ran, monkeypatch, cell, dtype):
    arrays, found = operands(cell, 9, 23, 77, cell == "lstm"), set()
    for threads in 1, 2, 3, 64:  # 3 and more share each step by slice
        monkeypatch.setattr(recurrent, "thread_count", lambda threads=threads: threads)
        find_plan.cache_clear()
        found.add(b"".join(x.tobytes() for x in results(layer(cell, ragged(9, 23)), arrays, dtype)))
    find_plan.cache_clear()
    assert len(found) == 1 and ran >= KERNELS
