"""The group of all processes: starting it, and asking about it."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import dataclass
from datetime import timedelta

from minifw import cuda
from minifw.core.device import DeviceLike, device
from minifw.core.state import interrupt_trace, process
from minifw.core.world import World, join

TIMEOUT = timedelta(minutes=30)
BACKENDS = "nccl", "gloo", "mpi"


@dataclass(frozen=True, eq=False)
class ProcessGroup:
    """The type of `group.WORLD`, which `init_process_group` makes."""

    _backend: str
    _world: World

    _unguarded = ("_world",)

    @property
    def _may_use_nccl(self) -> bool:
        return "nccl" in self._backend


class _Groups:
    @property
    def WORLD(self) -> ProcessGroup | None:
        """The group of all processes, which is the only one."""
        found: ProcessGroup | None = process.group
        return found


group = _Groups()


def chosen_group(op: str, given: ProcessGroup | None) -> ProcessGroup:
    if (whole := group.WORLD) is None:
        raise ValueError(f"{op}: there is no process group. Call init_process_group first.")
    if given not in (None, whole):
        raise ValueError(f"{op}: group must be None or group.WORLD, not {given!r}.")
    return whole


def enter_job() -> World:
    """Join the other processes, and set the variables that torchrun would."""
    world = join()
    os.environ.update(
        RANK=str(world.rank),
        WORLD_SIZE=str(world.size),
        LOCAL_RANK=str(world.machine.rank),
        LOCAL_WORLD_SIZE=str(world.machine.size),
    )
    return world


def _checked_backend(backend: str | None) -> str:
    if backend is None:
        return "nccl" if cuda.is_available() else "gloo"
    # It may name one per device, as in "cpu:gloo,cuda:nccl".
    if any(part.rpartition(":")[2] not in BACKENDS for part in backend.lower().split(",")):
        raise ValueError(f"init_process_group: backend must be in {BACKENDS}, not {backend!r}.")
    return backend.lower()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: DeviceLike | None = None,
) -> None:
    """Join the processes that `minifw launch`, `mpiexec` or `srun` started.

    CPU tensors go through MPI. GPU tensors go through NCCL, or with backend "gloo" or "mpi"
    through the host. MPI finds the others, so `init_method` is not used, and `world_size` and
    `rank` are only checked. A collective raises if the others do not come within
    `timeout`, by default 30 minutes. `device_id` becomes the card that plain "cuda" means.
    """
    interrupt_trace("it starts a process group")
    if is_initialized():
        raise ValueError("init_process_group: there is a process group already.")
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"init_process_group: timeout must be a timedelta, not {timeout!r}.")
    backend, world = _checked_backend(backend), enter_job()
    if world_size not in (-1, world.size) or rank not in (-1, world.rank):
        raise ValueError(
            f"init_process_group: got rank={rank} and world_size={world_size}, but this is rank "
            f"{world.rank} of {world.size}. Start the processes with `minifw launch -n N SCRIPT`, "
            "mpiexec or srun, not from within the script."
        )
    if device_id is not None and device(device_id).type == "cuda":
        cuda.set_device(device_id)
    world.timeout = (timeout or TIMEOUT).total_seconds()
    process.group = ProcessGroup(backend, world)


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Leave the group. It waits for nobody, so it is safe in a `finally` block."""
    interrupt_trace("it ends a process group")
    chosen_group("destroy_process_group", group)
    process.group = None


def is_initialized() -> bool:
    return process.group is not None


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


is_gloo_available = is_mpi_available = is_available


def is_nccl_available() -> bool:
    """Whether there are MPI, a GPU and the NCCL library."""
    if not (is_available() and cuda.is_available()):
        return False
    return bool(importlib.import_module("cupy.cuda.nccl").available)


def get_backend(group: ProcessGroup | None = None) -> str:
    return chosen_group("get_backend", group)._backend


def get_rank(group: ProcessGroup | None = None) -> int:
    return chosen_group("get_rank", group)._world.rank


def get_world_size(group: ProcessGroup | None = None) -> int:
    return chosen_group("get_world_size", group)._world.size
