"""Keeping one module's tensors equal on all ranks: at the start, and in each backward pass."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from minifw._tensor import Tensor
from minifw.core.state import Mode, interrupt_trace, process, state
from minifw.core.tape import Leaf
from minifw.distributed._collectives import gathered, start
from minifw.distributed._group import ProcessGroup
from minifw.ops import collectives
from minifw.ops.creation import tensor, zeros_like

Named = dict[str, Tensor]
AVERAGING = "averaging gradients"
AVERAGING_WITHOUT_FORWARD = (
    "a backward with no forward through DistributedDataParallel, which on one rank needs no_sync()"
)


def _in_buckets(tensors: Named, most_bytes: int) -> Iterator[Named]:
    """In order, each of one device and dtype."""
    filling: dict[Any, Named] = {}
    sizes: dict[Any, int] = {}
    for name, x in tensors.items():
        kind = x._storage.backend, x._layout.dtype
        filling.setdefault(kind, {})[name] = x
        sizes[kind] = sizes.get(kind, 0) + x.nbytes
        if sizes[kind] >= most_bytes:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


def _described(name: str, x: Tensor) -> str:
    order = [dim for dim in x._layout.order if x.shape[dim] > 1]
    remarks = [
        *[f"its dimensions in the order {order}"] * (order != sorted(order)),
        *["no gradient"] * (not x.requires_grad),
    ]
    kind = f"{name} of {tuple(x.shape)} {x.dtype.name} on {x.device.type}"
    return f"{kind} with {' and '.join(remarks)}" if remarks else kind


class Replica:
    """This rank's copy of a module. It is the listener of the module's parameters."""

    _unguarded = ("has_run_forward",)

    def __init__(
        self, module: Any, ignored: Collection[str], bucket_bytes: int, is_static: bool
    ) -> None:
        self.module, self.ignored = module, frozenset(ignored)
        self.bucket_bytes, self.is_static = bucket_bytes, is_static
        self.is_on = self.shares_buffers = True
        self.has_run_forward = False  # through the wrapper, since the last averaging
        self.never_used: frozenset[str] = frozenset()  # the parameters that a static graph lacks

    def _own(self, tensors: Iterable[tuple[str, Tensor]]) -> Named:
        return {name: x for name, x in tensors if name not in self.ignored}

    def parameters(self) -> Named:
        return self._own(self.module.named_parameters())

    def shared_buffers(self) -> Named:
        """All, changed or not: each rank may change others, and all must send the same."""
        return self._own(self.module.named_buffers()) if self.shares_buffers else {}

    def listen(self) -> None:
        for x in self.parameters().values():
            x._own_leaf().listener = self

    def stop_listening(self) -> None:
        for x in self.parameters().values():
            if x._own_leaf().listener is self:
                x._own_leaf().listener = None

    def check_alike(self, tensors: Named) -> None:
        own = list(itertools.starmap(_described, tensors.items()))
        first, *others = gathered("DistributedDataParallel", own)
        for rank, other in enumerate(others, 1):
            for expected, found in itertools.zip_longest(first, other, fillvalue="nothing more"):
                if found != expected:
                    raise RuntimeError(
                        "DistributedDataParallel: the ranks' models differ. "
                        f"Rank 0 has {expected}, where rank {rank} has {found}."
                    )

    def start_broadcast(self, tensors: Named, purpose: str) -> None:
        # Through `.data`, since a backward that is still to come may have saved one of them.
        for bucket in _in_buckets(tensors, self.bucket_bytes):
            targets = [x.data for x in bucket.values()]
            start("broadcast", process.group, targets, root=0, purpose=purpose)

    def note_forward(self, has_run: bool) -> None:
        action = functools.partial(setattr, self, "has_run_forward", has_run)
        if state.tracer is None:
            action()
        else:
            state.tracer.repeat(action, ())

    def before_forward(self) -> None:
        self.note_forward(True)
        if self.is_on and process.group is not None and (buffers := self.shared_buffers()):
            self.start_broadcast(buffers, "sharing the buffers before forward")
            collectives.finish_all()

    def __call__(self) -> Averaging | Silence:
        is_wanted = self.is_on and process.group is not None
        return Averaging(self, process.group) if is_wanted else Silence()


class Silence:
    def filled(self, leaf: Leaf) -> None:
        pass

    def finish(self) -> None:
        pass


class Averaging:
    """One backward pass. A bucket leaves when it is full and all before it have left.

    It carries a flag per parameter, which tells a rank that has no gradient whether any has.
    """

    def __init__(self, replica: Replica, group: ProcessGroup) -> None:
        collectives.finish_all()  # a backward inside another may meet gradients that are under way
        self._replica, self._group = replica, group
        # Or one rank's own backward would be averaged with the others' next training step.
        self._purpose = AVERAGING if replica.has_run_forward else AVERAGING_WITHOUT_FORWARD
        wanted = {
            name: x
            for name, x in reversed(replica.parameters().items())  # as backward reaches them
            if x.requires_grad and name not in replica.never_used
        }
        buckets = _in_buckets(wanted, replica.bucket_bytes)
        self._waiting = deque((x, {p._own_leaf() for p in x.values()}) for x in buckets)
        self._filled: set[Leaf] = set()
        self._in_doubt: list[tuple[Named, list[Tensor], Tensor]] = []

    def filled(self, leaf: Leaf) -> None:
        self._filled.add(leaf)
        while self._waiting and self._waiting[0][1] <= self._filled:
            self._send(self._waiting.popleft()[0])

    def _send(self, bucket: Named) -> None:
        has_grad = [x.grad is not None for x in bucket.values()]
        if not all(has_grad):
            interrupt_trace("it leaves a parameter of DistributedDataParallel without a gradient")
        with Mode(grad_enabled=False):
            grads = list(map(_dense_grad, bucket.values()))
            flags = grads[0].new_ones(len(grads))
            if not all(has_grad):
                flags.copy_(tensor(has_grad, device=flags.device))
                self._in_doubt.append((bucket, grads, flags))
        tensors, route = [*grads, flags], self._group._may_use_nccl
        settings: dict[str, Any] = {"kind": "all_reduce", "reduce": "AVG", "purpose": self._purpose}
        collectives.start(tensors, tensors, may_use_nccl=route, **settings)

    def finish(self) -> None:
        replica = self._replica
        while self._waiting:
            self._send(self._waiting.popleft()[0])
        replica.start_broadcast(replica.shared_buffers(), "sharing the buffers after backward")
        collectives.finish_all()
        replica.note_forward(False)
        if replica.never_used:
            self._check_still_unused(replica.parameters())
        for bucket, grads, flags in self._in_doubt:
            for (name, x), grad, share in zip(bucket.items(), grads, flags.tolist(), strict=True):
                if share:
                    x.grad = grad
                elif replica.is_static:
                    replica.never_used |= {name}

    def _check_still_unused(self, parameters: Mapping[str, Tensor]) -> None:
        for name in self._replica.never_used:
            if parameters[name].grad is not None:
                raise RuntimeError(
                    f"DistributedDataParallel: static_graph=True, but {name} got a gradient after "
                    "a step in which it got none."
                )


def _dense_grad(parameter: Tensor) -> Tensor:
    """Its gradient, in an order of memory that all ranks share, or else zeros."""
    grad, layout = parameter.grad, parameter._layout.like()
    if grad is None:
        return zeros_like(parameter)
    if grad._layout != layout:
        grad = parameter.grad = grad._copied_as(layout)
    return grad
