"""DLPack capsules, made and taken by NumPy.

NumPy already keeps the memory alive and calls the deleters, but it knows neither GPUs nor bfloat16.
So it takes every tensor for one on the CPU, which it never reads, and the device and type in
the capsule are changed on the way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, backend_for
from minifw.core.device import device
from minifw.core.layout import Layout

CPU, CUDA, PINNED = 1, 2, 3  # DLDeviceType
INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6  # DLDataTypeCode
CODES = {
    element: {"i": INT, "u": UINT, "f": FLOAT, "c": COMPLEX, "b": BOOL}[element.numpy.kind]
    for element in dtypes.BY_NAME.values()
    if element is not dtypes.bfloat16
} | {dtypes.bfloat16: BFLOAT}
READ_ONLY = 1
VERSION = 1, 0


class Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("header", Header),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[Header, int]:
    """The capsule's header, which can be changed in place, and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return Header.from_address(_pointer_of(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError("from_dlpack: the capsule is not DLPack's, or has been used already.")
    versioned = Versioned.from_address(_pointer_of(capsule, name))
    if versioned.version[0] != VERSION[0]:
        raise BufferError(f"from_dlpack: DLPack {versioned.version[0]} is too new for minifw.")
    return versioned.header, versioned.flags


def device_fields(where: device) -> tuple[int, int]:
    if where.type not in ("cpu", "cuda"):
        raise BufferError(f"DLPack cannot describe a tensor on {where}. Move it to the CPU first.")
    return CPU if where.type == "cpu" else CUDA, where.index or 0


def backend_of(kind: int, index: int) -> Backend:
    if kind not in (CPU, CUDA, PINNED):
        raise BufferError(f"from_dlpack: minifw has no device of DLPack's type {int(kind)}.")
    return backend_for(f"cuda:{index}" if kind == CUDA else "cpu")


class Span:
    """Memory at an address, as NumPy takes it. It keeps the `owner` alive."""

    def __init__(self, owner: Any, pointer: int, layout: Layout) -> None:
        element = layout.dtype
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (pointer, False),
            "shape": layout.shape,
            "strides": tuple(stride * element.itemsize for stride in layout.strides),
            "typestr": "<u2" if element is dtypes.bfloat16 else element.numpy.str,
        }


def packed(span: Span, element: dtypes.dtype, where: device, max_version: Any) -> Any:
    """A capsule for the span."""
    capsule = np.asarray(span).__dlpack__(max_version=max_version)
    header, _ = _opened(capsule)
    header.code, (header.device_type, header.device_id) = CODES[element], device_fields(where)
    return capsule


class _Offer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **requests: Any) -> Any:
        return self._capsule


def unpacked(capsule: Any) -> tuple[Backend, Span, int, Layout, bool]:
    """The capsule's device, owner, address and layout, and whether it is read-only."""
    header, flags = _opened(capsule)
    fields = kind, index, code = header.device_type, header.device_id, header.code
    backend = backend_of(kind, index)
    found = [x for x, own in CODES.items() if (own, 8 * x.itemsize) == (code, header.bits)]
    if not found:
        raise BufferError(
            f"from_dlpack: minifw has no dtype for DLPack's code {code} with {header.bits} bits."
        )
    header.device_type, header.device_id, header.code = CPU, 0, UINT if code == BFLOAT else code
    try:
        array = np.from_dlpack(_Offer(capsule))
    finally:
        header.device_type, header.device_id, header.code = fields
    if min(array.strides, default=0) < 0:
        raise BufferError("from_dlpack: a stride is negative. Pass a copy.")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    layout, pointer = Layout(found[0], array.shape, strides), array.ctypes.data
    return backend, Span(array, pointer, layout), pointer, layout, bool(flags & READ_ONLY)
