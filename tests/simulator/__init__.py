"""A GPU made of g++ and host memory, on which the real launchers run the real .cu files.

New memory is poisoned with NaNs and fenced, misaligned accesses trap, and threads run in two
orders. Vendor libraries are not simulated: products, FFTs and solvers go to NumPy, and what cuDNN
would take runs by its definition.
"""

import contextlib
import ctypes
import functools
import graphlib
import hashlib
import itertools
import os
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from minifw.core import backend as backends
from minifw.core import dtypes
from minifw.core.device import device
from minifw.core.layout import Layout
from minifw.core.op import reference_plan
from minifw.core.storage import host_array
from minifw.kernels import cuda
from minifw.kernels.cache import cache_directory
from minifw.kernels.cuda.backend import CudaBackend, Runtime
from minifw.kernels.cuda.fourier import plan_fourier
from minifw.kernels.cuda.solvers import plan_solver
from minifw.ops.fourier import FOURIER
from minifw.ops.matmul import MATMUL

HERE, KERNELS = Path(__file__).parent, Path(cuda.__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-w", "-fno-strict-aliasing", "-fwrapv", "-U_FORTIFY_SOURCE"]
KERNEL_FLAGS = [*FLAGS, "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
KERNEL_FLAGS += ["-fno-exceptions", "-fno-asynchronous-unwind-tables"]
PRECOMPILED = '#include "common.cuh"\n#include "scalar.cuh"\n'
FENCE, POISON = 256, 0xFF
# Each is NaN in every floating type. They differ, so that copying one fence into another shows.
FENCE_PATTERNS = [np.full(FENCE // 2, 0xFFF0 + i, np.uint16).view(np.uint8) for i in range(15)]
ENTRY = """
extern "C" void entry(const void* args) { KERNEL_NAME(*static_cast<const Args*>(args)); }
extern "C" int argument_bytes() { return sizeof(Args); }
"""


def digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


@functools.cache
def text_of(file):
    """A kernel's file with all that it includes."""
    return expanded((KERNELS / file).read_text())


def expanded(source):
    included = [line.split('"')[1] for line in source.splitlines() if line.startswith('#include "')]
    return source + "".join(map(text_of, included))


def build(target, source, *flags):
    """Run g++ unless `target` exists. It appears whole, so processes can share the folder."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            file, draft = Path(folder, "source"), Path(folder, "draft")
            file.write_text(source)
            command = ["g++", *flags, "-pipe", "-o", draft, file]
            result = subprocess.run(command, text=True, capture_output=True)
            assert result.returncode == 0, f"{result.stderr}\n{source}"
            os.replace(draft, target)
    return target


class PerThread(threading.local):
    captured = None  # a list of launches, while this thread captures a task


this_thread = PerThread()


class SimulatedRuntime(Runtime):
    name, capability, multiprocessors = "simulator", (8, 0), 2

    def __init__(self):
        header, scheduler = ((HERE / name).read_text() for name in ("simulator.h", "scheduler.cpp"))
        header += PRECOMPILED
        key = digest(expanded(header), scheduler, *KERNEL_FLAGS)
        self.folder = cache_directory() / "simulator" / key
        build(self.folder / "simulator.h.gch", header, *KERNEL_FLAGS, "-I", KERNELS, "-xc++-header")
        library = build(self.folder / "scheduler.so", scheduler, *FLAGS, "-O2", "-shared", "-xc++")
        self.run_grid = ctypes.CDLL(library, ctypes.RTLD_GLOBAL).run_grid
        self.run_grid.restype = ctypes.c_bool
        self.lock = threading.Lock()
        self.reversed = self.overrun = False
        self.patterns = itertools.cycle(FENCE_PATTERNS)

    def allocate(self, nbytes):
        assert this_thread.captured is None, "a launch allocated memory during a capture"
        memory = np.full(nbytes + 3 * FENCE, POISON, np.uint8)
        start = FENCE + -memory.ctypes.data % FENCE
        owner, pattern = memory[start:], next(self.patterns)
        fences = memory[start - FENCE : start], owner[nbytes : nbytes + FENCE]
        for fence in fences:
            fence[:] = pattern
        weakref.finalize(owner, self.check_fences, fences, pattern)
        return owner, owner.ctypes.data

    def check_fences(self, fences, pattern):
        self.overrun |= any((fence != pattern).any() for fence in fences)

    @property
    def is_capturing(self):
        return this_thread.captured is not None

    def enqueue(self, work):
        if this_thread.captured is None:
            work()
        else:
            this_thread.captured.append(work)

    def upload(self, pointer, array):
        assert this_thread.captured is None, "a launch uploaded during a capture"
        ctypes.memmove(pointer, array.ctypes.data, array.nbytes)

    def download(self, pointer, array):
        assert this_thread.captured is None, "a launch waited during a capture"
        overrun, self.overrun = self.overrun, False
        assert not overrun, "a kernel wrote outside an allocation"
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def copy(self, target, source, nbytes):
        self.enqueue(lambda: ctypes.memmove(target, source, nbytes))

    def zero(self, pointer, nbytes):
        self.enqueue(lambda: ctypes.memset(pointer, 0, nbytes))

    def load(self, name, source, shared_bytes):
        @functools.cache
        def library():
            target = self.folder / f"{digest(expanded(source))}.so"
            include = ["-include", self.folder / "simulator.h", "-I", KERNELS]
            # Symbolic binding keeps one kernel's constants out of another's inline functions.
            link = ["-shared", "-nostdlib", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-xc++"]
            link.append("-fno-use-linker-plugin")  # a tenth of a small kernel's build
            return ctypes.CDLL(build(target, source + ENTRY, *KERNEL_FLAGS, *include, *link))

        def run(grid, threads, arguments):
            assert len(arguments) == library().argument_bytes() <= 4096
            assert 0 < grid[0] < 2**31 and 0 < grid[1] <= 65535 and 0 < threads <= 1024
            with self.lock:
                self.reversed = not self.reversed
                shape = *grid, threads, shared_bytes
                finished = self.run_grid(library().entry, arguments, *shape, self.reversed)
            assert finished, f"{name}: threads diverged at a barrier or a shuffle"

        return lambda *launch: self.enqueue(lambda: run(*launch))

    def capture(self, tasks):
        recorded = []
        try:
            for task in tasks:
                this_thread.captured = []
                task.work()
                recorded.append(this_thread.captured)
        finally:
            this_thread.captured = None
        launches = [launch for index in latest_first(tasks) for launch in recorded[index]]

        def replay():
            for launch in launches:
                launch()

        return replay


def latest_first(tasks):
    """The order furthest from the tasks' own that their waits allow, to expose a missing one."""
    sorter = graphlib.TopologicalSorter({index: task.after for index, task in enumerate(tasks)})
    sorter.prepare()
    ready = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()])
        sorter.done(ready[-1])
        yield ready.pop()


def plan_matmul(backend, signature):
    """NumPy in cuBLASLt's place, for just the inputs that the real planner takes."""
    if cuda.matmul.blas_operands(signature) is None:
        return None
    plan = reference_plan(MATMUL, signature)
    return plan._replace(launch=lambda given: backend.runtime.enqueue(lambda: plan.launch(given)))


class NumpyTransform:
    """NumPy in cuFFT's place, with its demands and its side effects."""

    workspace = 100

    def __init__(self, runtime, kind, n, rows, part):
        self.runtime, self.settings = runtime, {"kind": kind, "n": n}
        element = part if kind == "rfft" else dtypes.complex_of(part)
        self.source = Layout.dense(element, (rows, n // 2 + 1 if kind == "irfft" else n))
        self.alignment = 2 * part.itemsize

    def __call__(self, source, target, workspace):
        assert source % self.alignment == target % self.alignment == 0
        self.runtime.enqueue(lambda: self.run(source, target, workspace))

    def run(self, source, target, workspace):
        ctypes.memset(workspace, POISON, self.workspace)
        x = host_array(source, self.source)
        out = host_array(target, FOURIER.infer(self.source, **self.settings))
        out[...] = FOURIER.reference(x, **self.settings)
        if self.settings["kind"] == "irfft":
            assert not x[:, [0] if self.settings["n"] % 2 else [0, -1]].imag.any()
            x[...] = np.nan


def in_numpy(device):
    """NumPy in CuPy's place."""
    return contextlib.nullcontext((np.linalg, host_array))


def install():
    """Make the simulator this process's `cuda:0`."""
    backend = CudaBackend(device("cuda", 0), SimulatedRuntime())
    fourier = functools.partial(plan_fourier, library=NumpyTransform)
    backend.planners = {**backend.planners, "matmul": plan_matmul, "fourier": fourier}
    backend.planners["solver"] = functools.partial(plan_solver, library=in_numpy)
    backends._backends[backend.device] = backend
    backends._backend_named.cache_clear()
