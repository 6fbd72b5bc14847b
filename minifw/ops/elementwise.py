"""What all elementwise ops share: broadcasting, type promotion, and the form of a scalar function.

A scalar function is stated once, as a NumPy function and a C++ expression.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from minifw.core import dtypes, host
from minifw.core.backend import Signature
from minifw.core.dtypes import Array, dtype
from minifw.core.formula import Formula, Operand, Step
from minifw.core.layout import Layout, broadcast_shapes, common_order
from minifw.core.op import Op, Rule, describe
from minifw.core.tensor_base import TensorBase

if TYPE_CHECKING:
    from minifw._tensor import Tensor

TensorLike: TypeAlias = "Tensor | complex"
# From the described inputs to the type that each is converted to, and the result's type.
TypeRule: TypeAlias = Callable[[Sequence[Any]], tuple[Sequence[dtype], dtype]]


def common_dtype(inputs: Sequence[Any]) -> dtype:
    """0-d tensors, and then Python numbers, count only if they are of a higher category."""
    tiers = (
        [x.dtype for x in inputs if isinstance(x, Layout) and x.shape],
        [x.dtype for x in inputs if isinstance(x, Layout) and not x.shape],
        [dtypes.OF_NUMBER[x] for x in inputs if isinstance(x, type)],
    )
    candidates = [functools.reduce(dtypes.promote_types, tier) for tier in tiers if tier]
    highest = max(candidates, key=lambda element: element.category)
    if highest.is_complex:  # the first tier that has a precision decides it
        return dtypes.complex_of(next(x for x in candidates if x.is_differentiable))
    return highest


def _converted(inputs: Sequence[Any], element: dtype) -> list[dtype]:
    """A Python number or a 0-d tensor is not rounded to a half type on its way into arithmetic."""
    return [
        element if isinstance(x, Layout) and x.shape else dtypes.widened(element) for x in inputs
    ]


def promoted(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    element = common_dtype(inputs)
    return _converted(inputs, element), element


def numeric(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    if common_dtype(inputs) is dtypes.bool:
        raise TypeError("it does not take bool tensors. Use ~, ^, & or |, or cast with .long()")
    return promoted(inputs)


def floating(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    element = common_dtype(inputs)
    element = element if element.is_differentiable else dtypes.float32
    return _converted(inputs, element), element


def to_complex(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    element = common_dtype(inputs)
    return [element] * len(inputs), dtypes.complex_of(element)


def to_real(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    element = floating(inputs)[1]
    return [dtypes.complex_of(element)], dtypes.real_of(element)


def integral(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    if common_dtype(inputs).is_floating_point:
        raise TypeError("it takes bool and integer tensors only")
    return promoted(inputs)


def predicate(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    return [common_dtype(inputs)] * len(inputs), dtypes.bool


class Elementwise(Op):
    """One scalar function over broadcast inputs. Gradient rules come by input name."""

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any] | None,
        expression: str,
        types: TypeRule = promoted,
        inputs: str = "x",
        definition: Callable[..., Any] | None = None,
        takes_complex: bool = False,
        **rules: Callable[..., Any],
    ) -> None:
        super().__init__()
        self.name, self.kernel = name, "map"
        self.reference, self.definition = reference, definition
        self.expression, self.types, self.takes_complex = expression, types, takes_complex
        self.inputs = tuple(inputs.split())
        self.rules = {self.inputs.index(input): Rule(rule) for input, rule in rules.items()}

    def __call__(self, *inputs: Any, out: Tensor | None = None, **settings: Any) -> Tensor:
        targets = None if out is None else (out,)
        result: Tensor = self.apply(self.operands(inputs, out), settings, targets)[0]
        return result

    def operands(self, inputs: Sequence[Any], out: Tensor | None = None) -> Sequence[Any]:
        """Real numbers, and tensors on one device: a 0-d CPU tensor follows the others."""
        for value in inputs:
            if not (value._layout.shape if isinstance(value, TensorBase) else type(value) is float):
                return self._converted(inputs, out)
        return inputs

    def _converted(self, inputs: Sequence[Any], out: Tensor | None) -> Sequence[Any]:
        values = [as_operand(self.name, value) for value in inputs]
        tensors = [value for value in values if isinstance(value, TensorBase)]
        if len(tensors) < len(values) and complex in map(type, values):
            return self.operands(_with_complex_as_tensors(values, out))
        if len({tensor._storage.backend for tensor in tensors}) < 2:
            return values
        target = next(x.device for x in tensors if x.device.type != "cpu")
        return [x.to(target) if isinstance(x, TensorBase) and not x.ndim else x for x in values]

    def infer(self, *inputs: Any) -> Layout:
        tensors = [x for x in inputs if isinstance(x, Layout)]
        shape = broadcast_shapes(self.name, *(x.shape for x in tensors))
        try:
            element = self.types(inputs)[1]
        except TypeError as refusal:
            raise RuntimeError(f"{self.name}: {refusal}.") from None
        deciding = [x for x in tensors if x.shape == shape or len(x.moving_dims) > 1]
        if deciding and deciding[0].shape == shape and not deciding[0].is_expanded:
            return deciding[0].like(element)
        return Layout.dense(element, shape, common_order(shape, deciding))

    def step(self, inputs: Sequence[Any], sources: Sequence[int]) -> Step:
        elements, result = self.types(inputs)
        operands = tuple(map(Operand, self.inputs, sources, elements))
        return Step(self.expression, operands, result)

    def can_store(self, inputs: Sequence[Any], index: int, usual: Layout, layout: Layout) -> bool:
        if layout.dtype.is_complex is not usual.dtype.is_complex:
            return False
        # If storing the result already rounds it, as a cast's does, that must not be skipped.
        return layout.dtype is usual.dtype or self.types(inputs)[1] is usual.dtype

    def can_load(self, index: int, layout: Layout) -> bool:
        return True

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        count = len(signature.inputs)
        return {"formula": Formula((self.step(signature.inputs, range(count)),), (count,))}

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        reference = self.reference
        assert reference is not None
        elements, result = self.types(signature.inputs)
        conversions = [(element.numpy, dtypes.widened(element).numpy) for element in elements]
        exact = result is signature.outputs[0].dtype
        direct = exact and isinstance(reference, np.ufunc)

        def fill(inputs: list[Any], outputs: list[Array]) -> None:
            arrays = [
                np.asarray(value).astype(stored, copy=False).astype(wide, copy=False)
                for value, (stored, wide) in zip(inputs, conversions, strict=True)
            ]
            if direct:
                reference(*arrays, out=outputs[0], casting="unsafe")
            else:
                values = reference(*arrays)
                outputs[0][...] = values if exact else np.asarray(values).astype(result.numpy)

        return fill


def _with_complex_as_tensors(values: Sequence[Any], out: Tensor | None) -> list[Any]:
    """A kernel's argument holds one real number, so a complex one travels as a 0-d tensor."""
    tensors = [x for x in (out, *values) if isinstance(x, TensorBase)]
    if not tensors:
        raise TypeError("expected a Tensor beside a complex number.")
    element = common_dtype([complex, *map(describe, tensors)])
    backend = max(tensors, key=lambda x: x._layout.ndim)._storage.backend
    return [
        host.feed(backend, functools.partial(np.array, x, element.numpy))
        if type(x) is complex
        else x
        for x in values
    ]


def as_operand(op: str, value: Any) -> TensorLike:
    if type(value) is float or isinstance(value, TensorBase):
        return value  # type: ignore[return-value]
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise OverflowError(f"{op}: {value} does not fit in int64. Write it as a float.")
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, numbers.Complex):
        return complex(value)
    raise TypeError(f"{op}: expected a Tensor or a number, but got {type(value).__name__}.")


def check_keeps_imaginary_part(op: str, source: dtype, target: dtype) -> None:
    """This also stops every composite op that would take a complex tensor for an integer one."""
    if source.is_complex and not (target.is_complex or target is dtypes.bool):
        raise RuntimeError(
            f"{op}: {source} values would lose their imaginary part as {target}, in a cast or in "
            "an op that takes no complex tensors. Use .real, .abs() or view_as_real(tensor)."
        )


def check_representable(op: str, value: TensorLike, element: dtype) -> None:
    """A number that is to be stored must neither wrap around nor turn into an infinity."""
    if isinstance(value, TensorBase) or element is dtypes.bool:
        return
    if element.is_complex or isinstance(value, complex):
        check_keeps_imaginary_part(op, dtypes.complex128, element)
        fits = True
    elif element.is_floating_point:
        largest = float(np.nextafter(*np.array([math.inf, 0], element.numpy)))
        fits = abs(value) <= largest or not math.isfinite(value)
    else:
        limits = np.iinfo(element.numpy)
        fits = (limits.min or -limits.max) <= value <= limits.max  # as in PyTorch, -1 is 255
    if not fits:
        raise RuntimeError(f"{op}: {value} cannot be converted to {element} without overflow.")


def _unchanged(inputs: Sequence[Any]) -> tuple[Sequence[dtype], dtype]:
    (x,) = inputs
    element = {float: dtypes.float64}.get(x) or common_dtype(inputs)
    return [element], element


class Copy(Elementwise):
    """Every cast, clone and fill: `x` stored with another layout."""

    def __init__(self) -> None:
        super().__init__(
            "copy", lambda x: x, "x", _unchanged, takes_complex=True, x=lambda grad: grad
        )

    def infer(self, x: Any, *, layout: Layout) -> Layout:  # type: ignore[override]
        if isinstance(x, Layout):
            check_keeps_imaginary_part(self.name, x.dtype, layout.dtype)
        return layout

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        def fill(inputs: list[Any], outputs: list[Array]) -> None:
            np.copyto(outputs[0], np.asarray(inputs[0]), casting="unsafe")

        return fill


COPY = Copy()


class FusionGroup(Op):
    """Several elementwise ops as one kernel, for the compiler and for `F.fusion_group`."""

    takes_complex = True

    def __init__(self) -> None:
        super().__init__()
        self.kernel = "map"

    def can_store(self, inputs: Sequence[Any], index: int, usual: Layout, layout: Layout) -> bool:
        """The last step may be a cast, whose rounding is that of the store."""
        return layout.dtype is usual.dtype

    def can_load(self, index: int, layout: Layout) -> bool:
        return True


FUSION_GROUP = FusionGroup()


def widen(x: Tensor) -> Tensor:
    """`x` in the type that definitions compute in."""
    return x.to(dtypes.widened(x.dtype))
