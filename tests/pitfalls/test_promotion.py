"""An op of three tensors promotes them together, and not two at a time."""

import itertools

import pytest
import torch

import minifw
from tests.oracle import dtype_name

DTYPES = "bool", "int8", "int64", "float16", "float32", "float64"


@pytest.mark.parametrize(
    "name", ["addcmul", "addcmul_", "addcdiv", "addcdiv_", "clamp", "clamp_", "lerp"]
)
def test_three_operands_of_any_types_and_ranks(name):
    def result(library, types, shapes):
        operands = zip(shapes, (3, 100, 7), types, strict=True)  # 700 is too large for int8
        x, *rest = (library.full(shape, n).to(getattr(library, t)) for shape, n, t in operands)
        y = getattr(x, name)(*rest)
        return dtype_name(y), y.flatten()[0].item()

    compared = 0
    for types in itertools.product(DTYPES, repeat=3):
        for shapes in itertools.product([(), (2,)], repeat=3):
            try:
                dtype, value = result(torch, types, shapes)
            except RuntimeError:
                continue
            assert result(minifw, types, shapes) == (dtype, pytest.approx(value, rel=2e-3))
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize(
    "name, first, second, value, expected",
    [
        ("addcmul", 300, 300, 1e-3, 90),
        ("addcmul", 2**-13, 2**-13, 2**16, 2**-10),
        ("addcdiv", 10, 2**-13, 2**-10, 80),
    ],
)
def test_a_term_is_scaled_before_it_is_rounded_to_a_half_type(
    name, first, second, value, expected, suffix, shape, device
):
    operands = (minifw.full(shape, x, device=device).half() for x in (first, second))
    y = getattr(minifw.zeros(2, device=device).half(), name + suffix)(*operands, value=value)
    assert y.dtype is minifw.float16 and y.tolist() == [expected] * 2


def test_a_factor_of_no_dimensions_is_not_rounded_to_a_half_type(device):
    x = minifw.full((2,), 1024.0, device=device).half().requires_grad_()
    y = minifw.zeros_like(x).addcdiv(x, minifw.tensor(2.0**17, device=device))
    y.sum().backward()
    assert y.tolist() == [2**-7] * 2 and x.grad.tolist() == [2**-17] * 2


def test_clamping_in_place_does_not_wrap_between_its_bounds(device):
    x, low, high = (minifw.tensor([n], device=device) for n in (3, 200, 100))
    assert [x.to(minifw.int8).clamp_(low, bound).item() for bound in (high, 100)] == [100, 100]


def test_clamping_in_place_to_one_of_its_own_elements_has_a_gradient(device):
    x = minifw.tensor([-3.0, 1, 5], device=device, requires_grad=True)
    (y := x * 1).clamp_(x.new_tensor(-1), y[1]).sum().backward()
    assert y.tolist() == [-1, 1, 1] and x.grad.tolist() == [0, 2, 0]
