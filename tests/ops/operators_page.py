"""Writes docs/operators.md from the table of ops: python -m tests.ops.operators_page

It watches each entry's typical sample run on the CPU, where small tensors build no kernel.
"""

import dataclasses
import inspect
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import minifw
from minifw.core.op import Op, View
from minifw.core.state import state
from minifw.kernels.cuda.planners import PLANNERS
from minifw.ops.elementwise import FUSION_GROUP
from minifw.ops.fusion_group import TRACED_GROUP
from minifw.ops.joining import CAT, CAT_AT_ONCE
from tests.ops.running import Case, as_list, function_of, resolve
from tests.ops.table import TABLE
from tests.ops.table.entry import COMPLEX, FLOATS, INTEGERS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
COMMAND = "python -m tests.ops.operators_page"
INTRODUCTION = f"""\
# Operators

This page is generated from the table of ops in `tests/ops/table/`, by `{COMMAND}`.
Names are under `minifw`, and `F` is `minifw.nn.functional`. Methods that repeat a function, and
in-place forms, are mostly left out.

- **Devices** are those that the table tests the op on.
- **Dtypes** are those that it tests; an op may take more. *Floats* are float16, bfloat16, float32
  and float64. *Integers* are uint8, int8, int16, int32 and int64. *Complex* is complex64 and
  complex128.
- **Gradient** and **Runs as** are observed in a typical call. *Own kernel* is a single op with a
  CUDA kernel, minifw's or a library's. A *composite* is several ops, which may have kernels made
  for them: `F.conv2d` is a convolution, and then its bias. *No kernel* is a view, or a call that
  computes nothing.
"""
GROUPS = {"floats": FLOATS, "integers": INTEGERS, "bool": ("bool",), "complex": COMPLEX}
HANDS_ON_TO = {CAT: CAT_AT_ONCE, TRACED_GROUP: FUSION_GROUP}


@dataclasses.dataclass
class Call:
    ops: list  # those that it launches itself, not those of their definitions
    result: object = None


def code_of(name):
    function = resolve(minifw, name)
    return getattr(inspect.unwrap(getattr(function, "fget", function)), "__code__", None)


def observe(entry, name):
    """The first call of `name` in the typical sample. An entry's `call` may do more around it."""
    sample = entry.samples[0]
    arguments, _ = Case(sample, entry.dtypes[0]).arguments(minifw, "cpu")
    code, ops, applying, starts, calls = code_of(name), [], [], {}, []

    def watch(frame, event, result):
        if event == "call" and frame.f_code is code:
            starts[frame] = len(ops)
        elif event == "return" and frame in starts:
            calls.append(Call(ops[starts.pop(frame) :], result))
        elif frame.f_code is Op.apply.__code__ and event == "call":
            if not applying and state.tracer is None:
                ops.append(frame.f_locals["self"])
            applying.append(frame)
        elif frame.f_code is Op.apply.__code__ and event == "return":
            applying.pop()

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function_of(entry, minifw)(*arguments.args, **arguments.kwargs)
    finally:
        sys.setprofile(previous)
    call = calls[0] if calls else Call(ops, result)
    if not isinstance(call.result, minifw.Tensor):  # `__setitem__` returns nothing, for one
        call.result = result
    return call


def runs_as(call):
    ops = [HANDS_ON_TO.get(op, op) for op in call.ops if not isinstance(op, View)]
    if not ops:
        return "no kernel"
    return "own kernel" if len(ops) == 1 and ops[0].kernel in PLANNERS else "composite"


def tested_dtypes(entry):
    """A sample whose tensors all have dtypes of their own ignores the one under test."""
    for sample in entry.samples:
        own = [x.dtype for x in sample.inputs()]
        yield from own[:1] if own and all(own) else set(entry.dtypes) & set(sample.only)


def in_words(dtypes):
    words = []
    for group, members in GROUPS.items():
        words += [group] if dtypes >= set(members) else sorted(dtypes & set(members))
    return ", ".join(words)


def row(name, entries):
    """The entry without a label, if there is one, shows the typical call."""
    calls = [observe(entry, name) for entry in sorted(entries, key=lambda x: x.name != name)]
    results = [result for call in calls for result in as_list(call.result)]
    gradient = "yes" if any(getattr(x, "requires_grad", False) for x in results) else "no"
    dtypes = in_words({dtype for entry in entries for dtype in tested_dtypes(entry)})
    return f"| `{name}` | CPU, CUDA | {dtypes} | {gradient} | {runs_as(calls[0])} |"


def page():
    sections = defaultdict(lambda: defaultdict(list))
    for entry in TABLE:
        for name in entry.name.split()[0], *entry.also:
            sections[name.rpartition(".")[0]][name].append(entry)
    lines = [INTRODUCTION]
    for space, names in sorted(sections.items()):
        lines += [f"## {space or 'minifw'}\n", "| Name | Devices | Dtypes | Gradient | Runs as |"]
        lines += ["|---|---|---|---|---|", *(row(name, names[name]) for name in sorted(names)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
