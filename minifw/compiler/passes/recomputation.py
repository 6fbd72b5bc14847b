"""A cheap value is worked out again in backward, where that saves storing it."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.formulas import renumbered
from minifw.compiler.passes.row_groups import fold_direction
from minifw.compiler.places import Place, new_place
from minifw.core.formula import Formula
from minifw.ops.arithmetic import MUL
from minifw.ops.comparison import EQ
from minifw.ops.elementwise import COPY, Elementwise
from minifw.ops.generated import PRODUCT_MAP
from minifw.ops.matmul import MATMUL
from minifw.ops.unary import ABS, NEG

# These give the same bits in any kernel. A sum may merge with the product before it, or not.
REPEATABLE = (COPY, ABS, NEG, MUL)


def cheap_source(graph: Graph, node: Node) -> Place | None:
    """The one tensor of its size behind a value that only kernels of formulas read."""
    if not (isinstance(node.op, Elementwise) and graph.is_pure(node)):
        return None
    (made,) = node.writes
    sources = {
        x for x in node.reads if x.layout.numel == made.layout.numel and not x.layout.is_expanded
    }
    is_fusable = all(
        isinstance(x.op, Elementwise) or fold_direction(x) for x in graph.readers[made.slot]
    )
    return (
        sources.pop() if len(sources) == 1 and is_fusable and graph.is_private(made.slot) else None
    )


class Recomputation(LatePass):
    """The kernels of backward read a value's `cheap_source` instead of the value."""

    name = "recomputation"
    _kernel = "row_group"

    def run(self, graph: Graph) -> int:
        compared = {node for node in graph if node.op is EQ}  # as amax's gradient finds its place
        # From the last, since a copy makes its own input a value that backward reads.
        return sum(self._repeat(graph, node, compared) for node in reversed(list(graph)))

    @staticmethod
    def _repeat(graph: Graph, node: Node, compared: set[Node]) -> bool:
        made, source = node.writes[0], cheap_source(graph, node)
        readers = graph.readers[made.slot]
        later = sorted((x for x in readers if x.phase > node.phase), key=lambda x: x.position)
        if source is None or not later:
            return False
        if any(x.slot is made.slot and x != made for reader in later for x in reader.reads):
            return False
        must_be_exact = not compared.isdisjoint(later)
        if must_be_exact and node.op not in REPEATABLE:
            return False
        is_kept = any(x.phase > node.phase for x in graph.readers[source.slot])
        if not (is_kept or source.layout.nbytes <= made.layout.nbytes):
            return False
        if not graph.can_wait([node], until=later[0]):
            return False
        again = new_place(made.slot.backend, made.layout)
        copy = dataclasses.replace(node, outputs=[again], position=later[0].position)
        copy.phase = later[0].phase
        graph.delay(later[:1], after=copy)
        graph.add(copy)
        if must_be_exact:
            compared.add(copy)
        graph.redirect(later, made.slot, again.slot)
        return True


def _with_activation(host: Node, activation: Node, target: Place) -> dict[str, Any]:
    """The fields of `host` once it also writes the first result of `activation`."""
    product, others = activation.outputs[1], activation.inputs[2:]
    inputs = [*host.inputs, *(x for x in others if type(x) is not Place)]
    numbers = itertools.count(len(host.inputs))
    given = product, product, *others  # in a formula, the product is the first of two inputs
    sources = [inputs.index(x, 2) if type(x) is Place else next(numbers) for x in given]
    own = renumbered(host.settings["formula"], list(range(len(host.inputs))), len(inputs))
    added = renumbered(activation.settings["formula"], sources, len(inputs) + len(own.steps))
    formula = Formula(own.steps + added.steps, (*own.outputs, added.outputs[0]))
    return {"inputs": inputs, "outputs": [*host.outputs, target], "settings": {"formula": formula}}


class ActivationsAgain(LatePass):
    """An activation that backward needs only for a weight's gradient is not kept until then.

    The product that applies the activation's slope reads the same input, and writes it once more.
    That trades a few percent of a step's time for a sixth of its memory.
    """

    name = "recomputation"
    _kernel = "product_map"

    def run(self, graph: Graph) -> int:
        forwards = (x for x in graph if x.op is PRODUCT_MAP and len(x.outputs) == 2)
        return sum(self._repeat(graph, node) for node in forwards)

    @staticmethod
    def _repeat(graph: Graph, node: Node) -> bool:
        (made, product), vectors = node.outputs, node.reads[2:]
        users, hosts = (
            [x for x in graph.readers[y.slot] if x.phase > node.phase] for y in node.outputs
        )
        if [x.op for x in users + hosts] != [MATMUL, PRODUCT_MAP] or not (users and hosts):
            return False
        (user,), (host,) = users, hosts
        if node.settings["formula"].outputs[1] != 0 or not graph.is_private(made.slot):
            return False
        if any(x.layout.ndim > 1 for x in vectors):
            return False  # with a gate to read too, the host is already bound by memory
        needed = product, *vectors
        if any(x not in host.inputs[2:] or graph.is_written(x.slot, node, host) for x in needed):
            return False
        if graph.is_written(made.slot, node):
            return False
        delayed = [x for x in (user, *graph.dependents(users, host)) if x.position < host.position]
        results = {x.slot for each in delayed for x in each.writes}
        if any(x.slot in results for x in host.reads) or not graph.can_wait(delayed, host):
            return False
        again = new_place(made.slot.backend, made.layout)
        graph.change(host, **_with_activation(host, node, again))
        graph.redirect(users, made.slot, again.slot)
        graph.delay(delayed, after=host)
        return True
