"""What every pass has: a name, a count, and a check of the back end."""

from __future__ import annotations

from dataclasses import dataclass, field

from minifw.compiler.graph import Graph
from minifw.core.backend import Backend


@dataclass
class Report:
    counts: dict[str, int] = field(default_factory=dict)  # per pass, the places that it rewrote
    near_misses: list[str] = field(default_factory=list)


class Pass:
    name: str
    kernel: str | None = None  # the kernel without which the pass gains nothing

    def suits(self, backend: Backend) -> bool:
        return self.kernel is None or self.kernel in backend.planners


class LatePass(Pass):
    """Runs on the whole step, after backward has been traced."""

    def run(self, graph: Graph) -> int:
        """Rewrite the graph, and return how many times."""
        raise NotImplementedError
