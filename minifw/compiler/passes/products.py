"""Elementwise work that follows a matrix product moves into the product's kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.formulas import Work, renumbered, work_of
from minifw.compiler.passes.fusion_groups import can_wait
from minifw.compiler.places import Origin, Place, steps_of
from minifw.core import dtypes
from minifw.core.formula import Along, Fold, Formula, Operand, Step
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.dropout import BIAS_ACT_DROPOUT, EPILOGUE_BACKWARD
from minifw.ops.generated import PRODUCT_MAP, TWIN_PRODUCT_MAP
from minifw.ops.matmul import MATMUL


def _float32_step(expression: str, **sources: int) -> Step:
    operands = tuple(Operand(name, source, dtypes.float32) for name, source in sources.items())
    return Step(expression, operands, dtypes.float32)


def _as_work(node: Node) -> Work | None:
    if work := work_of(node):
        return work
    if node.op not in (BIAS_ACT_DROPOUT, EPILOGUE_BACKWARD) or node.settings["p"]:
        return None
    if not (node.settings["act"] and node.inputs[2] and node.outputs[0]):
        return None
    forward, backward = ACTIVATIONS[node.settings["act"]]
    if node.op is BIAS_ACT_DROPOUT:
        steps = _float32_step("x + y", x=0, y=1), _float32_step(forward.expression, x=2)
        return Work(Formula(steps, (3,)), [node.inputs[0], node.inputs[2]], node.outputs)
    steps = _float32_step("x + y", x=1, y=2), _float32_step(backward.expression, grad=0, x=3)
    if node.outputs[1] is None:
        return Work(Formula(steps, (4,)), node.inputs[:3], node.outputs[:1])
    bias_gradient = _float32_step("x + y", x=4)._replace(fold=Fold(Along.COLUMNS, "0"))
    return Work(Formula((*steps, bias_gradient), (4, 5)), node.inputs[:3], node.outputs)


def _as_twins(product: Node, parts: Collection[Place]) -> list[Node] | None:
    """If `parts` are the left and the right half of a product, the products that make each."""

    def half(place: Place, side: int) -> Place:
        *outer, columns = place.layout.shape
        layout = place.layout._replace(shape=(*outer, columns // 2))
        return Place(place.slot, layout, place.offset + side * (columns // 2) * layout.strides[-1])

    def elements(place: Place) -> Hashable:
        return place.offset, place.layout.dtype, steps_of(place.layout)

    (a, b, _), (out,) = product.inputs, product.outputs
    in_order = sorted(parts, key=lambda part: part.offset)
    halves = [elements(half(out, side)) for side in range(2)]
    if out.layout.shape[-1] % 2 or list(map(elements, in_order)) != halves:
        return None
    return [
        dataclasses.replace(product, inputs=[a, half(b, side), None], outputs=[part])
        for side, part in enumerate(in_order)
    ]


def _choices(graph: Graph, node: Node) -> Iterator[tuple[Sequence[Node], Sequence[Node]]]:
    """The products that could be delayed until `node`, and the same work as `node` reads it.

    Twins, which share their left side, come first.
    """

    def read_of(product: Node) -> set[Place]:
        return {x for x in node.reads if x.slot is product.outputs[0].slot}

    producers = dict.fromkeys(graph.producer(place.slot) for place in reversed(node.reads))
    products = [
        x
        for x in producers
        if x and x.op is MATMUL and x.inputs[2] is None and can_wait(graph, x, node)
    ]
    for product in products:
        if twins := _as_twins(product, read_of(product)):
            yield [product], twins
    products = [x for x in products if read_of(x) == set(x.outputs)]
    for one, other in itertools.combinations(products, 2):
        layouts = ([x.layout for x in each.reads + each.writes] for each in (one, other))
        if one.inputs[0] == other.inputs[0] and next(layouts) == next(layouts):
            yield (one, other), (one, other)
    yield from (([product], [product]) for product in products)


def _fused(graph: Graph, products: Sequence[Node], node: Node, work: Work) -> Node | None:
    """One node for all."""
    made = [product.outputs[0] for product in products]
    matrices = work.outputs[:1] if node.op is EPILOGUE_BACKWARD else work.outputs
    if any(x.layout[:2] != made[0].layout[:2] for x in matrices):
        return None
    if any(x.slot.origin is not Origin.STEP or graph.writers[x.slot] != {node} for x in matrices):
        return None

    # In the formula, the products take the numbers of the first two inputs.
    inputs, sources = list(products[0].reads), []
    for value in work.inputs:
        sources.append(made.index(value) if value in made else len(inputs))
        inputs += [] if value in made else [value]
    inputs += (twin.inputs[1] for twin in products[1:])
    formula = renumbered(work.formula, sources, len(inputs))
    kept = {
        number: x
        for number, x in enumerate(made)
        if graph.readers[x.slot] - {node} or not graph.is_private(x.slot)
    }
    has_twin = len(products) == 2
    return dataclasses.replace(
        node,
        op=TWIN_PRODUCT_MAP if has_twin else PRODUCT_MAP,
        inputs=inputs,
        outputs=[*work.outputs, *kept.values()],
        settings={
            "formula": formula._replace(outputs=(*formula.outputs, *kept)),
            "has_twin": has_twin,
        },
    )


class ProductEpilogues(LatePass):
    name = "product_epilogue"
    _kernel = "product_map"

    def run(self, graph: Graph) -> int:
        return sum(self._fuse(graph, node, work) for node in graph if (work := _as_work(node)))

    @staticmethod
    def _fuse(graph: Graph, node: Node, work: Work) -> bool:
        for products, parts in _choices(graph, node):
            fused = _fused(graph, parts, node, work)
            if fused and graph.replace_if_planned([*products, node], fused):
                return True
        return False
