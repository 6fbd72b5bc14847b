"""Tensors print as PyTorch's do."""

import numpy as np
import pytest
import torch

import minifw
from tests.oracle import make, normal

ARRAYS = [
    *(normal(*shape) for shape in [(), (3,), (2, 20), (2, 2, 3), (2000,), (40, 40), (7, 2, 90)]),
    *(normal(12, dtype=name) for name in ("float64", "float16", "bfloat16")),
    normal(7) + 1j * normal(7, seed=1),
    *(normal(2, 9) * scale for scale in (0, 1e-6, 50, 1e12)),
    *(np.arange(count) - 3 for count in (0, 30, 5000)),
    *(np.array(x, "float32") for x in ([1, -20], [1, 1e6], [np.nan, -np.inf, 0.5], [np.inf, 1])),
    np.array([[True, False]]),
    np.zeros((0, 2), "uint8"),
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": 2, "linewidth": 40},
        {"threshold": 5, "edgeitems": 1},
        {"profile": "short"},
        {"profile": "full"},
        {"sci_mode": True},
    ],
    ids=str,
)
def test_text_is_pytorchs(options):
    try:
        for library in (minifw, torch):
            library.set_printoptions(**options)
        for array in ARRAYS:
            ours, theirs = (make(x, array, "cpu", array.dtype == "f4") for x in (minifw, torch))
            assert repr(ours).replace("minifw.", "torch.") == repr(theirs)
    finally:
        for library in (minifw, torch):
            library.set_printoptions(profile="default")


def test_exponents_can_be_forbidden():
    minifw.set_printoptions(sci_mode=False)
    try:
        assert repr(minifw.tensor([1e-6, 2000.5])) == "tensor([   0.0000, 2000.5000])"
    finally:
        minifw.set_printoptions(profile="default")


def test_the_device_is_named(cuda):
    assert repr(minifw.ones(2, device=cuda)) == "tensor([1., 1.], device='cuda:0')"
