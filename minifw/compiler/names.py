"""What a piece of code can look up, read from its bytecode, and which code really ran."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

REFLECTION = frozenset({"vars", "setattr", "asdict", "astuple", "attrgetter", "__dict__"})
DYNAMIC_SCOPE = frozenset({"globals", "eval", "exec", "__import__"})
# The opcodes that follow `getattr` in `getattr(a.b, "name", default)`, which is no reflection.
_FIXED_GETATTR = re.compile(
    r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ (LOAD_ATTR )*)?(PRE)?CALL "
)


class Names(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]  # a relative one starts with its dots
    read: frozenset[str]  # attributes that are read or set, and strings, which may name one
    called: frozenset[str]  # as in `optimizer.step()`, which cannot be reading a counter `step`
    reflects: bool  # it computes the name of an attribute


def _is_method_call(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_METHOD" or "NULL|self" in instruction.argrepr


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Of the code itself, and not of the functions that it defines."""
    program = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    named = [x for x in program if x.opcode in dis.hasname]
    used = {x.argval for x in named if x.opname.endswith(("_GLOBAL", "_NAME"))}
    attributes = [x for x in named if not x.opname.endswith("_GLOBAL")]
    read = {x.argval for x in attributes if not _is_method_call(x)}
    read.update(x for x in code.co_consts if isinstance(x, str))
    # A class pattern follows its keywords, and an import its level and its list of names.
    for keywords, pattern in itertools.pairwise(program):
        if pattern.opname == "MATCH_CLASS":
            read.update(keywords.argval, ["__match_args__"] if pattern.arg else [])
    imports = (
        "." * program[index - 2].argval + instruction.argval
        for index, instruction in enumerate(program)
        if instruction.opname == "IMPORT_NAME"
    )
    after_getattr = (
        "".join(f"{x.opname} " for x in program[index + 1 : index + 16])
        for index, instruction in enumerate(program)
        if instruction.argval == "getattr" and instruction.opname == "LOAD_GLOBAL"
    )
    computes_name = not all(map(_FIXED_GETATTR.match, after_getattr))
    return Names(
        globals=frozenset(used),
        imports=frozenset(imports),
        read=frozenset(read),
        called=frozenset(x.argval for x in attributes if _is_method_call(x)),
        reflects=computes_name or not REFLECTION.isdisjoint(code.co_names),
    )


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    inner = (with_inner_code(x) for x in code.co_consts if isinstance(x, CodeType))
    return itertools.chain([code], *inner)


@functools.lru_cache(1024)
def own_attributes(kind: type) -> frozenset[str]:
    """The attributes that a class declares, or that its methods set on `self`."""
    methods = (x.__code__ for x in vars(kind).copy().values() if isinstance(x, FunctionType))
    program = itertools.chain.from_iterable(map(dis.get_instructions, methods))
    stored = (
        store.argval
        for load, store in itertools.pairwise(program)
        if store.opname == "STORE_ATTR" and load.argrepr.endswith("self")
    )
    return frozenset((*stored, *inspect.get_annotations(kind)))


class CodeThatRan:
    """While the guards hold, a step takes the same path, so other code cannot matter to it."""

    def __init__(self) -> None:
        self._codes: dict[int, CodeType] = {}
        self._is_known = False  # not under a debugger, which needs the same hook

    def __contains__(self, code: object) -> bool:
        return not self._is_known or id(code) in self._codes

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        codes = self._codes

        def note(frame: FrameType, event: str, argument: Any) -> None:
            code = frame.f_code
            codes[id(code)] = code

        if sys.gettrace() is None:
            sys.settrace(note)
        try:
            yield
        finally:
            self._is_known = sys.gettrace() is note
            if self._is_known:
                sys.settrace(None)
