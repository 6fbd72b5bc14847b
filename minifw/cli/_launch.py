"""`minifw launch`: a script or a training run on several processes, by way of mpiexec."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from typing import NoReturn

from minifw.cli._arguments import COUNT
from minifw.cli._script import run_script
from minifw.distributed._group import enter_job

USAGE = """minifw launch [-n N] SCRIPT [ARGS ...]
       minifw launch [-n N] -m MODULE [ARGS ...]
       minifw launch [-n N] train [ARGS ...]"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "minifw launch",
        USAGE,
        "Run on several processes. Each has RANK, LOCAL_RANK and WORLD_SIZE set, and minifw in "
        "PyTorch's place.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        *("-n", "--nproc-per-node", "--nproc_per_node"),
        dest="processes",
        type=COUNT,
        metavar="N",
        help="processes to start here (default: be one of those that mpiexec or srun started)",
    )
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("--standalone", action="store_true", help="accepted for torchrun's sake")
    add("--nnodes", choices=["1"], help="the same; for more machines, use mpiexec or srun")
    for name in "master-addr", "master-port":
        add(f"--{name}", f"--{name.replace('-', '_')}", help=argparse.SUPPRESS)  # MPI needs none
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _become_mpiexec(processes: int, command: Sequence[str]) -> NoReturn:
    # The one beside Python comes first: it belongs to the library that mpi4py will load.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (mpiexec := shutil.which("mpiexec", path=folders)) is None:
        sys.exit('minifw: mpiexec is missing. Run pip install ".[mpi]" mpich, or load an MPI.')
    rank = [sys.executable, "-m", "minifw", "launch", *command]
    os.execv(mpiexec, [mpiexec, "-n", str(processes), *rank])


def _status_of_script(command: Sequence[str]) -> int:
    try:
        return run_script(command)
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1


def launch(argv: Sequence[str], main: Callable[[Sequence[str]], int]) -> int:
    """Start the processes, or be one of them and return its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.command:
        parser.error("name a script, a module or `train`")
    command = ["-m"] * args.is_module + args.command
    if args.processes is not None:
        _become_mpiexec(args.processes, command)
    for own in ["train"], ["-m", "minifw", "train"], ["minifw", "train"]:
        if command[: len(own)] == own:
            return main(["train", *command[len(own) :]])
    try:
        world = enter_job()
    except RuntimeError as error:
        sys.exit(f"minifw: {error}")
    status = _status_of_script(command)
    if status and world.size > 1:  # the others may never make another call that would tell them
        sys.stderr.write(f"minifw: rank {world.rank} exited with status {status}.\n")
        world.abort(status)
    return status
