"""Norms and activations that are written out by hand, recognised by what they compute.

There are too many ways to spell one for a list of patterns. So a region of the graph is evaluated
on a few numbers, and compared with the op. It holds analytic functions only: two of those that
agree at points of every scale and sign are the same function, and so have the same gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from minifw._tensor import Tensor
from minifw.compiler.graph import Graph, Node, strong
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.places import Place, steps_of
from minifw.core import dtypes
from minifw.core.dtypes import Array
from minifw.core.layout import Shape
from minifw.ops import arithmetic, unary
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.elementwise import COPY
from minifw.ops.norms import NORM
from minifw.ops.reductions import SUM

MOST_NODES = 24
ANALYTIC = {
    *(COPY, SUM, arithmetic.ADD, arithmetic.SUB, arithmetic.MUL, arithmetic.DIV, arithmetic.POW),
    *(unary.NEG, unary.SQUARE, unary.CUBE, unary.SQRT, unary.RSQRT, unary.RECIPROCAL),
    *(unary.EXP, unary.TANH, unary.SIGMOID, unary.ERF),
}
LOGISTIC = {unary.TANH, unary.SIGMOID, unary.EXP}  # each can spell the others
SCALES = np.array([0, 1e-24, 1e-6, 1e-3, 0.1, 1, 3, 1e3])[:, None]  # the first reveal a tiny eps
ORDINARY = np.s_[-3:]  # the rows on which a near miss still comes close


class Read(NamedTuple):
    node: Node
    position: int


class Region(NamedTuple):
    """Nodes that compute the last one's result from one tensor of its shape, and some vectors."""

    nodes: list[Node]  # the last first
    x: Read
    vectors: list[Read]

    @property
    def sums(self) -> bool:
        return any(node.op is SUM for node in self.nodes)

    @property
    def can_be_judged(self) -> bool:
        """Its inputs are apart, and no inner value is narrower than both ends, as on purpose."""
        x, *vectors = (node.inputs[index] for node, index in (self.x, *self.vectors))
        sizes = [node.outputs[0].layout.dtype.itemsize for node in self.nodes]
        are_apart = len({place.slot for place in (x, *vectors)}) == 1 + len(vectors)
        return (
            are_apart and len(vectors) <= 2 and min(sizes) >= min(sizes[0], x.layout.dtype.itemsize)
        )

    def evaluate(self, x: Array, vectors: Mapping[Read, Array]) -> Array:
        given = {self.x: x, **vectors}
        values = {node.inputs[index].slot: array for (node, index), array in given.items()}
        with np.errstate(all="ignore"):
            for node in reversed(self.nodes):
                inputs = [
                    values[v.slot] if type(v) is Place else np.float64(v) for v in node.inputs
                ]
                function: Any = functools.partial(np.sum, axis=-1, keepdims=True)
                function = function if node.op is SUM else node.op.reference
                result: Array = function(*inputs)
                values[node.outputs[0].slot] = result
        return result

    @property
    def tolerance(self) -> float:
        """A constant may be cut to eight digits, unless the result can show it."""
        return 1e-13 if self.nodes[0].outputs[0].layout.dtype is dtypes.float64 else 3e-8

    def input(self, match: Match) -> Tensor:
        """x, in a type as wide as the result's."""
        x: Tensor = match.inputs(self.x.node)[self.x.position]
        return x.to(dtypes.promote_types(x.dtype, self.nodes[0].outputs[0].layout.dtype))


def _agree(found: Array, expected: Array, tolerance: float) -> bool:
    allowed = tolerance * np.nan_to_num(np.abs(expected).max(-1, keepdims=True))
    both_nan = np.isnan(found) & np.isnan(expected)
    return bool((both_nan | (np.abs(found - expected) <= allowed)).all())


def _is_vector(place: Place, reader: Node, shape: Shape) -> bool:
    """Whether it is the same for each row."""
    own = place.layout.shape
    is_row = own != shape and own[-1:] == shape[-1:] and place.layout.numel == shape[-1]
    return is_row and reader.outputs[0].layout.shape == shape


def _is_analytic(node: Node, shape: Shape) -> bool:
    """Whether it works on rows of `shape`, or on a number per row."""
    places = node.reads + node.writes
    if node.op not in ANALYTIC or not all(x.layout.dtype.is_floating_point for x in places):
        return False
    if node.op is SUM:
        return (node.settings["dims"], node.reads[0].layout.shape) == ((len(shape) - 1,), shape)
    shapes = {x.layout.shape for x in places if not _is_vector(x, node, shape)}
    return bool(node.reads) and (shapes <= {shape, (*shape[:-1], 1)} or shapes == {shape[:-1]})


def _is_read_as_made(read: Place, made: Place) -> bool:
    """Only dimensions of size one may come and go."""
    steps = {tuple(step for step in steps_of(x.layout) if step[0] > 1) for x in (read, made)}
    return read.fills_slot and len(steps) == 1


def _regions(match: Match, last: Node) -> Iterator[Region]:
    """Those that end at `last`, from the smallest."""
    result = last.outputs[0].layout
    if not (result.shape and result.numel and _is_analytic(last, result.shape)):
        return
    nodes: list[Node] = []
    inputs: dict[tuple[Place, Any], Read] = {}  # by value and history
    vectors: dict[tuple[Place, Any], Read] = {}
    node: Node | None = last
    while node is not None and len(nodes) < MOST_NODES:
        nodes.append(node)
        for key in [key for key in inputs if key[0].slot is node.outputs[0].slot]:
            if not _is_read_as_made(key[0], node.outputs[0]):
                return
            del inputs[key]
        for index, place in enumerate(node.inputs):
            if type(place) is Place:
                kind = vectors if _is_vector(place, node, result.shape) else inputs
                kind.setdefault((place, strong(node.input_edges[index])), Read(node, index))
        if [place.layout.shape for place, _ in inputs] == [result.shape]:
            region = Region(nodes.copy(), next(iter(inputs.values())), list(vectors.values()))
            if region.can_be_judged:
                yield region
        makers = (match._maker(*read) for read in inputs.values())
        analytic = (x for x in makers if x and _is_analytic(x, result.shape))
        node = max(analytic, key=lambda maker: maker.position, default=None)


class Norm(NamedTuple):
    weight: Read | None
    shift: Read | None
    eps: float
    rms: bool


def _as_norm(region: Region, match: Match) -> Norm | None:
    random, width = np.random.default_rng(0), region.nodes[0].outputs[0].layout.shape[-1]
    x = SCALES * (
        random.standard_normal((len(SCALES), width)) + (-1) ** np.arange(len(SCALES))[:, None]
    )
    vectors = {read: random.standard_normal(width) for read in region.vectors}
    added = (v for node in region.nodes if node.op is arithmetic.ADD for v in node.inputs)
    numbers = [float(v) for v in added if type(v) is not Place and v > 0]
    epsilons = [0.0, *numbers, *(v / width for v in numbers)]  # added to a mean, or to a sum
    found = region.evaluate(x, vectors)
    roles = set(itertools.permutations([*region.vectors, None, None][:2]))
    for rms, eps, (weight, shift) in itertools.product((False, True), epsilons, roles):
        centred = x if rms else x - x.mean(-1, keepdims=True)
        with np.errstate(invalid="ignore"):
            normalised = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps)
        expected = normalised * (vectors[weight] if weight else 1) + (
            vectors[shift] if shift else 0
        )
        if _agree(found, expected, region.tolerance):
            return Norm(weight, shift, eps, rms)
        if _agree(found[ORDINARY], expected[ORDINARY], 1 / width):
            last_sum = next(node for node in region.nodes if node.op is SUM)
            match.miss(last_sum, "only a biased variance with eps under the root is a known norm")
    return None


class NormByHand(Pass):
    name = "norm_by_hand"

    def _possible_ends(self, graph: Graph) -> set[Node]:
        return graph.following(lambda node: node.op is SUM, MOST_NODES)

    def rewrite(self, node: Node, match: Match) -> bool:
        regions = [x for x in _regions(match, node) if x.sums]
        if not regions or node.outputs[0].layout.shape[-1] < 3:  # too few to tell functions apart
            return False
        found = ((region, _as_norm(region, match)) for region in reversed(regions))
        return any(norm and self._fuse(region, norm, match) for region, norm in found)

    @staticmethod
    def _fuse(region: Region, norm: Norm, match: Match) -> bool:
        def fused() -> Tensor:
            weight, shift = (
                read and match.inputs(read.node)[read.position].flatten().contiguous()
                for read in (norm.weight, norm.shift)
            )
            return NORM(region.input(match).contiguous(), weight, shift, eps=norm.eps, rms=norm.rms)

        return match.replace(region.nodes, fused)


class ActivationByHand(Pass):
    name = "activation_by_hand"

    def _possible_ends(self, graph: Graph) -> set[Node]:
        return graph.following(lambda node: node.op in {unary.ERF, *LOGISTIC}, MOST_NODES)

    def rewrite(self, node: Node, match: Match) -> bool:
        regions = [x for x in _regions(match, node) if not (x.sums or x.vectors)]
        x = SCALES * np.linspace(-2.9, 3.1, 16)
        for region, name in itertools.product(reversed(regions), ("gelu_tanh", "silu", "gelu")):
            op = ACTIVATIONS[name].forward
            curves = {unary.ERF} if name == "gelu" else LOGISTIC
            if curve := next((each for each in region.nodes if each.op in curves), None):
                assert op.reference is not None
                with np.errstate(over="ignore"):
                    found, expected = region.evaluate(x, {}), op.reference(x)
                if _agree(found, expected, region.tolerance):
                    return match.replace(region.nodes, lambda: op(region.input(match)))  # noqa: B023
                if _agree(found, expected, 1e-3):
                    match.miss(curve, f"it is close to {name}, but a constant needs more digits")
        return False
