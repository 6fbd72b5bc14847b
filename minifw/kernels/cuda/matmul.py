"""Matrix products through cuBLASLt.

cuBLAS is column-major, so it is asked for out.T = b.T @ a.T. Eager mode takes its first
suggestion. Before a graph is captured the suggestions are timed, and the winner is kept on disk.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import ALIGNMENT, Plan, Signature
from minifw.core.layout import Layout
from minifw.core.state import process
from minifw.kernels.cuda.backend import CudaBackend
from minifw.kernels.cuda.tuning import fastest

SUGGESTIONS = 8
WORKSPACE_BYTES = 32 << 20  # what the cuBLAS manual recommends for Hopper
# From library_types.h and cublas_api.h.
DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
COMPUTE_TYPES = {dtypes.float32: 68, dtypes.float64: 70}
COMPUTE_TF32 = 77


@functools.cache
def _library(runtime: Any) -> tuple[Any, int]:
    from nvmath.bindings import cublasLt

    _ = runtime.stream
    return cublasLt, cublasLt.create()


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _stacked(x: Layout, batch: int) -> Layout | None:
    """`x` as (batch, rows, columns), if its strides allow."""
    folded = x.reshaped((batch, x.numel // (batch * x.shape[-1]), x.shape[-1]))
    return folded if folded and folded.matrix_order() else None


class Product:
    """The descriptors of one product, and the algorithms that cuBLASLt suggests for it."""

    def __init__(
        self, runtime: Any, operands: Sequence[Layout], bias: Layout | None, aligned: bool
    ) -> None:
        # The compiler may give a whole addend in place of a row of biases.
        self.runtime, self.adds = runtime, bias is not None and bias.ndim > 1
        self.biased = biased = bias is not None and not self.adds
        self.key = repr((operands, biased, self.adds, aligned, runtime.name))
        self.lt, self.handle = lt, _ = _library(runtime)
        a, b, out = operands
        value, self.out_bytes = dtypes.widened(a.dtype), out.nbytes
        self.scalars = np.array([1, 0], value.numpy)
        self.one, self.zero = (self.scalars.ctypes.data + i * value.itemsize for i in range(2))
        self.lock = threading.Lock()  # the bias's address lives in the shared descriptor

        compute = COMPUTE_TYPES[value]
        if a.dtype is dtypes.float32 and process.numerics.product_precision != "highest":
            compute, self.key = COMPUTE_TF32, f"{self.key} in TF32"
        self.descriptor = lt.matmul_desc_create(compute, DATA_TYPES[value])
        weakref.finalize(self, lt.matmul_desc_destroy, self.descriptor).atexit = False
        self.configure = functools.partial(_set, lt.matmul_desc_set_attribute, self.descriptor)
        (self.b, b_turned), (self.a, a_turned), (self.out, _) = map(self._matrix, (b, a, out))
        self.configure(lt.MatmulDescAttribute.TRANSA, ctypes.c_int32(b_turned))
        self.configure(lt.MatmulDescAttribute.TRANSB, ctypes.c_int32(a_turned))
        if biased:
            self.configure(lt.MatmulDescAttribute.EPILOGUE, ctypes.c_uint32(lt.Epilogue.BIAS))
        self._suggest(operands, aligned)
        self.choice, self.is_tuned = 0, False

    def _matrix(self, x: Layout) -> tuple[int, bool]:
        """A descriptor of x's memory, and whether that must be transposed to give x.T."""
        lt, (batch, rows, columns) = self.lt, x.shape
        row_major, leading = x.matrix_order() or (True, 0)
        shape = (columns, rows) if row_major else (rows, columns)
        matrix = lt.matrix_layout_create(DATA_TYPES[x.dtype], *shape, leading)
        weakref.finalize(self, lt.matrix_layout_destroy, matrix).atexit = False
        if batch > 1:
            configure = functools.partial(_set, lt.matrix_layout_set_attribute, matrix)
            configure(lt.MatrixLayoutAttribute.BATCH_COUNT, ctypes.c_int32(batch))
            configure(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(x.strides[0]))
        return matrix, not row_major

    def _suggest(self, operands: Sequence[Layout], aligned: bool) -> None:
        lt, (a, b, out) = self.lt, operands
        preference, names = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
        prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
        prefer(names.MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES))
        # A split sum must not pass through a half type.
        schemes = lt.ReductionScheme
        allowed = schemes.COMPUTE_TYPE if out.dtype in dtypes.HALVES else schemes.MASK
        prefer(names.REDUCTION_SCHEME_MASK, ctypes.c_uint32(allowed))
        for letter, x in zip("ABCD", (b, a, out, out), strict=True):
            between = x.strides[0] * x.dtype.itemsize if x.shape[0] > 1 else 0
            alignment = math.gcd(ALIGNMENT if aligned else x.dtype.itemsize, between)
            prefer(names[f"MIN_ALIGNMENT_{letter}_BYTES"], ctypes.c_uint32(alignment))

        self.suggestions, found = lt.MatmulHeuristicResult(SUGGESTIONS), ctypes.c_int32()
        try:
            lt.matmul_algo_get_heuristic(
                *(self.handle, self.descriptor, self.b, self.a, self.out, self.out),
                *(preference, SUGGESTIONS, self.suggestions.ptr, ctypes.addressof(found)),
            )
        finally:
            lt.matmul_preference_destroy(preference)
        if found.value == 0:
            raise RuntimeError(f"matmul: cuBLASLt has no algorithm for {self.key}.")
        self.count = found.value
        # A suggestion begins with its algorithm, so its address serves as the algorithm's.
        first, size = self.suggestions.ptr, lt.matmul_heuristic_result_dtype.itemsize
        self.algorithms = range(first, first + self.count * size, size)
        self.workspace = int(max(self.suggestions.workspace_size[: self.count]))

    def launch(self, arguments: Sequence[Any]) -> None:
        a, b, bias, out, workspace = arguments
        beta, addend = (self.one, bias) if self.adds else (self.zero, out)
        with self.lock:
            if self.biased:
                self.configure(self.lt.MatmulDescAttribute.BIAS_POINTER, ctypes.c_void_p(bias))
            self.lt.matmul(
                *(self.handle, self.descriptor, self.one, b, self.b, a, self.a, beta, addend),
                *(self.out, out, self.out, self.algorithms[self.choice], workspace, self.workspace),
                self.runtime.stream,
            )

    def tune(self, arguments: Sequence[Any]) -> None:
        a, b, bias, out, workspace = arguments

        def launch(choice: int) -> None:
            self.choice = choice
            self.launch((a, b, bias, out, workspace))

        if self.count > 1 and not self.is_tuned:
            if self.adds:  # the output may be a `.grad` that holds a sum already
                _scratch, out = self.runtime.allocate(self.out_bytes)
            key = f"{self.key} {self.lt.get_version()} {self.count}"
            self.choice = fastest(self.runtime, "products", key, range(self.count), launch)
            self.is_tuned = True


def blas_operands(signature: Signature) -> list[Layout] | None:
    """a, b and out as stacks of matrices, or None if cuBLAS cannot take them."""
    (a, b, _), (out,) = signature.inputs, signature.outputs
    if not a.dtype.is_floating_point or a.numel == 0:
        return None
    operands = [folded for x in (a, b, out) if (folded := _stacked(x, math.prod(b.shape[:-2])))]
    return operands if len(operands) == 3 else None


def plan_matmul(backend: CudaBackend, signature: Signature) -> Plan | None:
    operands = blas_operands(signature)
    if operands is None:
        return None
    product = Product(backend.runtime, operands, signature.inputs[2], signature.aligned)
    return Plan(product.launch, product.workspace, tune=product.tune, library="cuBLASLt")
