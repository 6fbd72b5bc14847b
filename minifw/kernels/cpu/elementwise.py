"""Launches map.cpp: large elementwise ops, copies and fusion groups."""

from __future__ import annotations

import math

from minifw.core.backend import Backend, Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cpu.accepting import takes_map
from minifw.kernels.cpu.native import Kernel
from minifw.kernels.shaping import map_dimensions, tensors_of
from minifw.kernels.source import step_lines


def plan_map(backend: Backend, signature: Signature) -> Plan | None:
    if not takes_map(tensors_of(signature)):
        return None
    formula, count = signature.settings["formula"], len(signature.inputs)
    sizes, steps = map_dimensions(signature)
    set_up, reads, writes = [], [], []
    for n, kind in enumerate(signature.inputs + signature.outputs):
        word = f"args.operands[{n}]"
        if not isinstance(kind, Layout):
            set_up.append(f"const auto v{n} = {word}.{'real' if kind is float else 'integer'};")
            continue
        # Bytes vectorise where bools do not, and a step of 0 or 1 does where a variable does not.
        element = kind.dtype.name
        stored = "uint8" if element == "bool" else element
        step = steps[n][-1] if steps[n][-1] < 2 else f"args.dims[0].steps[{n}]"
        set_up.append(f"auto* const p{n} = ({stored}*){word}.pointer + offsets[{n}];")
        set_up.append(f"const int64 step{n} = {step};")
        if n < count:
            reads.append(f"const {element} v{n} = p{n}[i * step{n}];")
        else:
            writes.append(f"p{n}[i * step{n}] = convert<{element}>(v{formula.outputs[n - count]});")
    body = reads + step_lines(formula, count) + writes
    kernel = Kernel(
        "map", "map", OPERANDS=len(steps), SET_UP=" ".join(set_up), STEPS=" ".join(body)
    )
    dims = reversed(list(zip(sizes, *steps, strict=True)))
    fields = math.prod(sizes), len(sizes), *(field for dim in dims for field in dim)
    return Plan(lambda arguments: kernel(*arguments[:-1], *fields))
