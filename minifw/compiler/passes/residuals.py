"""What surrounds a linear layer: its bias, an activation, dropout, the residual add and a norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.places import Place
from minifw.core.op import Op
from minifw.ops.activations import ACTIVATIONS, RELU
from minifw.ops.arithmetic import ADD
from minifw.ops.dropout import BIAS_ACT_DROPOUT, BIAS_DROPOUT_ADD, DROPOUT
from minifw.ops.matmul import MATMUL
from minifw.ops.norms import ADD_NORM, NORM

ACTIVATION_NAMES: dict[Op, str] = {pair.forward: name for name, pair in ACTIVATIONS.items()}


class Branch(NamedTuple):
    """A value that is dropout(act(x + bias)), as far as those could be taken apart."""

    nodes: list[Node]  # the ones taken apart
    build: Callable[[], Sequence[Any]]  # gives x and the bias
    draw: Sequence[Any] = (None, None)
    p: float = 0.0
    act: str | None = None


TakeApart = Callable[[Match, Node, int], Branch]  # of a node's input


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


def _with_bias(match: Match, node: Node, index: int) -> Branch:
    """Take the bias off an input: the fused kernel then sums its gradient for free."""
    shape = node.inputs[index].layout.shape

    def adds_bias(found: Node) -> bool:  # the same rows may be grouped in another way
        has_same_rows = found.outputs[0].layout.shape[-1:] == shape[-1:]
        return has_same_rows and _bias_position(found) is not None

    adder = match._viewed_producer(node, index, adds_bias)
    if adder is None:
        return Branch([], lambda: (match.inputs(node)[index], None))

    def build() -> Sequence[Any]:
        terms = match.inputs(adder)
        bias = terms.pop(_bias_position(adder) or 0)
        return (MATMUL(*terms, None) if adder.op is MATMUL else terms[0]).view(shape), bias

    return Branch([adder], build)


def _with_relu(match: Match, node: Node, index: int) -> Branch:
    relu = match.producer(node, index, lambda found: found.op is RELU and _is_activation(found))
    if relu is None:
        return _with_bias(match, node, index)
    inner = _with_bias(match, relu, 0)
    return inner._replace(nodes=[*inner.nodes, relu], act="relu")


def _with_dropout(match: Match, node: Node, index: int, before: TakeApart) -> Branch:
    dropout = match.producer(node, index, "dropout")
    if dropout is None:
        return before(match, node, index)
    inner, draw = before(match, dropout, 0), match.inputs(dropout)[3:]
    return inner._replace(nodes=[*inner.nodes, dropout], draw=draw, p=dropout.settings["p"])


def _residual_add(match: Match, add: Node, before: TakeApart) -> tuple[Tensor, Branch]:
    """The residual and the branch of an add. The branch is a side that has something to fuse."""
    (left, right), branch = match.inputs(add), _with_dropout(match, add, 1, before)
    if not branch.nodes and (other := _with_dropout(match, add, 0, before)).nodes:
        return right, other
    return left, branch


class AddNorm(Pass):
    """[bias], [relu], [dropout], add, then LayerNorm or RMSNorm."""

    name = "add_norm"

    def rewrite(self, node: Node, match: Match) -> bool:
        add = match.producer(node, 0, _is_residual_add, shared=True) if node.op is NORM else None
        if add is None:
            return False
        residual, branch = _residual_add(match, add, _with_relu)
        _, weight, shift = match.inputs(node)

        def fused() -> Sequence[Tensor]:
            inputs = residual, weight, shift, *branch.build(), *branch.draw
            return ADD_NORM.all_outputs(*inputs, p=branch.p, act=branch.act, **node.settings)[:2]

        return match.replace([node, *branch.nodes], fused, shared=[add])


class BiasDropoutAdd(Pass):
    """[bias], [dropout], add."""

    name = "bias_dropout_add"

    def rewrite(self, node: Node, match: Match) -> bool:
        if not _is_residual_add(node):
            return False
        residual, branch = _residual_add(match, node, _with_bias)

        def fused() -> Tensor:
            x, bias = branch.build()
            return BIAS_DROPOUT_ADD(x, residual, bias, *branch.draw, act=None, p=branch.p)

        return bool(branch.nodes) and match.replace([node, *branch.nodes], fused)


class BiasActDropout(Pass):
    """[bias], an activation, [dropout]."""

    name = "bias_act_dropout"

    def rewrite(self, node: Node, match: Match) -> bool:
        drops = node.op is DROPOUT
        act = match.producer(node, 0, _is_activation) if drops else node
        if act is None or not _is_activation(act):
            return False
        branch = _with_bias(match, act, 0)
        if not (drops or branch.nodes):
            return False
        draw, p = (match.inputs(node)[3:], node.settings["p"]) if drops else ((None, None), 0.0)

        def fused() -> Tensor:
            x, bias = branch.build()
            return BIAS_ACT_DROPOUT(x, None, bias, *draw, act=ACTIVATION_NAMES[act.op], p=p)

        return match.replace([node, act, *branch.nodes], fused)
