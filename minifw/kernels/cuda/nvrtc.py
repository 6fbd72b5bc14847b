"""Compiling a kernel's source to a cubin. This needs no GPU."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from minifw.kernels.cache import cached, includes_others, snapshot

SOURCES = snapshot(Path(__file__).parent.glob("*.cu*"))


@functools.cache
def sources_digest() -> str:
    """Covers every file that one of minifw's kernels could include."""
    return hashlib.sha256(b"".join(SOURCES.values())).hexdigest()


def _checked(results: Any) -> Any:
    status, *values = results
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed: {status.name}")
    return values[0] if len(values) == 1 else values


def _build(source: str, options: list[str]) -> bytes:
    names, texts = [name.encode() for name in SOURCES], list(SOURCES.values())
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
    )
    try:
        encoded = [option.encode() for option in (*options, "--include-path=.")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC could not compile a kernel:\n{log.decode()}\n{source}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(source: str, capability: tuple[int, int], *more_options: str) -> bytes:
    # Hopper's own instructions need the target with the "a".
    target = "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)
    options = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"]
    options += more_options
    if includes_others(source, SOURCES):  # NVRTC cannot say what they hold
        return _build(source, options)
    key = repr((source, sources_digest(), options, _checked(nvrtc.nvrtcVersion())))
    return cached("cubins", key, lambda: _build(source, options))
