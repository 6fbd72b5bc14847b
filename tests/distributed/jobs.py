"""Starting real MPI jobs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEARCHED = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
PATIENCE = 120  # seconds: only a hang takes this long


def start(*command, **environment):
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"PYTHONPATH": SEARCHED} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def outcome(job):
    """The exit status, and all that was printed."""
    try:
        output, _ = job.communicate(timeout=PATIENCE)
    finally:
        job.terminate()
    return job.returncode, output


def mpiexec(ranks, *arguments, **options):
    return outcome(start(MPIEXEC, "-n", ranks, sys.executable, *arguments, **options))


def launch(ranks, *arguments, **options):
    command = sys.executable, "-m", "minifw", "launch", "-n", ranks
    return outcome(start(*command, *arguments, **options))
