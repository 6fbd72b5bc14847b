"""Trace a step once, rewrite it into fused kernels, plan its memory, and replay it.

`function` keeps the recordings of one function. To make one, `tracing` runs the step while `tracer`
builds its `graph` and `reach` finds the Python state that needs `guards`. `obstacles` judges the
trace. `recorder` has `passes` rewrite it and `program` turn it into launches. `recording` replays
it, and `backward` does so for the gradients of its results.

What is public here serves to list the passes, and to write more.
"""

from minifw.compiler.graph import Node
from minifw.compiler.passes.base import Pass
from minifw.compiler.passes.matching import Match
from minifw.compiler.passes.pipeline import list_passes, register_pass, unregister_pass
from minifw.core.missing import module_getattr

__all__ = ["Match", "Node", "Pass", "list_passes", "register_pass", "unregister_pass"]
__getattr__ = module_getattr(__name__)
