"""An op of three tensors promotes them together, and not two at a time."""

import itertools

import pytest
import torch

import minifw
from tests.oracle import dtype_name

DTYPES = "bool", "int8", "int64", "float16", "float32", "float64"


@pytest.mark.parametrize("name", ["addcmul", "addcmul_", "addcdiv", "addcdiv_", "clamp", "lerp"])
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
