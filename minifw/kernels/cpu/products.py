"""Launches matmul.cpp and attention.cpp."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.core.layout import Layout
from minifw.kernels.cpu.accepting import SMALLEST_FUSED, SMALLEST_PRODUCT, value_type
from minifw.kernels.cpu.native import Kernel, thread_count
from minifw.kernels.shaping import dropout_fields, tensors_of

NARROWEST = 4  # rows or columns; fewer would leave most of a tile empty
TASKS_PER_THREAD = 2
QUERIES = 48  # rows of weights at a time: a whole number of tiles, both ways


def plan_matmul(backend: Backend, signature: Signature) -> Plan | None:
    (a, b, bias), (out,) = signature.inputs, signature.outputs
    batch, (depth, columns) = math.prod(b.shape[:-2]), b.shape[-2:]
    rows = out.numel // (batch * columns)
    a, b = a.reshaped((batch, rows, depth)), b.reshaped((batch, depth, columns))
    # On a Mac, NumPy's BLAS can use a matrix unit that no compiler reaches.
    if sys.platform == "darwin" or not (a and b and out.is_contiguous):
        return None
    is_large = out.numel * depth > SMALLEST_PRODUCT and min(rows, columns) >= NARROWEST
    value = value_type(tensors_of(signature), is_large)
    if value is None or (bias and not (bias.ndim == 1 and bias.is_contiguous)):
        return None
    kernel = Kernel("matmul", "matmul", fuses=True, Value=value)
    a_steps, b_steps, tasks = a.strides[1:], b.strides[1:], TASKS_PER_THREAD * thread_count()
    sizes = a.strides[0], b.strides[0], batch, rows, columns, depth, tasks
    return Plan(lambda given: kernel(given[0], *a_steps, given[1], *b_steps, *given[2:4], *sizes))


def _head_steps(x: Layout | None) -> tuple[int, ...]:
    """The fields of a `Heads` that follow its pointer."""
    batch, head, row, column = x.strides if x else (0, 0, 0, 0)
    return row, column, batch, head


def _plan_attention(name: str, signature: Signature, places: Sequence[int | None]) -> Plan | None:
    """`places` says where among the arguments each `Heads` is. Only the inputs decide the answer,
    so forward and backward agree. A float mask is declined because it might want a gradient.
    """
    (q, k, v, mask), settings = signature.inputs[:4], signature.settings
    if 0 in (k.numel, v.numel) or (mask and mask.dtype is not dtypes.bool):
        return None
    if signature.inputs[6] or (mask and settings["blind_is_nan"]):  # packed, or NaN is wanted
        return None
    scores = (*q.shape[:-1], k.shape[-2])
    value = value_type([q, k, v], math.prod(scores) >= SMALLEST_FUSED)
    if value is None:
        return None
    kernel = Kernel("attention", name, fuses=True, Value=value, QUERIES=QUERIES)
    layouts = signature.inputs + signature.outputs
    heads = [(place, _head_steps(None if place is None else layouts[place])) for place in places]
    heads.append((3, _head_steps(mask and mask.broadcast(scores))))
    batch, head_count, queries, keys = scores
    sizes = batch, head_count, settings["groups"], queries, keys, q.shape[-1], v.shape[-1]
    dropout, rest = dropout_fields(settings), (*sizes, settings["causal"], settings["scale"])

    def launch(given: Sequence[Any]) -> None:
        fields = [x for i, steps in heads for x in (0 if i is None else given[i], *steps)]
        kernel(*fields, *given[4:6], *dropout, given[-1], *rest)

    return Plan(launch, thread_count() * 3 * QUERIES * keys * value.itemsize)


def plan_attention(backend: Backend, signature: Signature) -> Plan | None:
    return _plan_attention("attention", signature, (0, 1, 2, 7, None, None, None))


def plan_attention_backward(backend: Backend, signature: Signature) -> Plan | None:
    return _plan_attention("attention_backward", signature, (0, 1, 2, 9, 10, 11, 12))
