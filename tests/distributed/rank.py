"""What each rank of a test job runs: `python -m tests.distributed.rank DEVICE BACKEND`.

Starting a job costs more than a check, so one job runs them all.
"""

import sys
import warnings

import minifw
from minifw import distributed as dist
from tests.distributed import collective_checks, parallel_checks


def main(device, backend):
    warnings.simplefilter("error")
    if device.startswith("simulator"):
        from tests.simulator import install, nccl

        install()
        if device == "simulators":
            nccl.install()
        device = "cuda"
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    for module in collective_checks, parallel_checks:
        for name, check in list(vars(module).items()):
            if name.startswith("check_"):
                minifw.manual_seed(0)
                check(device, rank, size)
    dist.destroy_process_group()
    print(f"rank {rank} of {size} passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
