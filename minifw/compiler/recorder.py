"""Turning a trace that has no obstacle into a Recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from minifw.compiler.backward import History
from minifw.compiler.guards import Guard, Guards, entry_of
from minifw.compiler.places import Slot
from minifw.compiler.program import Program
from minifw.compiler.recording import (
    UNCHANGED,
    Argument,
    GradUse,
    Made,
    Outputs,
    Recording,
    kind_of_grad,
)
from minifw.compiler.tracer import Tracer
from minifw.compiler.tracing import Trace
from minifw.core.backend import backend_for
from minifw.core.tape import Leaf

LARGEST_COPIED_RESULT = 128 << 20  # bytes: nobody collects many that are larger


def record(trace: Trace, compile_backward: Callable[..., Any]) -> Recording:
    """Optimise the graph, and put Python's state back as it was before the call."""
    tracer, graph = trace.tracer, trace.tracer.graph
    outputs, guards = _outputs(trace), _guards(trace)
    for guard in trace.assigned:
        guard.holder[guard.key] = guard.expected
    graph.results.update(trace.place_of(x).slot for x in trace.made + trace.grads_at_exit())

    tracer.passes.run_patterns(tracer)
    edges, argument_edges = trace.edges(), [disguise.edge for disguise in trace.disguises]
    if edges:
        tracer.passes.merge_saved_repeats(tracer)
    history = History(trace, edges, compile_backward) if edges else None
    saved = history.slots if history else set()
    guards += history.guards if history else ()
    graph.results.update(saved)
    grads = _grad_uses(trace, guards, saved)
    _optimise(tracer)

    arguments = {
        disguise.slot: number
        for number, disguise in enumerate(trace.disguises)
        if trace.is_touched(disguise.slot) or disguise.slot in graph.results
    }
    backend = tracer.backend or backend_for("cpu")
    program = Program(graph, backend, arguments, tracer.feeds_for_replay())
    leaves = tracer.differentiated.union(tracer.grads) - {x.leaf for x in trace.disguises}
    reached = {tensor._edge for tensor in trace.before.tensors}
    _let_go(trace, grads)
    return Recording(
        key=trace.arguments.key,
        held=trace.arguments.objects,
        guards=Guards(guards + tracer.constants.guards),
        report=tracer.passes.report,
        program=program,
        arguments=arguments,
        counted=tracer.counted,
        grads=grads,
        leaves=leaves,
        shared_edges={number: x for number, x in enumerate(argument_edges) if x and x in reached},
        outputs=outputs,
        history=history,
        largest_copied=0 if tracer.owns_history else LARGEST_COPIED_RESULT,
    )


def _optimise(tracer: Tracer) -> None:
    counts = {slot: slot.writes.watched for slot in list(tracer.slots.values())}
    tracer.passes.run_late(tracer)
    for slot, count in counts.items():  # expanding a definition writes nothing new
        slot.writes.watched = count


def _outputs(trace: Trace) -> Outputs:
    made = {id(tensor): index for index, tensor in enumerate(trace.made)}

    def source(value: Any) -> Any:
        if id(value) in made:
            return Made(made[id(value)])
        return value if trace.is_constant(value) else Argument(trace.argument_numbers[id(value)])

    return Outputs(
        made=list(map(trace.place_of, trace.made)),
        bases={made[id(x)]: made[id(x._base)] for x in trace.made if id(x._base) in made},
        sources=list(map(source, trace.outputs)),
        structure=trace.structure,
        assigned=[(guard.holder, guard.key) for guard in trace.assigned],
    )


def _layout_in(mapping: dict[Any, Any], key: Any) -> Any:
    return getattr(mapping.get(key), "_layout", None)


def _guards(trace: Trace) -> list[Guard]:
    """Of a tensor that the step replaces, only the layout is guarded."""
    replaced = {(id(guard.holder), guard.key) for guard in trace.assigned}
    new = [guard.holder[guard.key] for guard in trace.assigned]
    parts_of_new = {id(part) for x in new for part in (x, x._leaf, vars(x))}
    parts_of_new.update(id(x._base) for x in new if not trace.is_constant(x._base))
    guards = [
        guard
        for guard in trace.after.guards_for_replay()
        if id(guard.holder) not in parts_of_new
        and not (guard.read is entry_of and (id(guard.holder), guard.key) in replaced)
    ]
    guards += (x._replace(read=_layout_in, expected=x.expected._layout) for x in trace.assigned)
    return guards


def _grad_storage(leaf: Leaf, _: None) -> Any:
    return leaf.stored_grad is not None and leaf.stored_grad._storage


def _grad_uses(trace: Trace, guards: list[Guard], saved: Collection[Slot]) -> list[GradUse]:
    """Also puts each `.grad` back, and guards those that must stay in the same memory."""
    tracer = trace.tracer
    numbers = {disguise.leaf: number for number, disguise in enumerate(trace.disguises)}
    holders = Counter(x._storage for x in trace.after.tensors + trace.grads_at_entry())
    uses = []
    for leaf, (entry, is_read) in tracer.grads.items():
        slot = None
        if is_read and entry is not None:
            # A gradient that nothing else reaches may be in new memory at each call.
            slot = tracer.slots.get(entry._storage)
            if holders[entry._storage] > 1 or slot in saved:
                slot = None
                guards.append(Guard(_grad_storage, leaf, None, entry._storage, "a .grad"))
        is_unchanged = is_read and leaf.stored_grad is entry
        result = UNCHANGED if is_unchanged else trace.place_of(leaf.stored_grad)
        expected = kind_of_grad(entry) if is_read else UNCHANGED
        uses.append(GradUse(numbers.get(leaf, leaf), expected, slot, result))
        leaf.held = entry
    return uses


def _let_go(trace: Trace, grads: list[GradUse]) -> None:
    """A recording must not keep this call's arguments or old gradients alive."""
    for use in grads:
        if use.slot is not None:
            use.slot.storage = None
    for disguise in trace.disguises:
        disguise.let_go()
    trace.tracer.grads.clear()
    trace.tracer.differentiated.clear()
