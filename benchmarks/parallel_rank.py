"""One rank of `benchmarks.parallel`. Rank 0 prints the mean milliseconds of a step."""

import itertools
import sys
import time

from benchmarks.contender import WARM_UP_STEPS, build_batches, build_model, build_step
from benchmarks.models import fw, nn
from benchmarks.workloads import WORKLOADS, miniature


def main(mode: str, steps: str, size: str) -> None:
    fw.distributed.init_process_group("gloo")
    rank, is_torch = fw.distributed.get_rank(), fw.__name__ == "torch"
    sizes = miniature(WORKLOADS["tiny"]) if size == "miniature" else WORKLOADS["tiny"]
    model = nn.parallel.DistributedDataParallel(build_model(sizes), gradient_as_bucket_view=True)
    if mode == "compiled" and is_torch:
        model = fw.compile(model)
    step = build_step(model, "cpu", capturable=False)
    if mode == "compiled" and not is_torch:
        step = fw.compile(step, fullgraph=True)
    batches = itertools.islice(itertools.cycle(build_batches(sizes, "cpu")), rank, None)

    def seconds_for(count: int) -> float:
        fw.distributed.barrier()
        started = time.perf_counter()
        for _ in range(count):
            step(*next(batches))
        return time.perf_counter() - started

    seconds_for(WARM_UP_STEPS)
    seconds = seconds_for(int(steps))
    if rank == 0:
        print(1000 * seconds / int(steps))
    fw.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
