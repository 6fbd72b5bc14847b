"""Measure how memory grows over many steps, and over many changes of batch shape."""

import argparse
import itertools
import multiprocessing
import random
import resource
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import minifw
from benchmarks.common import default_device, markdown_table, positive
from minifw.models import GPT

MIB = 2**20
VOCABULARY, BATCH, LENGTH = 64, 16, 64
STEPS_PER_SHAPE = 10  # enough for a trace to pay, so that every shape gets one
WAYS = "eager", "compiled step", "compiled module"
Shape = tuple[int, int]


def build_step(way: str, device: str) -> Callable[[minifw.Tensor], minifw.Tensor]:
    model = GPT(VOCABULARY, context=LENGTH, layers=1, heads=2, width=32, dropout=0.1, device=device)
    optimizer = minifw.optim.AdamW(model.parameters())
    forward = minifw.compile(model) if way == "compiled module" else model

    def step(tokens: minifw.Tensor) -> minifw.Tensor:
        optimizer.zero_grad()
        loss = minifw.nn.functional.cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        minifw.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return minifw.compile(step) if way == "compiled step" else step


def changing_shapes(count: int) -> list[Shape]:
    """The largest comes first. None comes again, up to 1,024 of them."""
    *others, largest = itertools.product(range(1, BATCH + 1), range(1, LENGTH + 1))
    random.Random(0).shuffle(others)
    shapes = itertools.islice(itertools.cycle([largest, *others]), count)
    return [shape for shape in shapes for _ in range(STEPS_PER_SHAPE)]


def memory_in_use(device: str) -> dict[str, float]:
    """In MiB. The card's figure also counts graphs and libraries, and other processes."""
    with open("/proc/self/statm") as pages:
        used = {"host": int(pages.read().split()[1]) * resource.getpagesize()}
    if device == "cuda":
        free, total = minifw.cuda.mem_get_info()
        used |= {"GPU pool": minifw.cuda.memory_reserved(), "GPU card": total - free}
    return {place: count / MIB for place, count in used.items()}


def quarters(way: str, shapes: Sequence[Shape], device: str) -> list[dict[str, float]]:
    warnings.filterwarnings("ignore", "minifw.compile.* traced again")
    step, found = build_step(way, device), []
    for quarter in range(4):
        for shape in shapes[len(shapes) * quarter // 4 : len(shapes) * (quarter + 1) // 4]:
            step(minifw.randint(VOCABULARY, shape, device=device)).item()
        found.append(memory_in_use(device))
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: the GPU if minifw can use it")
    add("--steps", type=positive(int), default=10_000)
    add("--shapes", type=positive(int), default=800)
    args = parser.parse_args(argv)
    device = args.device or default_device()
    runs = {
        f"{args.steps} steps": [(BATCH, LENGTH)] * args.steps,
        f"{args.shapes} shapes": changing_shapes(args.shapes),
    }
    rows = []
    for run, way in itertools.product(runs, WAYS):
        # In a new process, since one run's free memory would hide the next one's growth.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(quarters, way, runs[run], device).result()
        rows += ([run, way, place, *(f"{x[place]:.1f}" for x in found)] for place in found[0])
    header = "run", "way", "MiB of", "at 25%", "at 50%", "at 75%", "at the end"
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
