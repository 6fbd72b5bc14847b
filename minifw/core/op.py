"""Op: one operation's meaning, and the one door through which eager, tape and compiler pass.

A subclass states

- `infer(*inputs, **settings)`: the output layouts, from layouts alone;
- `reference(*arrays, **settings)`, in NumPy, if it is a primitive, or else
  `definition(*tensors, **settings)`, in other ops, which runs when no kernel accepts the input;
- `grad_<input>(...)` for each differentiable input, or `gradients(...)` for all at once.

Inputs are tensors, Python numbers or None, and come by position. Settings come by keyword and
select the kernel, so a number that changes from call to call is an input.

A gradient rule asks for what it needs by parameter name: an input, an output, a setting, `grad`
(of the first output), `grads` (of all), `layouts` or `edges` (of the inputs), or `needs` (which
inputs want a gradient). Only the tensors named by the rules that will run stay alive.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Backend, Plan, Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.state import Mode, Observer, process, state
from minifw.core.storage import host_array
from minifw.core.tape import Edge, Gradients, Record, Saved
from minifw.core.tensor_base import TensorBase, allocate, wrap

if TYPE_CHECKING:
    from minifw._tensor import Tensor

CACHED_PLANS = 4096  # enough for a GPT's forward pass at each of 256 lengths
Settings = tuple[tuple[str, Any], ...]


class Rule:
    """A gradient function, and the names that it asks for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.names = tuple(inspect.signature(function).parameters)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self.function(*map(values.__getitem__, self.names))


def _only_into_given_outputs(op: Op, *inputs: Any, **settings: Any) -> Any:
    """The shape rule of an op that works in place, or that the compiler makes out of others."""
    raise TypeError(f"{op.name} must be given its outputs.")


class Op:
    infer: Callable[..., Any] = _only_into_given_outputs
    reference: Callable[..., Any] | None = None
    definition: Callable[..., Any] | None = None
    gradients: Callable[..., Any] | None = None

    outputs: tuple[str, ...] = ("out",)
    statistics: tuple[str, ...] = ()  # outputs that only serve backward, and have no gradient
    takes_complex = False  # whether its kernels and its gradients are right for complex inputs

    # On a GPU, a bad index only sets a flag. These keep its setters and readers in order.
    checks_indices = False
    heeds_bad_indices = False

    # What the compiler may assume of the op's kernels, so as to drop casts and copies beside it.
    reads_any_float: tuple[str, ...] = ()  # inputs that may arrive in a narrower float type
    reads_any_strides: tuple[str, ...] = ()  # inputs that may be slices of a larger tensor
    writes_any_float: tuple[str, ...] = ()  # outputs that may be stored in another float type
    writes_any_strides: tuple[str, ...] = ()  # outputs that may be slices of a larger tensor
    may_overwrite: str | None = None  # an input whose memory can take the output, if both match

    def __init__(self) -> None:
        self.name = re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()
        self.kernel = self.name
        parameters = inspect.signature(self.infer).parameters.values()
        self.inputs = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.joint_rule = None if self.gradients is None else Rule(self.gradients)
        self.rules = {
            index: Rule(getattr(self, f"grad_{name}"))
            for index, name in enumerate(self.inputs)
            if hasattr(self, f"grad_{name}")
        }

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Any, out: Tensor | None = None, **settings: Any) -> Tensor:
        """Apply the op and return its first output."""
        result: Tensor = self.apply(inputs, settings, None if out is None else (out,))[0]
        return result

    def all_outputs(self, *inputs: Any, **settings: Any) -> Sequence[Any]:
        return self.apply(inputs, settings)

    def apply(
        self,
        inputs: Sequence[Any],
        settings: Mapping[str, Any],
        out: Sequence[Any] | None = None,
        tapes_out: bool = False,
    ) -> Sequence[Any]:
        """Check, allocate, launch or record, and extend the tape.

        Writes to `out` are not taped, unless `tapes_out`: their history is then replaced.
        """
        given = inputs if out is None else (*inputs, *out)
        backend, described, arguments, aligned = self._read(given)
        edges = edges_of(inputs) if state.grad_enabled and (out is None or tapes_out) else None
        if edges and not (self.rules or self.joint_rule):
            if self.definition is not None:
                return self.define(inputs, settings)
            edges = None

        frozen = tuple(settings.items())
        if out is None:
            layouts, outputs = output_layouts(self, described, frozen), []
            for layout in layouts:
                outputs.append(output := layout and allocate(backend, layout))
                arguments.append(output._storage.pointer if layout else 0)
        else:
            described, layouts = described[: len(inputs)], described[len(inputs) :]
            outputs = list(out)
            for tensor in out:
                tensor._count_write()

        record = self.extend_tape(edges, described, inputs, outputs, settings) if edges else None
        if state.tracer is not None:
            state.tracer.record(self, inputs, outputs, settings, record)
            if state.tracer is None:  # it has just given up, and the tensors have got their memory
                self.run(backend, inputs, outputs, settings)
        elif plan := find_plan(self, backend, described, layouts, frozen, aligned):
            self._launch(backend, plan, described, arguments)
        else:
            self.run(backend, inputs, outputs, settings)
        return outputs

    def run(
        self,
        backend: Backend,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> None:
        """Compute `outputs` now. `apply` skips this where the op has a plan."""
        _, described, arguments, aligned = self._read((*inputs, *outputs))
        layouts = described[: len(inputs)], described[len(inputs) :]
        if plan := find_plan(self, backend, *layouts, tuple(settings.items()), aligned):
            self._launch(backend, plan, layouts[0], arguments)
        else:
            self.write_definition(inputs, outputs, settings)

    def _launch(
        self, backend: Backend, plan: Plan, inputs: Sequence[Any], arguments: list[Any]
    ) -> None:
        _owner, workspace = backend.allocate(plan.workspace) if plan.workspace else (None, 0)
        arguments.append(workspace)
        if process.observer is None:
            plan.launch(arguments)
        else:
            self.launch_observed(process.observer, backend, plan, inputs, arguments)

    def launch_observed(
        self,
        observer: Observer,
        backend: Backend,
        plan: Plan,
        inputs: Sequence[Any],
        arguments: Sequence[Any],
    ) -> None:
        """minifw's own kernels report themselves. A library's are one span."""
        with contextlib.ExitStack() as spans:
            spans.enter_context(observer.span("op", self.name, backend, inputs))
            if plan.library:
                spans.enter_context(observer.span("kernel", f"{plan.library} {self.name}", backend))
            plan.launch(arguments)

    def define(self, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Sequence[Any]:
        assert self.definition is not None
        with Mode(autocast={}):
            return _as_tuple(self.definition(*inputs, **settings))

    def write_definition(
        self, inputs: Sequence[Any], outputs: Sequence[Any], settings: Mapping[str, Any]
    ) -> None:
        """Fill `outputs` through other ops."""
        with Mode(grad_enabled=False):
            for output, result in zip(outputs, self.define(inputs, settings), strict=False):
                if output is not None and result is not None:
                    output.data.copy_(result)

    def can_store(self, inputs: Sequence[Any], index: int, usual: Layout, layout: Layout) -> bool:
        """Whether output `index` may be written with `layout` instead of its usual one."""
        name, element = self.outputs[min(index, len(self.outputs) - 1)], layout.dtype
        floats = element.is_floating_point and usual.dtype.is_floating_point
        if element is not usual.dtype and not (floats and name in self.writes_any_float):
            return False
        if layout.strides == usual.strides:
            return True
        return name in self.writes_any_strides and _has_aligned_rows(layout)

    def overwritable(self, count: int) -> Sequence[int]:
        """Which of `count` inputs the kernel can write an output of the same layout over."""
        return [self.inputs.index(self.may_overwrite)] if self.may_overwrite else []

    def can_load(self, index: int, layout: Layout) -> bool:
        """Whether input `index` may have these strides, whatever it had when the op was called."""
        is_free = index < len(self.inputs) and self.inputs[index] in self.reads_any_strides
        return is_free and _has_aligned_rows(layout)

    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        """What the kernel is told besides layouts."""
        return signature.settings

    def evaluate(self, signature: Signature) -> Callable[[list[Any], list[Array]], None]:
        """A function that fills output arrays from input arrays by the NumPy reference."""
        reference = self.reference
        assert reference is not None

        def fill(inputs: list[Any], outputs: list[Array]) -> None:
            results = reference(*map(_widen_array, inputs), **signature.settings)
            for output, result in zip(outputs, _as_tuple(results), strict=True):
                if output is not None:
                    output[...] = result

        return fill

    def extend_tape(
        self,
        edges: Sequence[Edge | None],
        layouts: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> Record | None:
        have_history = tuple([edge is not None for edge in edges])
        needs, saves_inputs, saves_outputs, statistics = _demands(self, have_history)
        if True not in needs:
            return None
        if self.joint_rule is None and len(self.rules) < len(edges):
            edges = [edge if need else None for edge, need in zip(edges, needs, strict=True)]
        record = OpRecord(edges, layouts, len(outputs))
        record.op = self
        saved = record.saved = {**settings}
        for name, index in saves_inputs:
            value = inputs[index]
            saved[name] = Saved(value) if isinstance(value, TensorBase) else value
        for name, index in saves_outputs:
            own = None if index in statistics else index
            saved[name] = None if outputs[index] is None else Saved(outputs[index], own)
        for index, output in enumerate(outputs):
            differentiable = output is not None and output._layout.dtype.is_differentiable
            if differentiable and index not in statistics:
                output._edge = (record, index)
        return record

    def _read(self, values: Sequence[Any]) -> tuple[Backend, tuple[Any, ...], list[Any], bool]:
        """The values' device, descriptions and arguments to a launch, and whether all are aligned.

        Every eager op pays for this, so it is one loop that seldom calls anything.
        """
        backend, low_bits = None, 0
        described: list[Any] = []
        arguments: list[Any] = []
        for value in values:
            if value is None:
                described.append(None)
                arguments.append(0)
            elif isinstance(value, TensorBase):
                storage = value._storage
                if storage.backend is not backend:
                    if backend is not None:
                        raise self._mixed_devices(values)
                    backend = storage.backend
                pointer = storage.pointer
                if value._offset or storage.owner is None:
                    pointer = value._pointer
                low_bits |= pointer
                described.append(value._layout)
                arguments.append(pointer)
            else:
                described.append(type(value))
                arguments.append(value)
        if backend is None:
            raise TypeError(f"{self.name}: expected a Tensor among its arguments.")
        return backend, tuple(described), arguments, low_bits % ALIGNMENT == 0

    def _mixed_devices(self, values: Sequence[Any]) -> RuntimeError:
        backends = {value._storage.backend for value in values if isinstance(value, TensorBase)}
        found = " and ".join(sorted(str(backend.device) for backend in backends))
        return RuntimeError(
            f"{self.name}: expected all tensors to be on the same device, but found {found}. "
            "Move one with .to(device)."
        )


class View(Op):
    """An op that launches nothing: `infer` gives each output's layout and its extra offset."""

    takes_complex = True

    def apply(
        self,
        inputs: Sequence[Any],
        settings: Mapping[str, Any],
        out: Sequence[Any] | None = None,
        tapes_out: bool = False,
    ) -> Sequence[Any]:
        (source,) = inputs
        edge = source._current_edge()
        base = source if source._base is None else source._base
        outputs = []
        for layout, shift in output_layouts(self, (source._layout,), tuple(settings.items())):
            view = wrap(source._storage, layout, source._offset + shift)
            view._base, view._base_edge = base, base._edge
            outputs.append(view)
        if edge is not None and state.grad_enabled:
            record = OpRecord((edge,), (source._layout,), len(outputs))
            record.op, record.saved = self, {**settings}  # a view's rule asks for no tensor
            for index, view in enumerate(outputs):
                view._edge = (record, index)
        return outputs


class OpRecord(Record):
    __slots__ = ("op",)
    op: Op

    def name(self) -> str:
        return self.op.name

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        values = self.unpack()
        values["grad"], values["grads"] = grads[0], grads
        values["layouts"], values["edges"], values["needs"] = self.layouts, self.edges, needs
        if self.op.joint_rule is not None:
            results = tuple(self.op.joint_rule(values))
            return results + (None,) * (len(needs) - len(results))
        if len(needs) == 1:  # every view, and most elementwise ops
            return [self.op.rules[0](values) if needs[0] else None]
        return [self.op.rules[index](values) if need else None for index, need in enumerate(needs)]

    def has_made(self, result: Tensor, grads: Gradients, results: Gradients) -> bool:
        """A rule keeps nothing, so its result is new unless it is what the rule was given."""
        storage, holders = result._storage, 0
        for x in (*grads, *results):
            holders += x is not None and x._storage is storage
        for value in (self.saved or {}).values():
            holders += type(value) is Saved and value.storage is storage
        return holders == 1


class Demands(NamedTuple):
    """What the rules that will run ask a record to keep, by name and position."""

    needs: tuple[bool, ...]  # per input: whether it has both history and a rule
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]
    statistics: list[int]


@functools.lru_cache(CACHED_PLANS)
def _demands(op: Op, have_history: tuple[bool, ...]) -> Demands:
    if op.joint_rule is not None:
        needs, rules = have_history, [op.joint_rule]
    else:
        needs = tuple(has and index in op.rules for index, has in enumerate(have_history))
        rules = [op.rules[index] for index, need in enumerate(needs) if need]
    names = {name for rule in rules for name in rule.names}
    return Demands(
        needs,
        [(name, index) for index, name in enumerate(op.inputs) if name in names],
        [(name, index) for index, name in enumerate(op.outputs) if name in names - {*op.inputs}],
        [op.outputs.index(name) for name in op.statistics],
    )


def describe(value: Any) -> Any:
    """What a plan may depend on: a tensor's layout, a number's type."""
    if isinstance(value, TensorBase):
        return value._layout
    return None if value is None else type(value)


def _has_aligned_rows(layout: Layout) -> bool:
    *outer, inner = layout.strides
    return inner == 1 and all(x and x * layout.dtype.itemsize % ALIGNMENT == 0 for x in outer)


def edges_of(inputs: Sequence[Any]) -> list[Edge | None] | None:
    """The history of each input, or None if none has any."""
    edges = [
        (x._edge if x._base is None else x._current_edge()) if isinstance(x, TensorBase) else None
        for x in inputs
    ]
    return edges if any(edges) else None


def _as_tuple(results: Any) -> Sequence[Any]:
    return results if type(results) in (tuple, list) else (results,)


def _widen_array(value: Any) -> Any:
    """NumPy sums 4096 bfloat16 ones to 256, so references never see a half type."""
    if isinstance(value, np.ndarray) and dtypes.from_numpy(value.dtype) in dtypes.HALVES:
        return value.astype(np.float32)
    return value


def _refuse_complex(op: Op, inputs: Sequence[Any]) -> None:
    """Only cached functions call this, so real tensors pay nothing for it."""
    found = next((x for x in inputs if isinstance(x, Layout) and x.dtype.is_complex), None)
    if found is not None and not op.takes_complex:
        raise RuntimeError(
            f"{op.name}: it does not take complex tensors, but got {found.dtype}. "
            "Apply it to .real, .imag, .abs() or view_as_real(tensor)."
        )


@functools.lru_cache(CACHED_PLANS)
def output_layouts(op: Op, inputs: tuple[Any, ...], settings: Settings = ()) -> tuple[Any, ...]:
    _refuse_complex(op, inputs)
    return tuple(_as_tuple(op.infer(*inputs, **dict(settings))))


@functools.lru_cache(CACHED_PLANS)
def find_plan(
    op: Op,
    backend: Backend,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    settings: Settings,
    aligned: bool,
) -> Plan | None:
    """The device's kernel, else the NumPy reference, else None: the definition must run."""
    _refuse_complex(op, inputs)
    if not backend.holds_values or all(layout is None or layout.numel == 0 for layout in outputs):
        return Plan(lambda arguments: None, kernels=0)
    signature = Signature(inputs, outputs, dict(settings), aligned)
    if planner := backend.planners.get(op.kernel):
        plan = planner(backend, signature._replace(settings=op.kernel_settings(signature)))
        if plan is not None:
            return plan
    if backend.runs_references and op.reference is not None:
        return reference_plan(op, signature)
    if op.definition is None:
        given = ", ".join(str(x.dtype) for x in inputs if isinstance(x, Layout))
        raise NotImplementedError(f"{op.name} is not implemented on {backend.device} for {given}.")
    return None


def change_numerics(**switches: Any) -> None:
    changed = process.numerics._replace(**switches)
    if changed != process.numerics:
        process.numerics = changed
        find_plan.cache_clear()


def reference_plan(op: Op, signature: Signature) -> Plan:
    fill = op.evaluate(signature)
    launch = functools.partial(_run_reference, fill, signature.inputs, signature.outputs)
    return Plan(launch, library="NumPy")


@np.errstate(all="ignore")  # log(0) and 1/0 are values, not events
def _run_reference(
    fill: Callable[[list[Any], list[Array]], None],
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...],
    arguments: Sequence[Any],
) -> None:
    values = [
        host_array(argument, kind) if type(kind) is Layout else kind and argument
        for argument, kind in zip(arguments, inputs + outputs, strict=False)
    ]
    fill(values[: len(inputs)], values[len(inputs) :])
