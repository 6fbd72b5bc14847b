"""A graph that draws itself as SVG, from the top down in layers."""

from __future__ import annotations

import html
import itertools
import statistics
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from minifw.core.layout import Layout
from minifw.core.tape import Leaf, Record

CHARACTER, BOX_HEIGHT, LAYER_HEIGHT, GAP = 6.7, 34, 58, 12  # pixels
FILLS = {"value": "#fdf0d5", "forward": "#dcebfa", "backward": "#e3f3df"}
SWEEPS = 4


@dataclass(eq=False)
class Box:
    """An op or a value. One without a title only leads an edge through a layer."""

    title: str = ""
    detail: str = ""
    kind: str = "forward"
    sources: list[Box] = field(default_factory=list)
    layer: int = 0
    x: float = 0  # of its middle

    @property
    def width(self) -> float:
        return 14 + CHARACTER * max(len(self.title), len(self.detail)) if self.title else 0


def summary(layout: Layout) -> str:
    return f"{layout.dtype.name} {list(layout.shape)}"


def _layers(boxes: list[Box]) -> list[list[Box]]:
    """Copies of the boxes in layers, with blank ones so that no edge skips a layer."""
    copies = {box: Box(box.title, box.detail, box.kind) for box in boxes}
    for box, own in copies.items():
        own.sources = [copies[source] for source in box.sources]
        own.layer = 1 + max((source.layer for source in own.sources), default=-1)
    first_uses: dict[Box, int] = {}
    for box in copies.values():
        for source in box.sources:
            first_uses[source] = min(first_uses.get(source, box.layer), box.layer)
    for box, layer in first_uses.items():
        if not box.sources:  # a weight goes just above its first user
            box.layer = layer - 1
    blanks: dict[tuple[Box, int], Box] = {}
    for box in copies.values():
        for index, source in enumerate(box.sources):
            for layer in range(source.layer + 1, box.layer):
                blank = Box(sources=[box.sources[index]], layer=layer)
                box.sources[index] = blanks.setdefault((source, layer), blank)
    layers: list[list[Box]] = [[] for _ in range(1 + max(x.layer for x in copies.values()))]
    for box in (*copies.values(), *blanks.values()):
        layers[box.layer].append(box)
    return layers


def _arrange(layer: list[Box], neighbours: dict[Box, list[Box]]) -> None:
    """Put each box as near to the mean of its neighbours as the others allow."""
    wanted = {box: statistics.fmean(x.x for x in neighbours.get(box) or [box]) for box in layer}
    layer.sort(key=wanted.__getitem__)
    edge = -float("inf")
    for box in layer:
        box.x = max(wanted[box], edge + GAP + box.width / 2)
        edge = box.x + box.width / 2
    drift = statistics.fmean(box.x - wanted[box] for box in layer)
    for box in layer:
        box.x -= drift


def _top(box: Box) -> float:
    return GAP + LAYER_HEIGHT * box.layer


def _edge_svg(source: Box, target: Box) -> str:
    start, end = _top(source) + BOX_HEIGHT, _top(target)
    middle = (start + end) / 2
    path = f"M{source.x:.0f} {start}C{source.x:.0f} {middle} {target.x:.0f} {middle} "
    path += f"{target.x:.0f} {end}" + ("m-3-5l3 5l3-5" if target.title else f"v{BOX_HEIGHT}")
    return f'<path d="{path}" fill="none" stroke="#777"/>'


def _box_svg(box: Box) -> str:
    x, top = f"{box.x:.0f}", _top(box)
    return (
        f'<rect x="{box.x - box.width / 2:.0f}" y="{top}" width="{box.width:.0f}" '
        f'height="{BOX_HEIGHT}" rx="5" fill="{FILLS[box.kind]}" stroke="#777"/>'
        f'<text x="{x}" y="{top + 14}" font-weight="bold">{html.escape(box.title)}</text>'
        f'<text x="{x}" y="{top + 28}" fill="#444">{html.escape(box.detail)}</text>'
    )


class Drawing:
    """A picture of a graph. A notebook shows it, `svg()` is its text, and `print` lists it."""

    def __init__(self) -> None:
        self._boxes: dict[Hashable, Box] = {}

    def _add(
        self, key: Hashable, title: str, detail: str, kind: str, sources: Iterable[Hashable] = ()
    ) -> None:
        """Its sources must have been added."""
        self._boxes[key] = Box(
            title, detail, kind, [self._boxes[x] for x in dict.fromkeys(sources)]
        )

    def svg(self) -> str:
        layers = _layers(list(self._boxes.values()) or [Box("nothing")])
        boxes = list(itertools.chain(*layers))
        users: dict[Box, list[Box]] = {}
        for box in boxes:
            for source in box.sources:
                users.setdefault(source, []).append(box)
        for _ in range(SWEEPS):
            for layer in layers:
                _arrange(layer, {box: box.sources for box in layer})
            for layer in reversed(layers):
                _arrange(layer, users)
        left = min(box.x - box.width / 2 for box in boxes) - GAP
        width = max(box.x + box.width / 2 for box in boxes) + GAP - left
        height = _top(layers[-1][0]) + BOX_HEIGHT + GAP
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
            f'viewBox="{left:.0f} 0 {width:.0f} {height}" style="background:white" '
            'font-family="monospace" font-size="11" text-anchor="middle">'
            + "".join(_edge_svg(source, box) for box in boxes for source in box.sources)
            + "".join(_box_svg(box) for box in boxes if box.title)
            + "</svg>"
        )

    _repr_svg_ = svg

    def __repr__(self) -> str:
        numbers = {box: f"%{number}" for number, box in enumerate(self._boxes.values())}
        lines = []
        for box, name in numbers.items():
            sources = ", ".join(numbers[source] for source in box.sources)
            lines.append(f"{name} = {box.title}({sources})  {box.detail}")
        return "\n".join(lines)


def tape_drawing(last: Record) -> Drawing:
    """The history that ends in a record, with the layouts of the values between its steps."""
    details, unvisited = {last: ""}, [last]
    while unvisited:
        record = unvisited.pop()
        for edge, layout in zip(record.edges, record.layouts, strict=True):
            if edge is not None and edge[0] not in details:
                details[edge[0]] = summary(layout)
                unvisited.append(edge[0])
    drawing = Drawing()
    for record in sorted(details, key=lambda record: (bool(record.edges), record.sequence)):
        title, kind = ("leaf", "value") if isinstance(record, Leaf) else (record.name(), "forward")
        drawing._add(record, title, details[record], kind, (x[0] for x in record.edges if x))
    return drawing
