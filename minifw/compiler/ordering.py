"""Which launches must wait for which, so that the rest can run side by side."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minifw.compiler.graph import Node
from minifw.compiler.places import Slot
from minifw.core.backend import Plan

BAD_INDEX_FLAG = object()


def waits_of(
    steps: Sequence[tuple[Node, Plan]], offsets: Mapping[Slot | Node, int]
) -> list[list[int]]:
    """For each step, the earlier ones that touch its memory, where one of the two writes.

    `offsets` places slots and nodes' workspaces in the arena, where they may share bytes.
    """
    starts = sorted(set(offsets.values()))  # two ranges overlap only if one holds the other's start

    def regions(holder: Slot | Node, nbytes: int) -> Iterable[Any]:
        if holder not in offsets:
            return [holder] if nbytes else []
        first, end = offsets[holder], offsets[holder] + nbytes
        return starts[bisect.bisect_left(starts, first) : bisect.bisect_left(starts, end)]

    last_writer: dict[Any, int] = {}
    readers: defaultdict[Any, list[int]] = defaultdict(list)
    ancestors: list[int] = []  # per step, a bit for itself and all that it waits for
    waits = []
    for index, (node, plan) in enumerate(steps):
        read = {part for x in node.reads for part in regions(x.slot, x.slot.nbytes)}
        written = {part for x in node.writes for part in regions(x.slot, x.slot.nbytes)}
        written.update(regions(node, plan.workspace))
        # Checks may run beside each other, like readers, but not beside an op that heeds them.
        if node.op.checks_indices:
            read.add(BAD_INDEX_FLAG)
        if node.op.heeds_bad_indices:
            written.add(BAD_INDEX_FLAG)
        earlier = {last_writer[part] for part in read | written if part in last_writer}
        for part in written:
            earlier.update(readers.pop(part, ()))
            last_writer[part] = index
        for part in read - written:
            readers[part].append(index)

        direct, reached = [], 0
        for other in sorted(earlier, reverse=True):
            if not reached >> other & 1:
                direct.append(other)
                reached |= ancestors[other]
        ancestors.append(reached | 1 << index)
        waits.append(direct)
    return waits
