"""Quantisation and utility ops at realistic sizes.

`CASES[name](framework, device)` builds the inputs under `minifw` or `torch`. It returns a function
that runs the op forward, or None where that framework lacks the op.
"""

import functools
import operator

import numpy as np

FEATURES, WEIGHTS = (32, 64, 128, 128), (8192, 4096)
PARAMETERS = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072)] * 12


def _find(framework, name):
    """PyTorch keeps the ops that it shares at its root."""
    if framework.__name__ == "minifw":
        return operator.attrgetter(name)(framework)
    return getattr(framework, name.partition(".")[2], None)


def case(name, *arguments):
    """Arrays are made by `normal`, `uniform` or `integers`. Other arguments go as they are."""

    def build(framework, device):
        function, random = _find(framework, name), np.random.default_rng(0)

        def real(x):
            if isinstance(x, list):
                return list(map(real, x))
            if isinstance(x, np.dtype):
                return getattr(framework, x.name)
            is_array = isinstance(x, functools.partial)
            return framework.tensor(x(random), device=device) if is_array else x

        return function and functools.partial(function, *map(real, arguments))

    return build


def normal(shape):
    return functools.partial(np.random.Generator.standard_normal, size=shape, dtype="float32")


def uniform(shape, low, high):
    return functools.partial(lambda random: random.uniform(low, high, shape).astype("float32"))


def integers(shape, size, dtype="int32"):
    draw = np.random.Generator.integers
    return functools.partial(draw, low=-size, high=size, size=shape, dtype=dtype)


INT8, RANGE, CHANNELS, ROWS = np.dtype("int8"), (-128, 127), (64, 1, 1), WEIGHTS[:1]
BYTES, SUMS = integers(FEATURES, 128, "int8"), integers(FEATURES, 2**20)
CASES = {
    "fake_quantize per tensor": case(
        "quant.fake_quantize_per_tensor_affine", normal(FEATURES), 0.02, 0, *RANGE
    ),
    "fake_quantize per channel": case(
        "quant.fake_quantize_per_channel_affine",
        normal(WEIGHTS),
        uniform(ROWS, 0.01, 0.03),
        integers(ROWS, 8),
        0,
        *RANGE,
    ),
    "tqt": case("quant.tqt", normal(FEATURES), uniform((1,), -6, -5), *RANGE),
    "lsq": case("quant.lsq", normal(WEIGHTS), uniform((*ROWS, 1), 0.01, 0.03), *RANGE),
    "elemwise": case(
        "quant.elemwise", operator.add, [BYTES, BYTES], [0.02, 0.03], [0, 3], 0.05, 0, INT8
    ),
    "mul_add": case("quant.mul_add", SUMS, uniform(CHANNELS, 0, 1e-4), normal(CHANNELS), INT8),
    "round_shift": case("quant.round_shift", SUMS, 13, INT8),
    "rmulh": case("quant.rmulh", SUMS, SUMS),
    "requantize": case(
        "quant.requantize", SUMS, integers(CHANNELS, 999), integers(CHANNELS, 2**31), 12, *RANGE
    ),
    "add_update_": case("utils.add_update_", normal(WEIGHTS), normal(WEIGHTS), 0.9, 0.1),
    "relayout": case("utils.relayout", normal(FEATURES), "NCHW", "NCHW32"),
    "pack_params": case("utils.pack_params", list(map(normal, PARAMETERS)), 64),
    "check_non_finite": case("utils.check_non_finite", list(map(normal, PARAMETERS)), -1.0),
    "checksum": case("utils.checksum", normal(WEIGHTS)),
    "max_tensor_diff": case("utils.max_tensor_diff", normal(WEIGHTS), normal(WEIGHTS)),
}
