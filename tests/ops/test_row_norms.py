"""What the table cannot say of the row norms: ties, saved state and the CPU's own kernel."""

import math

import numpy as np
import pytest

import minifw
from minifw.kernels.cpu import native
from minifw.kernels.cpu.accepting import SMALLEST_FUSED
from minifw.nn import functional as F
from tests.kernels.helpers import relative_error, values_and_gradients

BELOW_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
VALUES = [0.5, 1.5, 2.5, -0.5, -2.5, BELOW_HALF, 63.5, -100.5, 300, -math.inf, math.nan, -1.2]
ROUNDED = {
    "even": [0, 2, 2, 0, -2, 0, 64, -100, 64, -128, 0, -1],
    "away": [1, 2, 3, -1, -3, 0, 64, -101, 64, -128, 0, -1],
}


@pytest.fixture
def cpu_kernels(monkeypatch):
    names, launch = [], native.Kernel.__call__

    def recording(kernel, *fields):
        names.append(kernel.name)
        launch(kernel, *fields)

    monkeypatch.setattr(native.Kernel, "__call__", recording)
    return names


@pytest.mark.parametrize("rows", [2, SMALLEST_FUSED])
@pytest.mark.parametrize("rounding", ROUNDED)
def test_int8_ties_and_limits(rounding, rows, device, cpu_kernels):
    x, shift = minifw.zeros(rows, len(VALUES), device=device), minifw.tensor(VALUES, device=device)
    y = F.fused_rms_norm(x, None, shift, quant_scale=1 / 64, rounding=rounding, qmin=-128, qmax=64)
    assert y.dtype is minifw.int8
    assert y.tolist() == [ROUNDED[rounding]] * rows
    assert ("add_norm" in cpu_kernels) == (device == "cpu" and rows > 2)


def relu_norm(x, residual, bias):
    matrix = minifw.eye(x.shape[-1], dtype=x.dtype)
    return F.linear_add_layer_norm(x, matrix, bias, residual, bias, None, "relu")


@pytest.mark.parametrize(
    "function",
    [
        relu_norm,
        lambda x, y, bias: minifw.stack(F.fused_layer_norm(x, bias, None, bias, y, 0.7)),
        lambda x, y, bias: F.fused_rms_norm(x * y, None, bias, bias),
        lambda x, y, bias: F.fused_layer_norm(x, None, None, bias, y, 2, quant_scale=0.3)[1],
    ],
)
def test_the_cpu_kernel_equals_the_definition(function, cpu_kernels):
    inputs = minifw.randn(200, 37), minifw.randn(200, 37), minifw.randn(37)
    found = values_and_gradients(function, inputs)
    assert {"add_norm", "norm_backward"} <= set(cpu_kernels)

    def in_small_parts(x, y, bias):
        parts = [function(*rows, bias) for rows in zip(x.split(50), y.split(50), strict=True)]
        return minifw.cat(parts, -2)

    cpu_kernels.clear()
    expected = values_and_gradients(in_small_parts, [x.double() for x in inputs])
    assert "add_norm" not in cpu_kernels
    assert max(map(relative_error, found, expected)) < 1e-6


def saved_by(result):
    return sorted((x.layout.dtype.name, x.layout.shape) for x in result._edge[0].saved_tensors())


def test_what_is_saved():
    x, ids = minifw.randn(8, 8, requires_grad=True), minifw.tensor([1, 2, 3])
    h = "float32", (8, 8)
    assert saved_by(F.skip_layer_norm(x, x)) == [h]
    assert saved_by(F.linear_add_layer_norm(x, x, None, x, act="relu")) == [("bool", (8, 8)), h]
    assert saved_by(F.embedding_sum_layer_norm([ids], [x])) == [h, ("int64", (3,))]


def test_both_addends_keep_their_own_gradient(device):
    x, residual = (minifw.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    F.skip_layer_norm(x, residual)[:, 0].sum().backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert minifw.equal(residual.grad, before)
    assert minifw.equal(x.grad, before + 1)


def test_a_learned_residual_alpha_is_refused():
    x, alpha = minifw.randn(3, 8), minifw.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match="gets no gradient"):
        F.fused_layer_norm(x, residual=x, residual_alpha=alpha)


def test_a_compiled_sum_whose_norm_alone_learns():
    def step(x, weight):
        return F.fused_layer_norm(x, weight, residual=x)[1] * weight

    x, weight = minifw.randn(1, 8), minifw.ones(8, requires_grad=True)
    minifw.compile(step, fullgraph=True)(x, weight).sum().backward()
    assert minifw.equal(weight.grad, 2 * x[0])
