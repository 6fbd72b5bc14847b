"""Pattern passes: plain layers become fused ops, before their backward is traced.

A pass calls the fused op like any user would, so the tape gets the fused gradient. The old ops'
records are redirected to it, and their nodes stay until dead-code removal.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Node, Place, strong
from minifw.compiler.passes.base import Pass
from minifw.core.op import Op, OpRecord
from minifw.core.tape import Edge, Record
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.arithmetic import ADD
from minifw.ops.dropout import BIAS_ACT_DROPOUT, BIAS_DROPOUT_ADD, DROPOUT
from minifw.ops.elementwise import COPY
from minifw.ops.matmul import MATMUL
from minifw.ops.norms import ADD_NORM, NORM

if TYPE_CHECKING:
    from minifw.compiler.tracer import Tracer

ACTIVATION_NAMES: dict[Op, str] = {pair.forward: name for name, pair in ACTIVATIONS.items()}


def pass_through(record: OpRecord, edge: Edge | None, output: Any) -> None:
    """Make `record` hand its gradient to `edge` unchanged."""
    record.op, record.edges, record.layouts, record.saved = COPY, [edge], [output], {}


class Matcher:
    """Collects the nodes of one match, and replaces them."""

    def __init__(self, tracer: Tracer, name: str, watched: Collection[Record]) -> None:
        self._tracer, self._graph = tracer, tracer.graph
        self._name, self._watched = name, watched

    def can_end_at(self, node: Node) -> bool:
        """A fused op makes a new value, so it cannot stand in for an in-place one."""
        result: Place | None = node.outputs[0]
        if node.is_settled or result is None or self._graph.producer(result.slot) is not node:
            return False
        return result.slot.writes.watched == 0

    def producer(
        self, node: Node, index: int, fits: Callable[[Node], bool], *, shared: bool = False
    ) -> Node | None:
        """The node behind an input, if it `fits` the pattern and may be fused into `node`.

        A `shared` value is an output of the fused op too, so later nodes may read it.
        """
        place = node.inputs[index]
        if type(place) is not Place:
            return None
        earlier = (n for n in self._graph.writers[place.slot] if n.position < node.position)
        found = min(earlier, key=lambda writer: writer.position, default=None)
        if found is None or found.is_settled or not fits(found):
            return None
        obstacle = self._obstacle(found, node, index, shared)
        if obstacle is not None:
            miss = f"{self._name}: {found.op.name} at {found.line} is left alone: {obstacle}"
            self._tracer.report.near_misses.append(miss)
        return None if obstacle else found

    def _obstacle(self, found: Node, node: Node, index: int, shared: bool) -> str | None:
        graph, place = self._graph, node.inputs[index]
        others = graph.readers[place.slot] - {node}
        if graph.producer(place.slot) is not found:
            return "its result is written in place"
        if any(graph.is_written(x.slot, after=n) for n in (found, node) for x in n.reads):
            return "an input is written in place afterwards"
        if found.outputs[0] != place or not place.layout.is_contiguous:
            return "its result is read through a view"
        same_history = strong(found.output_edge) == strong(node.input_edges[index])
        if not same_history or found.grad_enabled != node.grad_enabled:
            return "its result is detached, or has another history"
        if found.record is not None and (found.record.hooks or found.record in self._watched):
            return "a hook, autograd.grad or retain_graph may want its result's gradient"
        if [x.slot for x in node.reads].count(place.slot) > 1 or (
            any(other.position < node.position for other in others) if shared else others
        ):
            return "its result has another user"
        return None

    def inputs(self, node: Node) -> list[Any]:
        """A node's inputs as tensors with their history."""
        return self._tracer.tensors_at(node.inputs, list(map(strong, node.input_edges)))

    def replace(
        self, outputs: Sequence[Node], others: Sequence[Node], fused: Callable[[], Sequence[Tensor]]
    ) -> None:
        """Let the results of `fused()` take the place of those of `outputs`, last node first."""
        tracer, graph = self._tracer, self._graph
        for node in (*outputs, *others):
            node.is_settled = True
        for node in outputs[1:]:
            graph.remove(node)
        with tracer.replacing(outputs[0]):
            results = fused()
        new = graph.producer(tracer.slot_of(results[0]._storage))
        assert new is not None
        places = [old.outputs[0] for old in outputs]
        graph.change(new, outputs=places, is_settled=True, line=outputs[0].line)
        for old, place, result in zip(outputs, places, results, strict=True):
            assert (result.shape, result.dtype) == (place.layout.shape, place.layout.dtype)
            tracer.adopt(result._storage, place.slot)
            if isinstance(record := old.record, OpRecord):
                pass_through(record, result._edge, place.layout)


class Branch(NamedTuple):
    """A value that is x + bias, then perhaps dropout, as far as those could be taken apart."""

    nodes: list[Node]  # the ones taken apart
    build: Callable[[], Sequence[Any]]  # gives x and the bias
    draw: Sequence[Any] = (None, None)
    p: float = 0.0


def _is_rows(value: Any, like: Place) -> bool:
    """Whether a row kernel can read `value` beside `like`."""
    if type(value) is not Place or not value.layout.dtype.is_floating_point:
        return False
    return value.layout.is_contiguous and value.layout.shape == like.layout.shape


def _is_bias(value: Any, x: Place) -> bool:
    if type(value) is not Place or not value.layout.is_contiguous or x.layout.ndim < 2:
        return False
    return value.layout[:2] == (x.layout.dtype, x.layout.shape[-1:])


def _bias_position(node: Node) -> int | None:
    """Which input of a node is a bias that it adds."""
    if node.op is MATMUL:
        return 2 if node.inputs[2] else None
    for bias in (1, 0) if node.op is ADD else ():
        x = node.inputs[1 - bias]
        if _is_rows(x, node.outputs[0]) and _is_bias(node.inputs[bias], x):
            return bias
    return None


def _is_activation(node: Node) -> bool:
    return node.op in ACTIVATION_NAMES and _is_rows(node.inputs[0], node.outputs[0])


def _is_residual_add(node: Node) -> bool:
    return node.op is ADD and all(_is_rows(x, node.outputs[0]) for x in node.inputs)


def _with_bias(match: Matcher, node: Node, index: int) -> Branch:
    """Take the bias off an input: the fused kernel then sums its gradient for free."""
    adder = match.producer(node, index, lambda found: _bias_position(found) is not None)
    if adder is None:
        return Branch([], lambda: (match.inputs(node)[index], None))
    terms = match.inputs(adder)
    bias = terms.pop(_bias_position(adder) or 0)
    return Branch([adder], lambda: (MATMUL(*terms, None) if adder.op is MATMUL else terms[0], bias))


def _with_dropout(match: Matcher, node: Node, index: int) -> Branch:
    dropout = match.producer(node, index, lambda found: found.op is DROPOUT)
    if dropout is None:
        return _with_bias(match, node, index)
    inner = _with_bias(match, dropout, 0)
    return Branch(
        [*inner.nodes, dropout], inner.build, match.inputs(dropout)[3:], dropout.settings["p"]
    )


def _residual_add(match: Matcher, add: Node) -> tuple[Tensor, Branch]:
    """The residual and the branch of an add. The branch is a side that has something to fuse."""
    (left, right), branch = match.inputs(add), _with_dropout(match, add, 1)
    if not branch.nodes and (other := _with_dropout(match, add, 0)).nodes:
        return right, other
    return left, branch


class PatternPass(Pass):
    def rewrite(self, node: Node, match: Matcher) -> bool:
        """Fuse the pattern that ends at `node`, if there is one."""
        raise NotImplementedError


class AddNorm(PatternPass):
    """[bias], [dropout], add, then LayerNorm or RMSNorm."""

    name = "add_norm"

    def rewrite(self, node: Node, match: Matcher) -> bool:
        add = match.producer(node, 0, _is_residual_add, shared=True) if node.op is NORM else None
        if add is None:
            return False
        (residual, branch), (_, weight, shift) = _residual_add(match, add), match.inputs(node)

        def fused() -> Sequence[Tensor]:
            inputs = residual, weight, shift, *branch.build(), *branch.draw
            return ADD_NORM.all_outputs(*inputs, p=branch.p, **node.settings)

        match.replace([node, add], branch.nodes, fused)
        return True


class BiasDropoutAdd(PatternPass):
    """[bias], [dropout], add."""

    name = "bias_dropout_add"

    def rewrite(self, node: Node, match: Matcher) -> bool:
        if not _is_residual_add(node):
            return False
        residual, branch = _residual_add(match, node)
        if not branch.nodes:
            return False

        def fused() -> Sequence[Tensor]:
            x, bias = branch.build()
            return [BIAS_DROPOUT_ADD(x, residual, bias, *branch.draw, act=None, p=branch.p)]

        match.replace([node], branch.nodes, fused)
        return True


class BiasActDropout(PatternPass):
    """[bias], an activation, [dropout]."""

    name = "bias_act_dropout"

    def rewrite(self, node: Node, match: Matcher) -> bool:
        drops = node.op is DROPOUT
        act = match.producer(node, 0, _is_activation) if drops else node
        if act is None or not _is_activation(act):
            return False
        branch = _with_bias(match, act, 0)
        if not (drops or branch.nodes):
            return False
        draw, p = (match.inputs(node)[3:], node.settings["p"]) if drops else ((None, None), 0.0)

        def fused() -> Sequence[Tensor]:
            x, bias = branch.build()
            return [BIAS_ACT_DROPOUT(x, None, bias, *draw, act=ACTIVATION_NAMES[act.op], p=p)]

        match.replace([node], [*branch.nodes, act], fused)
        return True
