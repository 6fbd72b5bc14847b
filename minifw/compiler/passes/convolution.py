"""What follows a convolution: its bias, batch norm, the residual add and an activation.

One op, `BatchNorm`, does any of these, so a convolution's bias is such a node too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.graph import Graph, Node
from minifw.compiler.passes.base import LatePass, Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.passes.operands import behind
from minifw.compiler.places import Place, steps_of
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.arithmetic import ADD
from minifw.ops.batch_norm import ACTS, BATCH_NORM, BATCH_NORM_BACKWARD, apply_channels
from minifw.ops.channel_statistics import CHANNEL_MOMENTS
from minifw.ops.convolution import CONVOLUTION
from minifw.ops.elementwise import widen
from minifw.ops.generated import BATCH_NORM_WITH_MOMENTS

ACT_NAMES: dict[Op, str] = {pair.forward: name for name, pair in ACTS.items()}
X, WEIGHT, BIAS, RESIDUAL, MEAN, VARIANCE = range(6)  # the inputs of `BatchNorm`


def _is_open(node: Node) -> bool:
    """Whether it is a `BatchNorm` that can still take a residual and an activation."""
    return node.op is BATCH_NORM and node.inputs[RESIDUAL] is None and not node.settings["act"]


def _is_bias(node: Node) -> bool:
    return _is_open(node) and node.inputs[WEIGHT] is None and node.inputs[MEAN] is None


def _long_steps(layout: Layout) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in steps_of(layout) if size > 1]


def _is_residual_add(node: Node) -> bool:
    """Whether it adds two float tensors that are stored as its result is."""
    return node.op is ADD and all(
        type(x) is Place
        and x.layout.dtype.is_floating_point
        and steps_of(x.layout) == steps_of(node.outputs[0].layout)
        for x in node.inputs
    )


def _producer(match: Match, node: Node, index: int, fits: Callable[[Node], bool]) -> Node | None:
    """As `Match.producer`, but past dimensions of size one, such as `conv1d` takes away."""
    found = match._viewed_producer(node, index, fits)
    if found and _long_steps(found.outputs[0].layout) != _long_steps(node.inputs[index].layout):
        match.miss(found, "its result is read through a view")
        return None
    return found


class FoldBatchNorm(Pass):
    """A convolution, [bias], then batch norm with given statistics, which scales the filters.

    The step does the folding, so it follows changes to weights and statistics, and has gradients.
    """

    name = "fold_batch_norm"

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not BATCH_NORM or node.inputs[MEAN] is None or node.settings["training"]:
            return False
        adder = _producer(match, node, X, _is_bias)
        convolution = _producer(match, adder or node, X, lambda found: found.op is CONVOLUTION)
        shape = node.inputs[X].layout.shape
        if convolution is None or convolution.outputs[0].layout.shape[:2] != shape[:2]:
            return False
        filters = behind(match, convolution, 1)  # from before autocast's cast

        def fused() -> Tensor:
            _, weight, shift, residual, mean, variance = match.inputs(node)
            scale = (widen(variance) + node.settings["eps"]).rsqrt()
            scale = scale if weight is None else scale * weight
            bias = (match.inputs(adder)[BIAS] - widen(mean) if adder else -widen(mean)) * scale
            bias = bias if shift is None else bias + shift
            x = match.inputs(convolution)[0]
            folded = (filters.tensor(match) * scale.view(-1, *[1] * (x.ndim - 1))).to(x.dtype)
            z = CONVOLUTION.on(x, folded, convolution.settings["geometry"]).view(shape)
            return apply_channels(z, bias=bias, residual=residual, act=node.settings["act"])

        nodes = [node, adder, convolution, *filters.skipped]
        return match.replace([x for x in nodes if x is not None], fused)


class _AddAndActivation(Pass):
    """A `BatchNorm` that fits, [add], [an activation]."""

    def _fits(self, node: Node) -> bool:
        raise NotImplementedError

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op not in ACT_NAMES:
            return _is_residual_add(node) and self._join_add(match, node, node)
        if head := _producer(match, node, 0, self._fits):
            return self._join(match, [head, node], None)
        add = match.producer(node, 0, _is_residual_add)
        return add is not None and self._join_add(match, add, node)

    def _join_add(self, match: Match, add: Node, last: Node) -> bool:
        for side in (0, 1):
            head = _producer(match, add, side, self._fits)
            if head and self._join(match, [head, add, last], match.inputs(add)[1 - side]):
                return True
        return False

    @staticmethod
    def _join(match: Match, nodes: list[Node], residual: Any) -> bool:
        head, last = nodes[0], nodes[-1]

        def fused() -> Tensor:
            inputs = match.inputs(head)
            inputs[RESIDUAL] = None if residual is None else residual.view(inputs[X].shape)
            settings = {**head.settings, "act": ACT_NAMES.get(last.op)}
            return BATCH_NORM(*inputs, **settings).view(last.outputs[0].layout.shape)

        return match.replace(nodes, fused)


class BatchNormAct(_AddAndActivation):
    name = "batch_norm_act"

    def _fits(self, node: Node) -> bool:
        return _is_open(node) and not _is_bias(node)


class Conv2dBiasAct(_AddAndActivation):
    name = "conv2d_bias_act"

    def _fits(self, node: Node) -> bool:
        return _is_bias(node)


class GradientSums(LatePass):
    """A residual block's input has two gradients, which batch norm's backward adds as it reads."""

    name = "gradient_sums"
    _kernel = "batch_norm_backward"

    def run(self, graph: Graph) -> int:
        return sum(self._take_sum(graph, x) for x in graph if x.op is BATCH_NORM_BACKWARD)

    @staticmethod
    def _take_sum(graph: Graph, node: Node) -> bool:
        grad, other_grad, *rest = node.inputs
        add = graph.producer(grad.slot)
        if other_grad is not None or add is None or not _is_residual_add(add):
            return False
        if not graph.is_private(grad.slot) or graph.readers[grad.slot] != {node}:
            return False
        if any(x.slot is grad.slot for x in node.reads[1:]):
            return False
        if any(x.layout != grad.layout for x in add.inputs) or not graph.can_wait([add], node):
            return False
        graph.remove(add)
        graph.change(node, inputs=[*add.inputs, *rest])
        return True


class MomentsIntoBatchNorm(LatePass):
    """Batch norm measures its input itself, where a kernel can then read it only once."""

    name = "moments_into_batch_norm"
    _kernel = BATCH_NORM_WITH_MOMENTS.kernel

    def run(self, graph: Graph) -> int:
        trained = (x for x in graph if x.op is BATCH_NORM and x.settings["training"])
        return sum(self._take_moments(graph, node) for node in trained)

    @staticmethod
    def _take_moments(graph: Graph, node: Node) -> bool:
        operands, statistics = node.inputs[:MEAN], node.inputs[MEAN:]
        moments = graph.producer(node.inputs[MEAN].slot)
        if moments is None or moments.op is not CHANNEL_MOMENTS or not graph.is_pure(moments):
            return False
        if [*moments.inputs, *moments.outputs] != [node.inputs[X], *statistics]:
            return False
        between = graph.dependents([moments], node)  # they move the running statistics
        written = {x.slot for each in (moments, *between) for x in each.writes}
        if any(x is not None and x.slot in written for x in operands):
            return False
        fused = dataclasses.replace(
            node, op=BATCH_NORM_WITH_MOMENTS, inputs=operands, outputs=[*node.outputs, *statistics]
        )
        can_wait = graph.can_wait([moments, *between], node)
        if not (can_wait and graph.replace_if_planned([moments, node], fused)):
            return False
        graph.delay(between, fused)
        return True
