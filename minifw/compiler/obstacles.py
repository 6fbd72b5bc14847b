"""Judging a trace: the reasons why a replay could not stand in for the next call."""

from __future__ import annotations

import gc
import itertools
from collections import Counter
from collections.abc import Iterator

from minifw._tensor import Tensor
from minifw.compiler.arguments import has_attributes
from minifw.compiler.backward import is_spent, python_state_of
from minifw.compiler.guards import Guard, size_of
from minifw.compiler.passes.history import records_behind
from minifw.compiler.places import Origin
from minifw.compiler.reach import Reach
from minifw.compiler.tracing import Trace
from minifw.core.generator import default_generator
from minifw.core.storage import Storage, overlap_unseen
from minifw.core.tape import Leaf


def find_obstacle(trace: Trace) -> str | None:
    if trace.tracer.interruption is not None:
        return trace.tracer.interruption
    checks = _in_arguments, _in_python_state, _in_inputs, _in_results, _in_history, _in_escapes
    return next((obstacle for check in checks for obstacle in check(trace)), None)


def storages_to_pin(trace: Trace) -> Iterator[Storage]:
    """Those of the arguments for which a copy cannot stand in."""
    tracer, writers = trace.tracer, trace.tracer.graph.writers
    counts = Counter(disguise.tensor._storage for disguise in trace.disguises)
    reached = {*trace.before.objects, *map(id, trace.grads_at_entry())}
    for disguise in trace.disguises:
        storage, slot = disguise.tensor._storage, disguise.slot
        twin = tracer.slots.get(storage)  # the same memory, reached another way
        is_shared = counts[storage] > 1 or trace.is_touched(twin)
        conflicts = (is_shared and writers[slot]) or (twin and writers[twin])
        if conflicts or id(disguise.tensor) in reached or slot in tracer.pinned:
            yield storage


def _in_arguments(trace: Trace) -> Iterator[str]:
    if trace.arguments.were_restructured():
        yield "it changes a list, dict or dataclass among its arguments"
    if any(disguise.was_changed for disguise in trace.disguises):
        yield "it changes an argument's history, hooks, attributes or `.data`"
    for _ in storages_to_pin(trace):
        yield "an argument shares memory with another tensor that the step uses"
    real = {slot: slot.storage for slot in list(trace.tracer.slots.values()) if slot.storage}
    real.update((disguise.slot, disguise.tensor._storage) for disguise in trace.disguises)
    written = [storage for slot, storage in real.items() if trace.tracer.graph.writers[slot]]
    if overlap_unseen(written, real.values()):
        yield "it writes to memory that two of its tensors share through NumPy"


def _in_python_state(trace: Trace) -> Iterator[str]:
    yield from (f"it can reach {thing}" for thing in trace.after.unguardable.values())
    for guard in trace.before.random_sources:
        if not guard.holds():
            yield f"it draws random numbers from {guard.path}"
    if trace.changes_modes:
        yield "it leaves grad mode, autocast or a switch changed"

    def is_driven(guard: Guard) -> bool:
        return type(guard.key) is str and (id(guard.holder), guard.key) in trace.tracer.driven

    for guard in filter(is_driven, trace.after.guards_for_replay()):
        yield f"it steps a scheduler, and depends on {guard.path}"
    assigned = set(map(id, trace.assigned))
    for guard in itertools.filterfalse(is_driven, trace.before.guards):
        if id(guard) in assigned:
            if guard.expected._storage in trace.tracer.slots:
                yield f"it uses {guard.path} and then replaces it; write to it with copy_"
        elif not (guard.holds() or (guard.read is size_of and trace.after.may_grow(guard.holder))):
            yield f"it changes {guard.path}"
    if trace.tracer.has_changed_feeds():
        yield "it changes an optimizer's settings"


def _in_inputs(trace: Trace) -> Iterator[str]:
    """A replay uses the same generators and outside tensors again, so each needs a guard."""
    tracer = trace.tracer
    for generator in tracer.draws:
        if generator is not default_generator and id(generator) not in trace.before.objects:
            yield "it makes a Generator"
    if tracer.owns_history:  # it also reads what that history saved
        return
    known = {tensor._storage for tensor in trace.after.tensors + trace.grads_at_entry()}
    for storage, slot in list(tracer.slots.items()):
        if slot.origin is Origin.OUTSIDE and storage not in known:
            yield "it uses a tensor that cannot be reached from its closure, globals or arguments"


def _in_results(trace: Trace) -> Iterator[str]:
    for value in trace.outputs:
        if not (trace.is_constant(value) or type(value) is Tensor):
            yield f"it returns a {type(value).__name__}"
    if any(map(has_attributes, trace.made)):
        yield "it returns a tensor with attributes"
    if any(grad.requires_grad for grad in trace.grads_at_exit()):
        yield "it leaves a .grad that has history"


def _in_history(trace: Trace) -> Iterator[str]:
    """What a backward pass that the caller starts could not repeat."""
    start = trace.tracer.first_sequence
    for index, edge in trace.edges().items():
        if trace.tracer.slot_of(trace.made[index]._storage).origin is not Origin.STEP:
            yield "it returns a differentiable view of a tensor that it did not make"
        if is_spent(edge, start):
            continue
        records = records_behind([edge], start)
        if any(record.hooks or isinstance(record, Leaf) for record in records):
            yield "the history of its result has a hook or a new leaf"
        kept = Reach(python_state_of(records))
        if not all(map(trace.is_constant, kept.tensors)):
            yield "a Function keeps a tensor on ctx instead of calling save_for_backward"
        for key in kept.unguardable.keys() - trace.before.unguardable.keys():
            yield f"its backward can reach {kept.unguardable[key]}"


def _in_escapes(trace: Trace) -> Iterator[str]:
    """Any other tensor of the trace that is still alive was stored where no replay can go."""
    tracer = trace.tracer
    records = records_behind(list(trace.edges().values()), tracer.first_sequence)
    explained = {tensor._storage for tensor in trace.made + trace.grads_at_exit()}
    explained.update(saved.storage for record in records for saved in record.saved_tensors())
    # The history also holds the leaves that the step made, as a gradient penalty does.
    hidden = {x for x in records if isinstance(x, Leaf)} - {x._leaf for x in trace.made}
    explained.update(x.stored_grad._storage for x in hidden if x.stored_grad is not None)

    def any_escaped() -> bool:
        return any(x.owner is None and x not in explained for x in list(tracer.slots))

    if any_escaped():
        gc.collect()
        if any_escaped():
            yield "it keeps a tensor somewhere other than in its result, a .grad or an attribute"
