"""Following and redirecting the tape. Views leave no node in the graph, but do leave records."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from minifw._tensor import Tensor
from minifw.core.layout import Layout
from minifw.core.op import OpRecord, View
from minifw.core.tape import Edge


class PassThrough(View):
    def infer(self, x: Layout) -> Any:
        return [(x, 0)]

    def grad_x(self, grad: Tensor) -> Tensor:
        return grad


PASS_THROUGH = PassThrough()


def pass_through(record: OpRecord, edge: Edge | None, output: Layout) -> None:
    """Make `record` hand its gradient to `edge` unchanged."""
    record.op, record.edges, record.layouts, record.saved = PASS_THROUGH, [edge], [output], {}


class Ancestor(NamedTuple):
    edge: Edge | None
    layout: Layout


def ancestors(edge: Edge | None, layout: Layout) -> Iterator[Ancestor]:
    """A tensor, what it is a view of, and so on."""
    yield Ancestor(edge, layout)
    while edge and isinstance(record := edge[0], OpRecord) and isinstance(record.op, View):
        edge = record.edges[0]
        yield Ancestor(edge, record.layouts[0])
