"""Following and redirecting the tape. Views leave no node in the graph, but do leave records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minifw._tensor import Tensor
from minifw.core.layout import Layout
from minifw.core.op import OpRecord, View
from minifw.core.tape import Edge, Record


class PassThrough(View):
    def infer(self, x: Layout) -> Any:
        return [(x, 0)]

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad


PASS_THROUGH = PassThrough()


def pass_through(record: OpRecord, edge: Edge | None, output: Layout) -> None:
    """Make `record` hand its gradient to `edge` unchanged."""
    record.op, record.edges, record.layouts, record.saved = PASS_THROUGH, [edge], [output], {}


def records_behind(edges: Sequence[Edge], first_sequence: int) -> list[Record]:
    """The records that the trace made and that `edges` reach."""
    found: dict[Record, None] = {}
    unvisited = [record for record, _ in edges]
    while unvisited:
        record = unvisited.pop()
        if record.sequence >= first_sequence and record not in found:
            found[record] = None
            unvisited += (edge[0] for edge in record.edges if edge is not None)
    return list(found)


def exits_of(records: Sequence[Record], first_sequence: int) -> dict[Edge, Layout]:
    """Where the records end: at weights, at arguments, and at other history from outside."""
    return {
        edge: layout
        for record in records
        for edge, layout in zip(record.edges, record.layouts, strict=True)
        if edge is not None and edge[0].sequence < first_sequence
    }


class Ancestor(NamedTuple):
    edge: Edge | None
    layout: Layout


def ancestors(edge: Edge | None, layout: Layout, first_sequence: int) -> Iterator[Ancestor]:
    """A tensor, what it is a view of, and so on, as far as the trace made those views."""
    yield Ancestor(edge, layout)
    while edge and isinstance(record := edge[0], OpRecord) and isinstance(record.op, View):
        if record.sequence < first_sequence:
            return
        edge = record.edges[0]
        yield Ancestor(edge, record.layouts[0])
