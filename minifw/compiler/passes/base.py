"""What every pass has: a name, a count, and a check of the back end."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from minifw.compiler.graph import Graph, Node
from minifw.core.backend import Backend
from minifw.core.drawing import Drawing

if TYPE_CHECKING:
    from minifw.compiler.passes.matching import Match


@dataclass
class Report:
    counts: dict[str, int] = field(default_factory=dict)  # per pass, the places that it rewrote
    near_misses: list[str] = field(default_factory=list)
    unfused: Drawing | None = None  # the graph before any pass


class BasePass:
    name: str
    devices: Collection[str] = ("cpu", "cuda")
    _kernel: str | None = None  # the kernel without which the pass gains nothing

    def _suits(self, backend: Backend) -> bool:
        has_kernel = self._kernel is None or self._kernel in backend.planners
        return has_kernel and backend.device.type in self.devices


class Pass(BasePass):
    """Finds a pattern among a step's ops, before their backward is traced.

    A subclass sets `name`, and `devices` if it suits only some.
    """

    def rewrite(self, node: Node, match: Match) -> bool:
        """Fuse the pattern that ends at `node`, and say whether there was one.

        It is asked of each node, from the last to the first, so that a match is as long as can be.
        """
        raise NotImplementedError

    def _possible_ends(self, graph: Graph) -> Iterable[Node]:
        """A pass that is slow to say no narrows these down."""
        return graph


class LatePass(BasePass):
    """Runs on the whole step, after backward has been traced."""

    def run(self, graph: Graph) -> int:
        """Rewrite the graph, and return how many times."""
        raise NotImplementedError
