"""Keeping one module's tensors equal on all ranks: at the start, and in each backward pass."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from minifw._tensor import Tensor
from minifw.core.state import Mode, interrupt_trace, process
from minifw.core.tape import Leaf
from minifw.distributed._collectives import gathered, start
from minifw.distributed._group import ProcessGroup
from minifw.ops import collectives
from minifw.ops.creation import tensor, zeros_like

Named = dict[str, Tensor]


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

    def __init__(
        self, module: Any, ignored: Collection[str], bucket_bytes: int, is_static: bool
    ) -> None:
        self.module, self.ignored = module, frozenset(ignored)
        self.bucket_bytes, self.is_static = bucket_bytes, is_static
        self.is_on = True
        self.shared_buffers: frozenset[str] = frozenset()  # rank 0 sends them after each backward
        self.never_used: frozenset[str] = frozenset()  # the parameters that a static graph lacks

    def _own(self, tensors: Iterable[tuple[str, Tensor]]) -> Named:
        return {name: x for name, x in tensors if name not in self.ignored}

    def parameters(self) -> Named:
        return self._own(self.module.named_parameters())

    def buffers(self) -> Named:
        return self._own(self.module.named_buffers())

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

    def start_broadcast(self, tensors: Named) -> None:
        # Through `.data`, since a backward that is still to come may have saved one of them.
        for bucket in _in_buckets(tensors, self.bucket_bytes):
            start("broadcast", process.group, [x.data for x in bucket.values()], root=0)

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
        tensors, route = [*grads, flags], self._group.may_use_nccl
        collectives.start(tensors, tensors, may_use_nccl=route, kind="all_reduce", reduce="AVG")

    def finish(self) -> None:
        replica = self._replica
        while self._waiting:
            self._send(self._waiting.popleft()[0])
        if replica.shared_buffers:
            buffers = replica.buffers().items()
            replica.start_broadcast({n: x for n, x in buffers if n in replica.shared_buffers})
        collectives.finish_all()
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
