"""Messages between a loader and a worker.

Each is pickled into a nameless file, and only its descriptor crosses the socket. So a sender never
waits for the reader, however large the batch, and nothing outlives the two processes.
"""

from __future__ import annotations

import os
import pickle
import socket
import tempfile
from typing import IO, Any

import numpy as np

from minifw._tensor import Tensor
from minifw.ops.creation import from_numpy


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A plain tensor goes as an array, which saves a copy on each side."""
        if type(obj) is Tensor and not (obj.is_cuda or obj.requires_grad):
            return from_numpy, (np.asarray(obj.numpy(), order="C"),)
        return NotImplemented


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("minifw-batch"), "w+b")
    return tempfile.TemporaryFile()


def send(channel: socket.socket, message: object) -> bool:
    """Return whether the other side is still there."""
    with _nameless_file() as file:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
        file.flush()
        file.seek(0)
        try:
            socket.send_fds(channel, [b"."], [file.fileno()])
        except ConnectionError:
            return False
    return True


def receive(channel: socket.socket) -> Any:
    """The next message, or None if the other side has gone."""
    try:
        mark, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    except ConnectionError:
        return None
    if not mark:
        return None
    if not descriptors:
        raise OSError("DataLoader: this process has too many open files to receive a batch.")
    with open(descriptors[0], "rb") as file:
        return pickle.load(file)
