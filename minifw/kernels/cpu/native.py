"""Building kernels with the system's C++ compiler, and loading them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

from minifw.core.state import process
from minifw.kernels.cache import cached, includes_others, snapshot
from minifw.kernels.shaping import ceil_div
from minifw.kernels.source import declaration

FOLDER = Path(__file__).parent
SHARED_WITH_CUDA = "cell_gates", "elements", "philox", "scalar"
HEADERS = [FOLDER.parent / "cuda" / f"{name}.cuh" for name in SHARED_WITH_CUDA]
SOURCES = snapshot([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp"), *HEADERS])
# Never -ffast-math: it breaks NaN, and loading such a library flushes NumPy's denormals too.
OPTIONS = shlex.split(
    "-std=c++17 -O2 -ftree-vectorize -shared -fPIC -pthread -pipe -w -fvisibility=hidden "
    "-fno-exceptions -fwrapv -fno-math-errno -fno-trapping-math"
)
MOST_THREADS = 64
CPU_QUOTAS = (  # a container's quota and period, under cgroups 2 and 1
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)


class BuildError(RuntimeError):
    pass


@functools.cache
def thread_count() -> int:
    """This process's share of the processors, or fewer if OMP_NUM_THREADS says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for files in CPU_QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # ValueError: the quota is "max"
            words = [word for file in files for word in Path(file).read_text().split()]
            cores.append(ceil_div(*map(int, words)))
    limits = [
        MOST_THREADS,
        *(max(count // process.core_sharers, 1) for count in cores if count > 0),
    ]
    with contextlib.suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return min(limit for limit in limits if limit > 0)


@functools.cache
def _build_slots(process_id: int) -> threading.Semaphore:
    """By process: a forked child starts with all of them free."""
    return threading.Semaphore(thread_count())


@functools.cache
def _fork_lock(process_id: int) -> threading.Lock:
    return threading.Lock()


def _pause_building() -> None:
    """A fork waits for the builds under way.

    Its child would keep the compiler's pipes open, so that the parent waited until the child ended,
    and it would inherit any lock that a building thread held.
    """
    with _fork_lock(os.getpid()):  # or two forks might each take some of the slots
        for _ in range(thread_count()):
            _build_slots(os.getpid()).acquire()


os.register_at_fork(
    before=_pause_building,
    after_in_parent=lambda: _build_slots(os.getpid()).release(thread_count()),
)


def _run(command: list[str]) -> str:
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # a program that handles Ctrl-C still needs its kernel
    )
    if result.returncode:
        raise BuildError(f"{command[0]} failed: {result.stderr.strip()[:2000]}")
    return result.stdout


@functools.cache
def compiler() -> tuple[list[str], str]:
    """The command, and its predefined macros: they name its version and this processor's type."""
    found = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    command = shlex.split(os.environ.get("CXX", "")) or ([found] if found else [])
    if not command:
        raise BuildError("no C++ compiler was found")
    list_macros = ["-dM", "-E", "-xc++", "-"]
    with _build_slots(os.getpid()):
        for option in "-march=native", "-mcpu=native":
            with contextlib.suppress(BuildError):
                return [*command, option], _run([*command, option, *list_macros])
        return command, _run([*command, *list_macros])


def _source(file: str, start: str = "host.h", **constants: Any) -> str:
    lines = [declaration(*entry) for entry in constants.items()]
    return "\n".join([f'#include "{start}"', *lines, f'#include "{file}.cpp"\n'])


@functools.cache
def _library(source: str, fuses: bool = False) -> ctypes.CDLL:
    command, macros = compiler()
    command = [*command, *OPTIONS, f"-ffp-contract={'fast' if fuses else 'off'}"]
    if "__AVX512F__" in macros:  # left to themselves, compilers fill half of each register
        command.append("-mprefer-vector-width=512")
    with _build_slots(os.getpid()), tempfile.TemporaryDirectory() as folder:
        file, code = Path(folder, "kernel.so"), Path(folder, "kernel.cpp")

        def run_compiler(*options: str) -> str:
            for name, text in {**SOURCES, code.name: source.encode()}.items():
                Path(folder, name).write_bytes(text)
            return _run([*command, f"-I{folder}", "-idirafter", ".", str(code), *options])

        def build() -> bytes:
            run_compiler("-o", str(file))
            return file.read_bytes()

        key = repr((source, SOURCES, command, sorted(macros.splitlines())))
        if includes_others(source, SOURCES):
            key += run_compiler("-E", "-P")  # the source with its headers filled in
        file.write_bytes(cached("cpu", key, build))
        return ctypes.CDLL(str(file))


@functools.cache
def pool() -> ctypes.CDLL:
    """The threads. Building them also shows whether the compiler works."""
    return _library(_source("pool", THREADS=thread_count()))


@functools.cache
def is_available() -> bool:
    try:
        pool()
    except (BuildError, OSError) as error:
        warnings.warn(
            "minifw cannot build its CPU kernels, so NumPy runs instead, several times slower. "
            f"Run `minifw doctor` for help. The cause: {error}",
            stacklevel=1,
        )
        return False
    return True


@functools.cache
def _start_building(source: str, fuses: bool) -> threading.Thread:
    def build() -> None:
        with contextlib.suppress(BuildError, OSError):
            _library(source, fuses)  # if it fails, the first launch tries again and raises

    thread = threading.Thread(target=build, name="minifw-build")
    thread.start()
    return thread


class Kernel:
    """An entry point of a .cpp file. Building starts now, and the first launch waits for it.

    `fuses` lets the compiler round a product and a sum as one.
    """

    def __init__(self, file: str, name: str, *, fuses: bool = False, **constants: Any) -> None:
        self.name, self._recipe = name, (_source(file, **constants), fuses)
        self._label = f"minifw_{name}" if name.startswith(file) else f"minifw_{file}_{name}"
        self._builder = _start_building(*self._recipe)
        self._packer = struct.Struct("")
        self._entry: Any = None

    def _load(self) -> Any:
        self._builder.join()
        library = _library(*self._recipe)
        run = ctypes.cast(pool().run, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, "pool").value = run.value
        return ctypes.CFUNCTYPE(None, ctypes.c_char_p)((self.name, library))

    def __call__(self, *fields: float) -> None:
        """Run with the fields of its argument: floats as float64, the rest as int64."""
        if self._entry is None:
            self._packer = struct.Struct("".join("d" if type(x) is float else "q" for x in fields))
            self._entry = self._load()
        if process.observer is None:
            self._entry(self._packer.pack(*fields))
            return
        with process.observer.span("kernel", self._label):
            self._entry(self._packer.pack(*fields))
