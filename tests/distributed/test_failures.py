"""A job ends, and says why, whatever happens to one of its ranks."""

import sys

import pytest

import minifw
from tests.distributed.jobs import launch, mpiexec, outcome, start

SCRIPT = """
import datetime, os, sys, time
import minifw
from minifw import distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds={timeout}))
try:
    dist.barrier()
    if dist.get_rank() == 1:
        {one}
    {others}
finally:
    dist.destroy_process_group()
"""
COLLECTIVE, BUSY = "dist.all_reduce(minifw.ones(3))", "time.sleep(1000)"


@pytest.mark.parametrize(
    ("starter", "one", "others", "timeout", "cause"),
    [
        (mpiexec, "raise ValueError('no ' + 'data')", BUSY, 1000, "ValueError: no data"),
        (mpiexec, "sys.excepthook = print; 1 / 0", BUSY, 1000, "division by zero"),
        (mpiexec, "os.kill(os.getpid(), 9)", COLLECTIVE, 1000, "signal 9"),
        (mpiexec, "sys.exit()", COLLECTIVE, 1000, "rank 1 is at [exiting]"),
        (mpiexec, BUSY, COLLECTIVE, 1, "did not come within"),
        (launch, "sys.exit('no ' + 'data')", BUSY, 1000, "no data"),
    ],
    ids=[
        "raises",
        "logs a fault",
        "is killed",
        "leaves",
        "is stuck",
        "exits with a message",
    ],
)
def test_the_job_ends_when_a_rank(tmp_path, starter, one, others, timeout, cause):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(one=one, others=others, timeout=timeout))
    status, output = starter(2, script)
    assert status != 0 and cause in output, output


def test_the_job_ends_when_a_rank_raises_before_it_has_joined():
    program = "import os, minifw.distributed as dist; 1 / int(os.environ['PMI_RANK'])"
    program += "; dist.init_process_group()"
    status, output = mpiexec(2, "-c", program)
    assert status != 0 and "ZeroDivisionError" in output


def test_a_launcher_that_mpi_does_not_know_is_refused():
    program = "import minifw; minifw.distributed.init_process_group()"
    status, output = outcome(start(sys.executable, "-c", program, WORLD_SIZE="2", RANK="0"))
    assert status == 1 and "each would train alone" in output


def test_calls_need_a_group():
    assert minifw.distributed.is_available() and not minifw.distributed.is_initialized()
    for call in minifw.distributed.get_rank, minifw.distributed.barrier:
        with pytest.raises(ValueError, match="Call init_process_group first"):
            call()
    with pytest.raises(ValueError, match="Call init_process_group first"):
        minifw.nn.parallel.DistributedDataParallel(minifw.nn.Identity())
    with pytest.raises(ValueError, match="backend must be in"):
        minifw.distributed.init_process_group("ucc")
