"""MPI in the place of CuPy's NCCL binding, with its signatures and its numbers for types.

Calls on the side stream run as late as they may: when that stream is rejoined. It holds the ranks
to NCCL's rule for graphs: a call is in a graph on all or on none, and from one joint capture.
"""

import itertools
import os
import types

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import backend_for
from minifw.core.layout import Layout
from minifw.core.storage import host_array
from minifw.kernels.cuda import nccl
from tests.simulator import SimulatedRuntime

TYPES = {0: "int8", 1: "uint8", 2: "int32", 4: "int64", 6: "float16", 7: "float32", 8: "float64"}
TYPES[9] = "bfloat16"
OPERATIONS = {"SUM": np.sum, "PROD": np.prod, "MAX": np.max, "MIN": np.min, "AVG": np.mean}


SIDE_STREAM, on_side_stream = 1, []


def rejoin(runtime):
    def work():
        while on_side_stream:
            on_side_stream.pop(0)()

    runtime.enqueue(work)


def array_at(pointer, count, element):
    return host_array(pointer, Layout.dense(getattr(dtypes, TYPES[element]), (count,)))


def reduced(arrays, operation):
    return [*OPERATIONS.values()][operation](np.array(arrays, np.float64), 0)


class Communicator:
    def __init__(self, size, identifier, rank):
        from mpi4py import MPI

        self.comm, self.captures = MPI.COMM_WORLD.Dup(), itertools.count()
        assert (size, rank) == (self.comm.size, self.comm.rank)
        assert set(self.comm.allgather(identifier)) == {identifier}

    def exchange(self, source, target, count, element, stream, combine):
        runtime = backend_for("cuda").runtime
        capture = next(self.captures) if runtime.is_capturing else None

        def work():
            assert set(self.comm.allgather(capture)) == {capture}, "the ranks' graphs differ"
            result = combine(self.comm.allgather(array_at(source, count, element)))
            array_at(target, len(result), element)[...] = result

        runtime.enqueue(lambda: on_side_stream.append(work) if stream else work())

    def allReduce(self, source, target, count, element, operation, stream):
        self.exchange(source, target, count, element, stream, lambda x: reduced(x, operation))

    def broadcast(self, source, target, count, element, root, stream):
        self.exchange(source, target, count, element, stream, lambda x: x[root])

    def allGather(self, source, target, count, element, stream):
        self.exchange(source, target, count, element, stream, np.concatenate)

    def reduceScatter(self, source, target, count, element, operation, stream):
        def own_part(arrays):
            return reduced(arrays, operation).reshape(-1, count)[self.comm.rank]

        self.exchange(source, target, count * self.comm.size, element, stream, own_part)


def install():
    """Give each rank a card of its own."""
    library = types.SimpleNamespace(
        **{f"NCCL_{name.upper()}": number for number, name in TYPES.items()},
        **{f"NCCL_{name}": number for number, name in enumerate(OPERATIONS)},
        NcclCommunicator=Communicator,
        get_unique_id=lambda: os.urandom(128),
        groupStart=lambda: None,
        groupEnd=lambda: None,
    )
    nccl._library, SimulatedRuntime.card = lambda: library, os.getpid()
    SimulatedRuntime.fork, SimulatedRuntime.rejoin = lambda _: SIDE_STREAM, rejoin
