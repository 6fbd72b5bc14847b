"""The processes that train one run. Most often there is one, and MPI is never loaded."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import minifw
from minifw import distributed
from minifw.cli._errors import SENTENCES, UserError, reading_users_files, sentence_for
from minifw.core.device import device as Device
from minifw.core.world import join, launched_size

Value = TypeVar("Value")


class Team:
    """Rank 0 leads: it alone writes and prints."""

    def __init__(self) -> None:
        with reading_users_files():
            self._world = join() if launched_size() > 1 else None
        self.rank, self.size = (self._world.rank, self._world.size) if self._world else (0, 1)
        self.leads = self.rank == 0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A rank's failure ends the job, with its sentence."""
        try:
            with contextlib.redirect_stdout(sys.stdout if self.leads else io.StringIO()):
                yield
        except SENTENCES as error:
            if self._world is None:
                raise
            sys.stderr.write(f"minifw: rank {self.rank}: {sentence_for(error)}\n")
            self._world.abort(1)

    def connect(self, device: Device) -> Device:
        """Start the process group. Unless a card is named, a machine's ranks take its cards."""
        if self._world is None:
            return device
        if device.type == "cuda" and device.index is None:
            device = Device("cuda", self._world.machine.rank % minifw.cuda.device_count())
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, device_id=device)
        return device

    def gather(self, topic: str, value: Value) -> list[Value]:
        """Every rank's value, once all have come here."""
        return [value] if self._world is None else self._world.gather(topic, value)

    def check_agreed(self, facts: Mapping[str, Any]) -> None:
        for rank, others in enumerate(self.gather("the start of training", facts)):
            for name in (name for name in facts if self.leads and others[name] != facts[name]):
                raise UserError(
                    f"rank {rank} has another {name} than rank 0; give all ranks the same flags, "
                    "the same FILE and the run's folder."
                )
