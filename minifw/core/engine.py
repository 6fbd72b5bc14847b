"""Backward: run the tape's records from the latest to the earliest, freeing them on the way."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from minifw.core.layout import Layout
from minifw.core.state import Mode, state
from minifw.core.tape import Accumulation, Edge, Gradients, Leaf, Record

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _count_consumers(roots: Iterable[Edge], stop: Collection[Record]) -> dict[Record, int]:
    """Every record that the roots reach, with the number of edges that lead to it."""
    counts = {record: 0 for record, _ in roots}
    unvisited = list(counts)
    while unvisited:
        record = unvisited.pop()
        for edge in () if record in stop else record.edges:
            if edge is None:
                continue
            if (earlier := edge[0]) in counts:
                counts[earlier] += 1
            else:
                counts[earlier] = 1
                unvisited.append(earlier)
    return counts


def _leading_to(targets: Collection[Edge], records: Iterable[Record]) -> set[Record]:
    """The records whose backward contributes to a target."""
    consumers: dict[Record, list[Record]] = {}
    unvisited = []
    for record in records:
        for edge in filter(None, record.edges):
            consumers.setdefault(edge[0], []).append(record)
            if edge in targets:
                unvisited.append(record)
    found: set[Record] = set()
    while unvisited:
        record = unvisited.pop()
        if record not in found:
            found.add(record)
            unvisited += consumers.get(record, ())
    return found


def _survey(
    roots: Iterable[Edge], targets: Collection[Edge] | None, stop: Collection[Record]
) -> tuple[dict[Record, int], set[Record]]:
    """How many gradients each record waits for, and the records that are worth running."""
    waiting = _count_consumers(roots, stop)
    runnable = waiting.keys() - stop
    return waiting, runnable if targets is None else _leading_to(targets, runnable)


def _queued(record: Record) -> tuple[bool, int, Record]:
    """Latest first, but leaves before all, so that their gradients do not wait in memory."""
    return bool(record.edges), -record.sequence, record


def _fit(grad: Tensor, layout: Layout) -> Tensor:
    """Undo broadcasting and promotion, once, so that no gradient rule has to."""
    if grad._layout.shape != layout.shape:
        grad = grad.sum_to_size(layout.shape)
    if grad._layout.dtype is layout.dtype:
        return grad
    if grad._layout.dtype.is_complex:
        return (grad if layout.dtype.is_complex else grad.real).to(layout.dtype)
    return grad._copied_as(grad._layout.like(layout.dtype))


def _apply_hooks(record: Record, grads: list[Tensor | None]) -> None:
    for output, hook in record.hooks:
        record.check_whole(output)
        grad = grads[output]
        if grad is not None and (changed := hook(grad)) is not None:
            if (changed.shape, changed.dtype) != (grad.shape, grad.dtype):
                raise RuntimeError(
                    f"a hook turned a gradient of {grad.shape}, {grad.dtype} "
                    f"into one of {changed.shape}, {changed.dtype}."
                )
            grads[output] = changed


def _checked_backward(record: Record, grads: Gradients, needs: Sequence[bool]) -> Gradients:
    """`record.backward`, under `detect_anomaly`."""
    where = (
        f"Its forward ran at:\n{record.origin}"
        if record.origin
        else "To see where its forward ran, run that under detect_anomaly too."
    )
    try:
        results = record.backward(grads, needs)
    except Exception as error:
        error.add_note(f"This was in the backward of {record.name()}. {where}")
        raise
    for index, (result, need) in enumerate(zip(results, needs, strict=True)):
        if need and result is not None and result.detach().isnan().any():
            raise RuntimeError(
                f"the backward of {record.name()} returned nan for input {index}. {where}"
            )
    return results


def run_backward(
    roots: Sequence[tuple[Edge, Tensor]],
    targets: Collection[Edge] | None = None,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    stop: Collection[Record] = (),
) -> dict[Edge, Tensor]:
    """Send each root's gradient back. Return those of `targets`, or else add to every `.grad`.

    Records in `stop` are treated as the start of history: neither they nor their hooks run.
    """
    edges = [edge for edge, _ in roots]
    waiting, useful = _survey(edges, targets, stop)
    if state.tracer is not None:
        watched = {record for record, _ in targets or ()}
        state.tracer.before_backward(useful, watched | useful if retain_graph else watched)
        waiting, useful = _survey(edges, targets, stop)  # the tape may have been rewritten
    pending: dict[Record, list[Tensor | None]] = {}
    found: dict[Edge, Tensor] = {}
    private: set[Record] = set()  # leaves whose pending gradient nothing else holds
    may_hand_over = state.tracer is None and not create_graph
    checks = state.detects_anomalies
    accumulation = Accumulation()

    def send(edge: Edge, grad: Tensor) -> None:
        record, output = edge
        if record in pending:
            grads = pending[record]
            earlier = grads[output]
            grads[output] = grad if earlier is None else earlier + grad
        else:
            grads = pending[record] = [None] * record.output_count
            grads[output] = grad

    def collect(record: Record, grads: Gradients, targets: Collection[Edge]) -> None:
        for output, grad in enumerate(grads):
            if (record, output) in targets:
                record.check_whole(output)
                if grad is not None:
                    found[record, output] = grad

    def run(record: Record, grads: list[Tensor | None]) -> None:
        if record.hooks and record not in stop:
            _apply_hooks(record, grads)
        if targets is not None:
            collect(record, grads, targets)
            needs = [x is not None and (x[0] in useful or x in targets) for x in record.edges]
        elif isinstance(record, Leaf):
            if grads[0] is not None and record.accumulates:
                accumulation.add(record, grads[0], record in private and not record.hooks)
            return
        else:
            needs = [x is not None for x in record.edges]
        if record in stop or True not in needs:
            return
        results = (_checked_backward if checks else type(record).backward)(record, grads, needs)
        for index, edge in enumerate(record.edges):
            if edge is not None and needs[index] and (result := results[index]) is not None:
                layout = record.layouts[index]
                grad = result if result._layout is layout else _fit(result, layout)
                if may_hand_over and type(edge[0]) is Leaf:
                    is_new = edge[0] in pending or grad._storage is not result._storage
                    if is_new or record.has_made(result, grads, results):
                        private.add(edge[0])
                send(edge, grad)
        if not retain_graph:
            record.release()

    with Mode(grad_enabled=create_graph, autocast={}):
        for edge, grad in roots:
            send(edge, grad)
        ready = [_queued(record) for record, count in waiting.items() if count == 0]
        heapq.heapify(ready)
        while ready:
            record = heapq.heappop(ready)[-1]
            if record in pending:
                run(record, pending.pop(record))
            for source in () if record in stop else record.edges:
                if source is not None:
                    left = waiting[source[0]] = waiting[source[0]] - 1
                    if left == 0:
                        heapq.heappush(ready, _queued(source[0]))
        accumulation.finish()
    return found
