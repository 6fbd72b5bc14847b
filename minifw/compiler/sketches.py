"""A traced graph as a drawing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from minifw.compiler.graph import Node
from minifw.compiler.places import Origin, Slot
from minifw.core.drawing import Drawing, summary

TITLES = {Origin.ARGUMENT: "argument", Origin.FEED: "from the host"}


def sketch(nodes: Iterable[Node]) -> Drawing:
    """It holds only words, so it keeps no tensor alive and later passes do not change it."""
    drawing = Drawing()
    writers: dict[Slot, list[Hashable]] = {}
    for number, node in enumerate(nodes):
        for place in node.reads:
            if place.slot not in writers:
                key = number, len(writers)
                title = TITLES.get(place.slot.origin, "tensor")
                drawing._add(key, title, summary(place.layout), "value")
                writers[place.slot] = [key]
        formula = node.settings.get("formula")
        title = f"{node.name} of {len(formula.steps)}" if formula else node.name
        sources = [writer for place in node.reads for writer in writers[place.slot]]
        kind = "backward" if node.phase else "forward"
        largest = max((place.layout for place in node.writes), key=lambda layout: layout.numel)
        drawing._add(number, title, summary(largest), kind, sources)
        for place in node.writes:
            earlier = [] if place.fills_slot else writers.get(place.slot, [])
            writers[place.slot] = [*earlier, number]
    return drawing
