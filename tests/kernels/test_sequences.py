"""The recurrent and alignment kernels really launch, and are right at the sizes they split."""

import numpy as np
import pytest
import torch

import minifw
from minifw.autograd import grad, gradcheck
from minifw.nn import functional as F
from tests.kernels.helpers import launches, relative_error, values_and_gradients
from tests.oracle import make, normal, values

STEPS, LENGTHS = 5, (5, 2, 0)
GENERAL = "map", "pieces", "reduce"  # casts, joins and the biases' sums


def gru(x, h0, *weights, lengths=LENGTHS):
    return minifw.cat([y.flatten() for y in F.fused_gru(x, h0, *weights, lengths, True)])


def lstm(x, h0, c0, peephole, *weights, lengths=LENGTHS):
    out, state = F.fused_lstm(x, (h0, c0), *weights, lengths, peephole=peephole)
    return minifw.cat([y.flatten() for y in (out, *state)])


def recurrent_inputs(function, steps=STEPS, batch=3, size=4):
    rows = (3 if function is gru else 4) * size
    own = [] if function is gru else [(batch, size), (3, size)]
    shapes = (steps, batch, 2), (batch, size), *own, (rows, 2), (rows, size), (rows,), (rows,)
    return [minifw.randn(shape) / size**0.5 for shape in shapes]


def ctc(log_probs):
    return F.ctc_loss(log_probs, [[1, 1, 2], [3, 0, 0]], (6, 4), (3, 1), reduction="none")


def rnnt(logits):
    return F.rnnt_loss(logits, [[1, 1, 2], [3, 0, 0]], (6, 4), (3, 1), reduction="none")


# Each: its inputs, and its own kernels' launches forward and backward.
OPS = {
    gru: (lambda: recurrent_inputs(gru), {"cell_forward": STEPS}, {"cell_backward": STEPS}),
    lstm: (lambda: recurrent_inputs(lstm), {"cell_forward": STEPS}, {"cell_backward": STEPS}),
    ctc: (
        lambda: [minifw.randn(4, 2, 6).permute(2, 1, 0)],
        {"ctc_forward": 1},
        {"ctc_backward": 1},
    ),
    rnnt: (
        lambda: [minifw.randn(2, 6, 4, 5)],
        {"rnnt_cells": 1, "rnnt_forward": 1},
        {"rnnt_backward": 1},
    ),
}
each_op = pytest.mark.parametrize("function", OPS, ids=lambda function: function.__name__)


def leaves(function, device):
    return [x.double().to(device).requires_grad_() for x in OPS[function][0]()]


def own_kernels(counts):
    return {file: count for file, count in counts.items() if file not in GENERAL}


@each_op
def test_launches_each_way(function, cuda):
    inputs = leaves(function, cuda)
    with launches() as forward:
        out = function(*inputs)
    with launches() as backward:
        out.sum().backward()
    assert (own_kernels(forward), own_kernels(backward)) == OPS[function][1:]


@pytest.mark.parametrize("function", [gru, lstm])
def test_a_step_adds_one_kernel_each_way(function, cuda):
    def total(steps):
        inputs = [x.to(cuda) for x in recurrent_inputs(function, steps)]
        with launches() as counts:
            values_and_gradients(function, inputs)
        return counts.total()

    assert total(STEPS + 3) - total(STEPS) == 6


@each_op
def test_float64_gradcheck_runs_the_kernels(function, device):
    with launches() as counts:
        assert gradcheck(function, leaves(function, device), fast_mode=True)
    assert device == "cpu" or OPS[function][2].items() <= counts.items()


@pytest.mark.parametrize("function", [ctc, rnnt])
def test_the_losses_refuse_a_second_derivative(function, device):
    (x,) = leaves(function, device)
    (slope,) = grad(function(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{function.__name__}_loss has no second"):
        slope.square().sum().backward()


def test_second_derivatives_count_shared_weights_once():
    def twice(x, h0, *weights):
        return gru(x, F.fused_gru(x, h0, *weights)[1], *weights).square().sum()

    inputs = leaves(gru, "cpu")
    found, expected = (grad(twice(*inputs), inputs, create_graph=each) for each in (True, False))
    assert max(map(relative_error, found, expected)) < 1e-12


def test_a_gradient_penalty_compiles():
    def penalty_gradients(*inputs):
        (slope,) = grad(lstm(*inputs).sum(), inputs[0], create_graph=True)
        return grad(slope.square().sum(), inputs[1:])

    inputs = leaves(lstm, "cpu")
    found = minifw.compile(penalty_gradients, fullgraph=True)(*inputs)
    assert max(map(relative_error, found, penalty_gradients(*inputs))) < 1e-12


def test_c_is_summed_in_float32(device):
    """With i and f at 1, each step adds 1 / 512, which a bfloat16 c of 1 would drop."""
    options = {"dtype": minifw.bfloat16, "device": device}
    x, weight = minifw.zeros(64, 1, 1, **options), minifw.zeros(4, 1, **options)
    bias, one = minifw.tensor([30, 30, 1 / 512, 0], **options), minifw.ones(1, 1, **options)
    assert F.fused_lstm(x, (one, one), weight, weight, bias)[1][1].item() == 1.125


def check_ctc(steps, batch, classes, longest, device):
    random = np.random.default_rng(0)
    targets = random.integers(1, classes, (batch, longest))
    frames = [steps, *random.integers(steps - 9, steps, batch - 1).tolist()]
    labels = [longest, *random.integers(0, longest, batch - 1).tolist()]
    results = []
    for library in minifw, torch:
        x = make(library, normal(steps, batch, classes, dtype="float64"), device, True)
        problem = make(library, targets), frames, labels
        losses = library.nn.functional.ctc_loss(x.log_softmax(-1), *problem, reduction="none")
        losses.backward(make(library, normal(batch, dtype="float64"), device))
        results.append([values(losses), values(x.grad)])
    for found, expected in zip(*results, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def check_against_the_cpu(function, inputs, cuda):
    found = values_and_gradients(function, [x.double().to(cuda) for x in inputs])
    expected = values_and_gradients(function, [x.double() for x in inputs])
    assert max(map(relative_error, found, expected)) < 1e-9
    again = values_and_gradients(function, [x.double().to(cuda) for x in inputs])
    assert all(map(minifw.equal, found, again))


def check_rnnt(batch, steps, longest, classes, cuda):
    targets = minifw.randint(1, classes, (batch, longest))
    frames, labels = ([n, *[n - 1] * (batch - 1)] for n in (steps, longest))
    logits = minifw.randn(batch, steps, longest + 1, classes)
    check_against_the_cpu(lambda x: F.rnnt_loss(x, targets, frames, labels), [logits], cuda)


@pytest.mark.parametrize("longest", [31, 255, 256])
def test_ctc_with_more_states_than_threads(longest, device):
    check_ctc(longest * 5 // 4 + 9, 2, 40, longest, device)


@pytest.mark.parametrize("longest", [511, 513])
def test_rnnt_with_more_labels_than_threads(longest, cuda):
    check_rnnt(2, 3, longest, 3, cuda)


def test_masked_classes_have_no_gradient(device):
    log_probs = minifw.randn(6, 2, 4, device=device)
    log_probs[2, :, 1] = log_probs[0, :, 0] = -minifw.inf
    _, found = values_and_gradients(ctc, [log_probs])
    assert found.isfinite().all() and not found[log_probs.isinf()].any()


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3000, 3, 30, 1300), (14, 70_000, 5, 2), (50, 4, 5003, 20)])
def test_large_ctc(sizes, cuda):
    check_ctc(*sizes, cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2, 90, 1100, 8), (70_000, 2, 2, 4), (3, 40, 20, 2049)])
def test_large_rnnt(sizes, cuda):
    check_rnnt(*sizes, cuda)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [gru, lstm])
@pytest.mark.parametrize(("steps", "batch", "size"), [(60, 33, 257), (3, 70_000, 8)])
def test_large_recurrences(function, steps, batch, size, cuda):
    lengths = minifw.randint(0, steps + 1, (batch,))
    inputs = recurrent_inputs(function, steps, batch, size)
    check_against_the_cpu(lambda *given: function(*given, lengths=lengths), inputs, cuda)
