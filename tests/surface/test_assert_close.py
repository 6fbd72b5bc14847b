"""`testing.assert_close` passes and fails where PyTorch's does."""

import math

import numpy as np
import pytest
import torch

import minifw

CASES = {
    "within float32's tolerance": lambda t: (t([1.0]), t([1.00001]), {}),
    "beyond it": lambda t: (t([1.0]), t([1.0001]), {}),
    "float64": lambda t: (t([1.0]).double(), t([1.00001]).double(), {}),
    "bfloat16": lambda t: (t([1.0]).bfloat16(), t([1.01]).bfloat16(), {}),
    "complex": lambda t: (t([1j]), t([1.1j]), {}),
    "large integers": lambda t: (t([2**60]), t([2**60 + 1]), {}),
    "bools": lambda t: (t([True]), t([False]), {}),
    "own tolerances": lambda t: (t([1.0]), t([1.1]), {"rtol": 0, "atol": 0.2}),
    "one tolerance": lambda t: (t([1.0]), t([1.0]), {"rtol": 0}),
    "NaN": lambda t: (t(math.nan), t(math.nan), {}),
    "equal NaN": lambda t: (t(math.nan), t(math.nan), {"equal_nan": True, "rtol": 0, "atol": 0}),
    "infinities": lambda t: (t([math.inf]), t([math.inf]), {}),
    "shapes": lambda t: (t([1.0]), t([1.0, 1.0]), {}),
    "dtypes": lambda t: (t([1.0]), t([1]), {}),
    "unchecked dtypes": lambda t: (t([1.0]).half(), t([1.0005]), {"check_dtype": False}),
    "strides": lambda t: (t([1, 1]), t([1]).expand(2), {"check_stride": True}),
    "containers": lambda t: ({"a": [t(1), None, 2]}, {"a": (t(1), None, 2)}, {}),
    "an int and a float": lambda t: (2, 2.0, {}),
    "keys": lambda t: ({"a": 1}, {"b": 1}, {}),
    "lengths": lambda t: ([1], [1, 1], {}),
    "numbers": lambda t: (1.0, 1.000001, {}),
    "arrays": lambda t: (np.ones(2), np.ones(2), {}),
    "a tensor and a number": lambda t: (t(1.0), 1.0, {}),
    "text": lambda t: ("a", "a", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_pytorchs(name):
    def verdict(library):
        *pair, options = CASES[name](library.tensor)
        try:
            return library.testing.assert_close(*pair, **options)
        except (AssertionError, TypeError, ValueError) as error:
            return type(error)

    assert verdict(minifw) is verdict(torch)


def test_the_message_names_the_place_and_both_values(device):
    found, wanted = (minifw.tensor([[1.0, x]], device=device) for x in (2.5, 3))
    with pytest.raises(AssertionError, match=r"\['y'\]\[0\].*1 of 2.*\(0, 1\): 2.5 instead of 3.0"):
        minifw.testing.assert_close({"y": [found]}, {"y": [wanted]})
    with pytest.raises(AssertionError, match=r"^step 3: The values"):
        minifw.testing.assert_close(found, wanted, msg=lambda text: f"step 3: {text}")
