"""Wraps a user's code in a function with named parameters, for CUDA and the CPU alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from minifw.core.backend import Signature
from minifw.core.formula import UserCode
from minifw.core.layout import Layout
from minifw.kernels.source import Verbatim


def _parameters(signature: Signature) -> Iterator[tuple[str, str, int | None]]:
    """Each one's type and name, and for an array its length."""
    code: UserCode = signature.settings["code"]
    for name, kind in zip(code.inputs + code.outputs, _described(signature), strict=True):
        if isinstance(kind, Layout):
            yield f"{'const ' * (name in code.inputs)}{kind.dtype.name}*", name, None
            yield "int64", f"{name}_numel", None
            yield "int64", f"{name}_shape", max(kind.ndim, 1)
        else:
            yield "float64" if kind is float else "int64", name, None


def _described(signature: Signature) -> tuple[Any, ...]:
    return signature.inputs + signature.outputs


def constants(signature: Signature, body: str) -> dict[str, Any]:
    """What the source needs: `T`, the struct `Args`, and `run_body(args)`."""
    members, declared = [], []
    for kind, name, length in _parameters(signature):
        members.append(f"{kind} {name}{f'[{length}]' if length else ''};")
        declared.append(f"const {kind}* {name}" if length else f"{kind} {name}")
    passed = ", ".join(f"args.{name}" for _, name, _ in _parameters(signature))
    lines = [
        f"struct Args {{ {' '.join(members)} }};",
        '#line 1 "header"',
        signature.settings["code"].header,
        f"INLINE void user_body({', '.join(declared)}) {{",
        '#line 1 "body"',
        body,
        "}",
        f"INLINE void run_body(const Args& args) {{ user_body({passed}); }}",
    ]
    first = next(x for x in signature.inputs if isinstance(x, Layout))
    return {"T": first, "USER": Verbatim("\n".join(lines))}


def fields(signature: Signature, arguments: Sequence[Any]) -> Iterator[Any]:
    for kind, argument in zip(_described(signature), arguments, strict=False):
        yield argument
        if isinstance(kind, Layout):
            yield from (kind.numel, *(kind.shape or (1,)))


def to_zero(signature: Signature, arguments: Sequence[Any]) -> list[tuple[int, int]]:
    """The address and size of each output that must start as zeros."""
    outputs = zip(arguments[len(signature.inputs) :], signature.outputs, strict=False)
    return [(pointer, x.nbytes) for pointer, x in outputs if signature.settings["zeroed"]]
