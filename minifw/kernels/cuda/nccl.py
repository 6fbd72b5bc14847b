"""Collectives on a GPU: through NCCL where it can connect the ranks, else through the host."""

from __future__ import annotations

import ctypes
import functools
import importlib
import logging
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Plan, Signature
from minifw.core.world import join
from minifw.kernels import collectives
from minifw.kernels.cuda.backend import CudaBackend
from minifw.kernels.cuda.joint_replay import announce


def _library() -> Any:
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise RuntimeError(
            "NCCL cannot be loaded. Install nvidia-nccl-cu13 or nvidia-nccl-cu12, to match CUDA, "
            'or pass backend="gloo" to go through the host.'
        )
    return nccl


@functools.cache
def _communicator(backend: CudaBackend, may_use_nccl: bool) -> Any:
    """None if the ranks must go through the host. All get here at their first call on a GPU."""
    world, runtime = join(), backend.runtime
    cards = world.gather("connecting the GPUs", runtime.card)
    if not may_use_nccl or len(set(cards)) < world.size:
        reason = "some ranks share a card" if may_use_nccl else "the backend is not nccl"
        if world.rank == 0:
            message = "minifw: GPU tensors are staged through the host and MPI, since %s."
            logging.getLogger("minifw.distributed").warning(message, reason)
        return None
    nccl = _library()
    identifiers = world.gather("connecting NCCL", None if world.rank else nccl.get_unique_id())
    stream = runtime.stream  # asking makes this card the current one
    communicator = nccl.NcclCommunicator(world.size, identifiers[0], world.rank)
    # Never freed: destroying it would wait for ever for each graph that holds one of its calls.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
    _owner, pointer = runtime.allocate(1)  # a fault in the set-up shows here, and not in a capture
    communicator.allReduce(pointer, pointer, 1, nccl.NCCL_UINT8, nccl.NCCL_MAX, stream)
    backend.synchronize()
    return communicator


def plan_start(backend: CudaBackend, signature: Signature) -> Plan:
    settings = signature.settings
    communicator = _communicator(backend, settings["may_use_nccl"])
    if communicator is None:
        return collectives.plan_start(backend, signature)
    nccl, (sources, targets, reduce) = _library(), collectives.as_sent(signature)
    if sources[0].dtype is dtypes.int16:
        raise TypeError(f"{settings['kind']}: NCCL cannot reduce int16. Cast it to int32.")
    element = getattr(nccl, f"NCCL_{sources[0].dtype.name.upper()}")
    operation = reduce and getattr(nccl, f"NCCL_{reduce.replace('PRODUCT', 'PROD')}")
    call, counted, details = {
        "all_reduce": (communicator.allReduce, sources, [operation]),
        "broadcast": (communicator.broadcast, sources, [settings.get("root")]),
        "all_gather": (communicator.allGather, sources, []),
        "reduce_scatter": (communicator.reduceScatter, targets, [operation]),
    }[settings["kind"]]
    name = collectives.described(signature)

    def launch(arguments: Sequence[Any]) -> None:
        if not backend.runtime.is_capturing:
            announce(name)
        stream = backend.runtime.fork()
        nccl.groupStart()  # NCCL joins a group's calls, so no bucket has to be packed
        try:
            parts = zip(arguments[1:], arguments[len(sources) + 2 :], counted, strict=False)
            for source, target, layout in parts:
                call(source, target, layout.numel, element, *details, stream)
        finally:
            nccl.groupEnd()

    return Plan(launch, library="NCCL", waits=True, call=name)


def plan_finish(backend: CudaBackend, signature: Signature) -> Plan:
    if _communicator(backend, signature.settings["may_use_nccl"]) is None:
        return collectives.plan_finish(backend, signature)

    def launch(arguments: Sequence[Any]) -> None:
        if not backend.runtime.is_capturing:
            join().finish()
        backend.runtime.rejoin()

    return Plan(launch, kernels=0, waits=True, call="wait")


PLANNERS = {"start_collective": plan_start, "finish_collectives": plan_finish}
