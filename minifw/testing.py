"""Assertions for users' tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.missing import module_getattr
from minifw.ops.creation import tensor

__all__ = ["assert_close"]
__getattr__ = module_getattr(__name__)

_TOLERANCES = {  # relative and absolute
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}
_NUMBERS = int, float, complex, np.number, np.bool_


def _pairs(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[Tensor, Tensor, str]]:
    """The corresponding tensors in two nested containers, and where they are."""

    def both(*kinds: type) -> bool:
        return all(isinstance(x, kinds) and not isinstance(x, str) for x in (actual, expected))

    if both(Mapping) or both(Sequence):
        keys = [list(x if both(Mapping) else range(len(x))) for x in (actual, expected)]
        if unmatched := set(keys[0]) ^ set(keys[1]):
            raise AssertionError(f"The containers{path} do not match: only one has {unmatched}.")
        for key in keys[0]:
            yield from _pairs(actual[key], expected[key], f"{path or ' at '}[{key!r}]")
    elif both(Tensor):
        yield actual.detach(), expected.detach(), path
    elif both(np.ndarray) or both(*_NUMBERS):
        first, second = (tensor(np.array(x), device="cpu") for x in (actual, expected))
        yield first, second, path
    elif not both(type(None)):
        raise TypeError(
            f"assert_close: cannot compare {type(actual).__name__} with "
            f"{type(expected).__name__}{path}."
        )


def _mismatch(
    actual: Tensor, expected: Tensor, rtol: float | None, atol: float | None, equal_nan: bool
) -> str | None:
    if rtol is None or atol is None:
        usual = (_TOLERANCES.get(dtypes.real_of(x.dtype), (0, 0)) for x in (actual, expected))
        rtol, atol = map(max, *usual)
    element = dtypes.promote_types(actual.dtype, expected.dtype)
    found, wanted = (x.cpu().to(element) for x in (actual, expected))
    is_close = found.isclose(wanted, rtol, atol, equal_nan) if rtol or atol else found == wanted
    is_wrong = ~(is_close | (found.isnan() & wanted.isnan() & equal_nan))
    if not is_wrong.any():
        return None
    wide = dtypes.promote_types(element, dtypes.float64)
    distances = (found.to(wide) - wanted.to(wide)).abs().where(is_wrong, -1)
    worst = tuple(map(int, np.unravel_index(int(distances.argmax()), found.shape)))
    return (
        f"{int(is_wrong.sum())} of {found.numel()} elements differ by more than rtol={rtol} and "
        f"atol={atol} allow. The largest difference is at index {worst}: {found[worst].item()} "
        f"instead of {wanted[worst].item()}."
    )


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` throughout.

    It takes tensors, arrays, numbers, and lists and dicts of them. The default tolerances depend on
    the dtype, and are PyTorch's. `msg` replaces the message, or is a function that rewrites it.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither.")
    checks = {"shape": True, "device": check_device, "dtype": check_dtype, "stride": check_stride}
    for found, wanted, path in _pairs(actual, expected):
        facts = ((x.shape, x.device, x.dtype, x.stride()) for x in (found, wanted))
        faults = [
            f"The {name} is {first} instead of {second}."
            for name, first, second in zip(checks, *facts, strict=True)
            if checks[name] and first != second
        ]
        if fault := " ".join(faults) or _mismatch(found, wanted, rtol, atol, equal_nan):
            message = f"The values{path} are not close. {fault}"
            raise AssertionError(msg(message) if callable(msg) else msg or message)
