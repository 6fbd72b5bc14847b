"""Any elementwise function as one generated kernel each way, and SwiGLU, whose backward is one.

Backward is itself a fusion group: of the function again, and of its ops' own gradient rules. So
under `create_graph` it has a gradient too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.layout import Layout
from minifw.core.op import OpRecord
from minifw.core.state import Mode, state
from minifw.core.tape import Gradients
from minifw.core.tensor_base import TensorBase, allocate
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.checks import check_floating
from minifw.ops.elementwise import FUSION_GROUP, Elementwise, floating, widen
from minifw.ops.expressions import Expression, ExpressionTracer, Unwritten, formula_of
from minifw.ops.unary import numpy_sigmoid
from minifw.ops.variadic import Variadic

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _fitted(grad: Tensor, layout: Layout) -> Tensor:
    """A gradient in its value's type. A broadcast is left for the engine to sum, at the inputs."""
    awaits_sum = grad.shape != layout.shape
    return grad.to(dtypes.promote_types(grad.dtype, layout.dtype) if awaits_sum else layout.dtype)


def _chain_rule(
    expression: Expression, grads: Gradients, needs: Sequence[bool], *inputs: Any
) -> Gradients:
    """The inputs' gradients, by elementwise ops alone. Each has the shape of the outputs."""
    values, layouts = expression.replay(inputs), expression.layouts
    totals = dict(zip(expression.outputs, grads, strict=True))
    for number in reversed(range(len(inputs), len(values))):
        operation, grad = expression.operations[number - len(inputs)], totals.get(number)
        if grad is None or not any(operation.tracked):
            continue
        record = OpRecord((), [layouts[source] for source in operation.sources])
        record.op = operation.op
        named = zip(operation.op.inputs, operation.operands(values), strict=True)
        record.saved = dict(named, out=values[number])
        parts = record.backward([grad], operation.tracked)
        for source, part in zip(operation.sources, parts, strict=True):
            if part is not None:
                part, earlier = _fitted(part, layouts[source]), totals.get(source)
                totals[source] = part if earlier is None else earlier + part
    return [totals.get(number) if need else None for number, need in enumerate(needs)]


class TracedGroup(Variadic):
    """An Expression, as one record on the tape."""

    def definition(self, *inputs: Any, expression: Expression) -> Any:
        values = expression.replay(inputs)
        return [values[output] for output in expression.outputs]

    def write_definition(
        self, inputs: Sequence[Any], outputs: Sequence[Any], settings: Mapping[str, Any]
    ) -> None:
        expression = settings["expression"]
        layouts = [x._layout for x in (*inputs, *outputs) if isinstance(x, TensorBase)]
        if expression.backend.can_fuse(layouts):
            targets = [output.data for output in outputs]
            FUSION_GROUP.apply(inputs, {"formula": formula_of(expression)}, targets)
        else:
            super().write_definition(inputs, outputs, settings)

    def gradients(
        self, grads: Gradients, rest: Sequence[Any], needs: Sequence[bool], expression: Expression
    ) -> Any:
        return fusion_group(functools.partial(_chain_rule, expression, grads, needs), *rest)


TRACED_GROUP = TracedGroup()


def _computed(tracer: ExpressionTracer, results: Sequence[Any]) -> list[Any]:
    """Real tensors for a traced function's results. Those of one shape share a kernel."""
    sources = list(map(tracer.source_of, results))
    groups: dict[Any, list[Any]] = {}
    for result, source in zip(results, sources, strict=True):
        if type(source) is Unwritten:
            groups.setdefault((source.backend, result.shape), []).append(result)
    real = {}
    for (backend, _), members in groups.items():
        layouts = {x._storage: x._layout for x in members}
        expression, inputs = tracer.expression(list(layouts))
        outputs = [allocate(backend, layout) for layout in layouts.values()]
        with Mode(grad_enabled=any(x.requires_grad for x in members)):
            TRACED_GROUP.apply(inputs, {"expression": expression}, outputs, tapes_out=True)
        made = dict(zip(layouts, outputs, strict=True))
        for x in members:
            real[id(x)] = made[x._storage] if x.requires_grad else made[x._storage].detach()
    return [real.get(id(result), result) for result in results]


def fusion_group(fn: Callable[..., Any], *inputs: Any) -> Any:
    """`fn(*inputs)` as one kernel, and one more in backward. Only the inputs are saved.

    `fn` does elementwise work, and returns a tensor, or a tuple or list of them. It runs at every
    call, so the numbers and tensors that it closes over are inputs too.
    """
    if not callable(fn):
        raise TypeError(
            f"fusion_group: the first argument must be a function, not {type(fn).__name__}."
        )
    if isinstance(state.tracer, ExpressionTracer):  # part of an enclosing group
        return fn(*inputs)
    tracer = ExpressionTracer()
    try:
        result = tracer.run(fn, inputs)
        is_several = type(result) in (tuple, list)
        results = result if is_several else [result]
        for each in results:
            if not isinstance(each, TensorBase | None):
                raise TypeError(
                    "fusion_group: fn must return a Tensor, or a plain tuple or list of them, "
                    f"but it returned a {type(each).__name__}."
                )
        computed = _computed(tracer, results)
    finally:
        tracer.close()
    return type(result)(computed) if is_several else computed[0]


class Swiglu(Elementwise):
    """Backward writes both gradients in one launch."""

    def __init__(self) -> None:
        def reference(gate: Any, up: Any) -> Any:
            return gate * numpy_sigmoid(gate) * up

        super().__init__("swiglu", reference, "silu(gate) * up", floating, "gate up")

    def gradients(self, grad: Tensor, gate: Tensor, up: Tensor, needs: Sequence[bool]) -> Any:
        silu = ACTIVATIONS["silu"]

        def both() -> Gradients:
            parts = silu.backward(widen(grad) * up, gate), grad * silu.forward(widen(gate))
            triples = zip(parts, (gate, up), needs, strict=True)
            return [_fitted(part, x._layout) if need else None for part, x, need in triples]

        return fusion_group(both)


SWIGLU = Swiglu()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, as one kernel each way. They broadcast, and may have any strides."""
    check_floating("swiglu", gate=gate, up=up)
    return SWIGLU(gate, up)
