"""The rarer scalar functions in the kernels of each device, far into their tails."""

import numpy as np
import pytest
from scipy import special

import minifw
from minifw.kernels.cpu.accepting import SMALLEST_MAP
from tests.oracle import make, values


def test_inverse_error_functions_are_accurate_everywhere(device):
    count = SMALLEST_MAP if device == "cpu" else 200  # the CPU leaves less to SciPy
    x = np.hstack([np.geomspace(1e-307, 1, count), np.linspace(0, 2, count), -1, 3, np.nan])
    found = values(minifw.special.erfcinv(make(minifw, x, device)))
    np.testing.assert_allclose(found, special.erfcinv(x), rtol=1e-12)
    x = np.hstack([x, x - 1])
    np.testing.assert_allclose(values(make(minifw, x, device).erfinv()), special.erfinv(x), 1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, at the special values
def test_the_cpu_kernels_agree_with_numpy():
    def several(x, y, n):
        return x.asin(), x.acos(), x.erfc(), x.fmod(y), x.atan2(y), x.logaddexp(y), n << n, -n >> n

    x, y = np.random.default_rng(0).uniform(-1.1, 1.1, (2, SMALLEST_MAP)).astype(np.float32)
    x[:4], y[:4] = [np.inf, -np.inf, np.nan, 0], [np.inf, -np.inf, 1, 0]
    n = np.arange(SMALLEST_MAP, dtype=np.int32) % 50 - 5
    expected = np.arcsin(x), np.arccos(x), special.erfc(x), np.fmod(x, y), np.arctan2(x, y)
    expected += np.logaddexp(x, y), n << n, -n >> n
    found = minifw.compile(several)(*map(minifw.tensor, (x, y, n)))  # fused, so few builds
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(values(ours), theirs, rtol=2e-6, atol=5e-7)
