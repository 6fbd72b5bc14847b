"""The projections that make attention's queries, keys and values, or a gate and its operand."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from minifw._tensor import Tensor
from minifw.compiler.graph import Node, strong
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.passes.operands import behind
from minifw.compiler.places import Place, rearranged, steps_of
from minifw.core.layout import Layout
from minifw.ops.attention import ATTENTION, UNPACK, attend
from minifw.ops.elementwise import COPY
from minifw.ops.fusion_group import SWIGLU
from minifw.ops.joining import cat
from minifw.ops.matmul import MATMUL, product
from minifw.ops.rotary import ROTARY


def _is_linear(node: Node) -> bool:
    return node.op is MATMUL and node.inputs[1].layout.ndim == 2


def _maker_to_join(
    match: Match, node: Node, index: int, fits: Callable[[Node], bool]
) -> Node | None:
    # A caller's backward through one projection alone would give the others zeros for gradients.
    may_be_shared = match._running is not None or not node.record
    return match._viewed_producer(node, index, fits, shared=may_be_shared)


def _projection(match: Match, attention: Node, index: int) -> Node | None:
    def fits(node: Node) -> bool:
        return node.op in (COPY, ROTARY) or _is_linear(node)

    found = _maker_to_join(match, attention, index, fits)
    while found is not None and found.op is not MATMUL:
        found = _maker_to_join(match, found, 0, fits)
    return found


def _repeats(node: Node) -> bool:
    return node.op is COPY and any(x.layout.is_expanded for x in node.reads)


class SharedHeads(NamedTuple):
    """Keys or values from before each head was repeated."""

    nodes: list[Node]  # the copy that repeats them first
    place: Place


def _shared_heads(match: Match, attention: Node, index: int) -> SharedHeads | None:
    operand = behind(match, attention, index)
    copy = match._viewed_producer(operand.reader, operand.position, _repeats)
    if copy is None or operand.layout is None:
        return None
    (source,), (batch, heads, *matrix) = copy.reads, operand.layout.shape
    groups = math.prod(size for size, stride in steps_of(source.layout) if not stride)
    if heads % groups or source.layout.shape != copy.outputs[0].layout.shape:
        return None
    split = operand.layout.reshaped((batch, heads // groups, groups, *matrix))
    before = split and rearranged(source.layout, copy.outputs[0].layout, split)
    if before is None or before.strides[2]:
        return None
    place = source._replace(layout=before.permuted((0, 1, 3, 4)))
    return SharedHeads([copy, *operand.skipped], place)


class GroupedQueries(Pass):
    """Attention reads shared heads where they are, and sums their gradients itself."""

    name = "grouped_queries"

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not ATTENTION or node.settings["groups"] > 1:
            return False
        keys, values = (_shared_heads(match, node, index) for index in (1, 2))
        if not (keys and values and keys.place.layout.shape[1] == values.place.layout.shape[1]):
            return False
        k, v = (match._whole([(x.nodes[0], 0)], x.place) for x in (keys, values))
        if k is None or v is None:
            return False
        q, _, _, *others, spans = match.inputs(node)
        settings = {**node.settings, "groups": q.shape[1] // k.shape[1], "spans": spans}
        del settings["is_one_off"]
        return match.replace(
            [node, *keys.nodes, *values.nodes],
            lambda: attend(q, k.to(q.dtype), v.to(q.dtype), *others, **settings),
        )


def _join(match: Match, linears: Collection[Node]) -> bool:
    """If these linear layers have one input, make them one product, to be read in slices."""
    linears = sorted(linears, key=lambda linear: linear.position)
    inputs = [behind(match, linear, 0) for linear in linears]
    kinds = {
        (x.place, strong(x.reader.input_edges[x.position]), *x.views, linear.inputs[0].layout)
        for x, linear in zip(inputs, linears, strict=True)
    }
    if len(kinds) > 1 or len({linear.grad_enabled for linear in linears}) > 1:
        return False
    weights = [behind(match, linear, 1) for linear in linears]
    if any(x.place.layout.numel >= linears[0].outputs[0].layout.numel for x in weights):
        match.miss(linears[0], "it has so few rows that joining the weights would cost more")
        return False

    def fused() -> Sequence[Tensor]:
        x = match.inputs(linears[0])[0]
        widths = [linear.outputs[0].layout.shape[-1] for linear in linears]
        # Joined before they are cast, so that their gradients leave the product unrounded.
        weight = cat([each.tensor(match).t() for each in weights]).to(x.dtype)
        biases = [match.inputs(linear)[2] for linear in linears]
        pairs = zip(biases, widths, strict=True)
        bias = None
        if any(each is not None for each in biases):
            bias = cat([x.new_zeros(width) if b is None else b for b, width in pairs])
        *earlier, last = product(x, weight.t(), bias).split(widths, -1)
        return last, *earlier

    skipped = [x for operand in (*inputs[1:], *weights) for x in operand.skipped]
    return match.replace([*linears, *skipped], fused, shared=linears[:-1])


class MultiheadMatmul(Pass):
    name = "multihead_matmul"

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not ATTENTION:
            return False
        linears = set(filter(None, (_projection(match, node, i) for i in range(3))))
        return len(linears) == 3 and _join(match, linears)


class GatedMatmul(Pass):
    """Backward then has two products in place of four, and none adds to another's result."""

    name = "gated_matmul"
    devices = ("cuda",)

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not SWIGLU:
            return False
        found = (_maker_to_join(match, node, i, _is_linear) for i in range(2))
        linears = set(filter(None, found))
        return len(linears) == 2 and _join(match, linears)


class PackedSelfAttention(Pass):
    """q, k and v are slices of one tensor, so backward writes one packed gradient."""

    name = "packed_self_attention"

    def rewrite(self, node: Node, match: Match) -> bool:
        if node.op is not ATTENTION or node.settings["packing"]:
            return False
        q, *others = node.inputs[:3]
        batch, heads, positions, size = q.layout.shape
        packing = Layout.dense(q.layout.dtype, (batch, positions, 3, heads, size))
        parts = [(q.slot, q.layout, q.offset + shift) for _, shift in UNPACK.infer(packing)]
        steps = zip(
            q.layout.shape, q.layout.strides, UNPACK.infer(packing)[0][0].strides, strict=True
        )
        if others != parts[1:] or any(size > 1 and own != usual for size, own, usual in steps):
            return False
        qkv = match._whole([(node, index) for index in range(3)], q._replace(layout=packing))
        if qkv is None:
            return False

        def fused() -> Tensor:
            inputs = *UNPACK.all_outputs(qkv), *match.inputs(node)[3:]
            return ATTENTION(*inputs, **{**node.settings, "packing": packing})

        return match.replace([node], fused)
