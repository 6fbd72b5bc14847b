"""A random program, and one run of it under either library."""

import dataclasses
import functools
import zlib

import numpy as np
import torch
import torch.utils.checkpoint
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

import minifw
from minifw.utils.checkpoint import checkpoint
from tests.ops.running import laid_out
from tests.oracle import dtype_name, make, numpy_type, values

CALLS = 3  # a trace and two replays, each with other arguments
REFUSALS = RuntimeError, IndexError, ValueError, TypeError


@dataclasses.dataclass(frozen=True)
class Given:
    """A tensor from outside the step. An argument is new at each call, and the others stay."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_argument: bool = False
    history: str | None = None  # "leaf", or "computed" from one
    layout: str | None = None
    indices: tuple[int, int] | None = None  # the range of its values
    distinct_along: int | None = None
    scale: float = 1
    view: str | None = None  # an expression that makes it from an earlier one

    def array(self, call):
        random = np.random.default_rng([zlib.crc32(self.name.encode()), call, *self.shape])
        if self.distinct_along is not None:
            return random.random(self.shape).argsort(self.distinct_along)
        if self.indices:
            return random.integers(*self.indices, self.shape)
        drawn = random.normal(size=self.shape) * self.scale
        return np.asarray(drawn > 0 if self.dtype == "bool" else drawn, numpy_type(self.dtype))

    def tensors(self, library, device, earlier, call=0):
        """The tensor that the step sees, and the one whose `.grad` it fills."""
        if self.view:
            return eval(self.view, {}, earlier), None
        leaf = laid_out(library, self.array(call), self.layout, device).detach()
        leaf.requires_grad_(self.history is not None)
        return (leaf * 1)[...] if self.history == "computed" else leaf, leaf


@dataclasses.dataclass
class Program:
    givens: list[Given]
    lines: list[str]
    templates: list[str]  # of the lines before the loss
    precision: str  # the coarsest float type in it

    @property
    def source(self):
        arguments = ", ".join(x.name for x in self.givens if x.is_argument)
        return "\n    ".join([f"def step({arguments}):", *self.lines])

    def __repr__(self):
        return "\n".join(["", *map(repr, self.givens), self.source])

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))


def narrowed_chunks(x, count, dim):
    """`chunk` as views that PyTorch lets a program write through."""
    sizes = [part.shape[dim] for part in x.chunk(count, dim)]
    return [x.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def halve_gradient(x):
    _ = x.grad_fn  # PyTorch crashes if the hook is what makes it renew a view's history
    x.register_hook(lambda grad: None if grad is None else grad * 0.5)


class AccurateMeans(TorchDispatchMode):
    """PyTorch's own definition of batch norm. Its kernel drifts as it sums a long batch."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_norm = op is torch.ops.aten.native_batch_norm.default
        return (decomposition_table[op] if is_norm else op)(*args, **kwargs or {})


def batch_norm_in_torch(*arguments):
    with AccurateMeans():
        return torch.nn.functional.batch_norm(*arguments)


def scope_for(library, device):
    """What a program may name. PyTorch is handed minifw's random numbers."""
    functional = library.nn.functional

    def mixed(function, *inputs):
        with library.autocast(device, library.bfloat16):
            return function(*inputs)

    def dropout_in_torch(x):
        functional.dropout(x)  # for its refusals
        kept = minifw.nn.functional.dropout(minifw.ones(tuple(x.shape)), 0.5)
        return (x * make(torch, values(kept)).to(x.dtype)).contiguous()  # as minifw's always is

    scope = {"lib": library, "F": functional, "mixed": mixed, "halve_gradient": halve_gradient}
    scope["batch_norm"] = batch_norm_in_torch if library is torch else functional.batch_norm
    scope["renew"] = lambda x: library is torch and x.grad_fn
    if library is torch:
        scope["checkpoint"] = functools.partial(
            torch.utils.checkpoint.checkpoint, use_reentrant=False
        )
        scope["rand"] = lambda shape: make(torch, values(minifw.rand(shape)))
        return scope | {"dropout": dropout_in_torch, "apart": torch.clone, "chunk": narrowed_chunks}
    scope["checkpoint"] = checkpoint
    scope["rand"] = functools.partial(minifw.rand, device=device)
    return scope | {"dropout": functional.dropout, "apart": lambda x: x, "chunk": minifw.chunk}


@dataclasses.dataclass
class Outcome:
    seen: dict = dataclasses.field(default_factory=dict)  # by label: (facts, values)
    refusal: Exception | None = None

    def note(self, label, tensor):
        if tensor is None:
            self.seen[label] = None, np.zeros(0)
        else:
            facts = tuple(tensor.shape), dtype_name(tensor), tensor.requires_grad
            self.seen[label] = facts, values(tensor).astype(np.float64)


def run(program, library, device, compile=lambda step: step):
    """All that can be seen after each call. Results are read last, so must outlive later calls."""
    minifw.manual_seed(0)
    scope, outcome, results = scope_for(library, device), Outcome(), {}
    tensors, leaves = {}, {}

    def renew(givens, call):
        for x in givens:
            tensors[x.name], leaves[x.name] = x.tensors(library, device, tensors, call)

    arguments = [x for x in program.givens if x.is_argument]
    renew([x for x in program.givens if not x.is_argument], 0)
    scope |= tensors
    exec(program.source, scope)
    step = compile(scope["step"])
    for call in range(CALLS):
        renew(arguments, call)
        try:
            loss, *others = step(*(tensors[x.name] for x in arguments))
            if "loss.backward()" not in program.source and loss.requires_grad:
                loss.backward()
        except REFUSALS as refusal:
            return Outcome(refusal=refusal)
        results |= {f"result {i} of call {call}": x for i, x in enumerate([loss, *others])}
        for name, leaf in leaves.items():
            outcome.note(f"{name} after call {call}", tensors[name])
            outcome.note(f"{name}.grad after call {call}", None if leaf is None else leaf.grad)
    for label, result in results.items():
        outcome.note(label, result)
    return outcome
