"""Elementwise work that follows a matrix product moves into the product's kernel."""

from __future__ import annotations

import dataclasses

from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass
from minifw.compiler.passes.formulas import Work, renumbered, work_of
from minifw.compiler.passes.fusion_groups import can_wait
from minifw.core import dtypes
from minifw.core.formula import Along, Fold, Formula, Operand, Step
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.dropout import BIAS_ACT_DROPOUT, EPILOGUE_BACKWARD
from minifw.ops.matmul import MATMUL, PRODUCT_MAP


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


def _fused(graph: Graph, product: Node, node: Node, work: Work) -> Node | None:
    """The product, delayed until `node`, if nothing needs it sooner and a kernel takes both."""
    (made,), readers = product.writes, graph.readers[product.writes[0].slot] - {node}
    if any(x.slot is made.slot and x != made for x in node.reads):
        return None
    if not can_wait(graph, product, node):
        return None
    matrices = work.outputs[:1] if node.op is EPILOGUE_BACKWARD else work.outputs
    if any(graph.producer(x.slot) is not node or x.layout != made.layout for x in matrices):
        return None

    # In the formula, the first input stands for the product.
    inputs, sources = list(product.reads), []
    for value in work.inputs:
        sources.append(0 if value == made else len(inputs))
        inputs += [] if value == made else [value]
    formula, outputs = renumbered(work.formula, sources, len(inputs)), list(work.outputs)
    if readers or not graph.is_private(made.slot):
        formula, outputs = formula._replace(outputs=(*formula.outputs, 0)), [*outputs, made]
    fused = dataclasses.replace(
        node, op=PRODUCT_MAP, inputs=inputs, outputs=outputs, settings={"formula": formula}
    )
    try:
        fused.plan()
    except NotImplementedError:  # the kernel declined
        return None
    return fused


class ProductEpilogues(LatePass):
    name = "product_epilogue"
    _kernel = "product_map"

    def run(self, graph: Graph) -> int:
        count = 0
        for node in graph:
            if work := _as_work(node):
                producers = filter(None, (graph.producer(place.slot) for place in node.reads))
                products = [x for x in producers if x.op is MATMUL and x.inputs[2] is None]
                for product in reversed(products):
                    if fused := _fused(graph, product, node, work):
                        graph.remove(product)
                        graph.remove(node)
                        graph.add(fused)
                        count += 1
                        break
        return count
