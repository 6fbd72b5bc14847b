"""Collectives through MPI: on the host's own memory, or on copies of another device's."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.storage import host_array
from minifw.core.world import World, join

LARGEST_PACKED = 1 << 20  # bytes: smaller tensors travel together, to share a message's latency
OF_BOOLS = {"SUM": "MAX", "PRODUCT": "MIN"}


def as_sent(signature: Signature) -> tuple[list[Layout], list[Layout], str | None]:
    """The sources and targets as vectors of plain numbers, and the reduction for those."""
    reduce, element = signature.settings.get("reduce"), signature.inputs[1].dtype
    if reduce is None or element is dtypes.bool:
        element, reduce = dtypes.uint8, reduce and OF_BOOLS.get(reduce, reduce)
    elif element.is_complex:
        element = dtypes.real_of(element)
    sources, targets = (
        [Layout.dense(element, (x.nbytes // element.itemsize,)) for x in layouts[1:]]
        for layouts in (signature.inputs, signature.outputs)
    )
    return sources, targets, reduce


def described(signature: Signature) -> str:
    """What the ranks compare."""
    settings, sources = signature.settings, signature.inputs[1:]
    how = f"from rank {settings['root']}" if "root" in settings else settings.get("reduce", "")
    digest = zlib.crc32(repr([(x.dtype.name, x.numel) for x in sources]).encode())
    tensors = f"{len(sources)} tensors ({digest:08x}), " * (len(sources) > 1)
    count = sum(x.numel for x in sources)
    call = f"{settings['kind']} {how}".strip() + f" of {tensors}{count} x {sources[0].dtype.name}"
    return f"{settings['purpose']}: {call}" if "purpose" in settings else call


@functools.cache
def _operation(world: World, reduce: str, element: np.dtype[Any]) -> Any:
    if reduce not in ("MAX", "MIN") or element.kind != "f":
        return getattr(world.mpi, {"AVG": "SUM", "PRODUCT": "PROD"}.get(reduce, reduce))

    def choose(given: Any, kept: Any, datatype: Any) -> None:  # MPI's own would lose a NaN
        target = np.frombuffer(kept, element)
        choice = np.maximum if reduce == "MAX" else np.minimum
        choice(np.frombuffer(given, element), target, out=target)

    return world.mpi.Op.Create(choose, commute=True)


def _widened(array: Array) -> Array:
    """MPI has no half types."""
    return array.astype(dtypes.widened(dtypes.from_numpy(array.dtype)).numpy, copy=False)


def _messages(arrays: Sequence[Array]) -> Iterator[Array]:
    """Vectors that hold all the arrays. What the caller writes to one reaches those arrays."""
    small = [x for x in arrays if x.nbytes <= LARGEST_PACKED]
    large = [[x] for x in arrays if x.nbytes > LARGEST_PACKED]
    for parts in filter(None, [*large, small]):
        message = _widened(parts[0] if len(parts) == 1 else np.concatenate(parts))
        yield message
        end = 0
        for part in parts if message is not parts[0] else ():
            part[...] = message[end : (end := end + len(part))]


@np.errstate(all="ignore")
def _exchange(
    world: World,
    sources: Sequence[Array],
    targets: Sequence[Array],
    *,
    kind: str,
    reduce: str | None,
    root: int | None,
) -> None:
    comm = world.comm
    if kind == "all_gather":
        comm.Allgather(sources[0], targets[0])
    elif kind == "reduce_scatter":
        source = _widened(sources[0])
        for message in _messages(targets):
            comm.Reduce_scatter_block(source, message, _operation(world, reduce, message.dtype))
            if reduce == "AVG":
                message /= world.size
    elif kind == "all_reduce":
        for message in _messages(targets):
            comm.Allreduce(world.mpi.IN_PLACE, message, _operation(world, reduce, message.dtype))
            if reduce == "AVG":
                message /= world.size
    else:
        for message in _messages(targets):
            comm.Bcast(message, root)


def plan_start(backend: Backend, signature: Signature) -> Plan:
    world, call, settings = join(), described(signature), signature.settings
    sources, targets, reduce = as_sent(signature)
    is_in_place = settings["kind"] in ("all_reduce", "broadcast")
    exchange = functools.partial(
        _exchange, world, kind=settings["kind"], reduce=reduce, root=settings.get("root")
    )

    def launch(arguments: Sequence[Any]) -> None:
        inputs = list(map(host_array, arguments[1:], sources))
        outputs = list(map(host_array, arguments[len(sources) + 2 :], targets))
        world.start(call, functools.partial(exchange, inputs, outputs), lambda _: None)

    def launch_on_copies(arguments: Sequence[Any]) -> None:
        inputs = [np.empty(x.shape, x.dtype.numpy) for x in sources]
        outputs = inputs if is_in_place else [np.empty(x.shape, x.dtype.numpy) for x in targets]
        for pointer, array in zip(arguments[1:], inputs, strict=False):
            backend.download(pointer, array)

        def upload(_: None) -> None:
            for pointer, array in zip(arguments[len(sources) + 2 :], outputs, strict=False):
                backend.upload(pointer, array)

        world.start(call, functools.partial(exchange, inputs, outputs), upload)

    return Plan(launch if backend.runs_references else launch_on_copies, library="MPI", waits=True)


def plan_finish(backend: Backend, signature: Signature) -> Plan:
    world = join()
    return Plan(lambda arguments: world.finish(), kernels=0, library="MPI", waits=True)


PLANNERS = {"start_collective": plan_start, "finish_collectives": plan_finish}
