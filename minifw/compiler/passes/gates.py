"""Gated activations."""

from __future__ import annotations

from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.ops.arithmetic import MUL
from minifw.ops.fusion_group import SWIGLU


class Swiglu(Pass):
    """silu(gate) * up. Backward then works silu(gate) out again, so it is not stored."""

    name = "swiglu"

    def rewrite(self, node: Node, match: Match) -> bool:
        if (
            node.op is not MUL
            or [x.layout[:2] for x in node.reads] != [node.writes[0].layout[:2]] * 2
        ):
            return False
        index = 0 if match.producer(node, 0, "silu") else 1
        silu = match.producer(node, index, "silu")
        if silu is None or not silu.inputs[0].layout.dtype.is_floating_point:
            return False
        gate, up = match.inputs(silu)[0], match.inputs(node)[1 - index]
        return match.replace([silu, node], lambda: SWIGLU(gate, up))
