"""Launches the kernels over contiguous rows: norms, epilogues, cross-entropy and embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minifw.core import dtypes
from minifw.core.backend import Backend, Plan, Signature
from minifw.core.layout import Layout
from minifw.core.storage import host_array
from minifw.kernels.cpu.accepting import SMALLEST_FUSED, checked, value_type
from minifw.kernels.cpu.native import Kernel, thread_count
from minifw.kernels.shaping import all_contiguous, ceil_div, dropout_fields, tensors_of

MOST_PARTS, SMALLEST_PART = 64, 4096  # the second counts elements


def _value_type(signature: Signature, x: Layout) -> dtypes.dtype | None:
    suits = x.numel >= SMALLEST_FUSED and all_contiguous(signature)
    return value_type(tensors_of(signature), suits)


def _plan_rows(
    file: str, name: str, signature: Signature, x: Layout, *last: float, spare: int = 0, **code: Any
) -> Plan | None:
    """The kernel takes the inputs, any dropout, the outputs, a `Rows` over `x`, and `last`.

    Each part has `spare` rows of workspace: one to work in, and the rest for column sums.
    """
    value = _value_type(signature, x)
    if value is None:
        return None
    kernel = Kernel(file, name, Value=value, **code)
    width, inputs = x.shape[-1], len(signature.inputs)
    count = x.numel // width
    per_part = max(ceil_div(count, MOST_PARTS), ceil_div(SMALLEST_PART, width))
    dropout = dropout_fields(signature.settings) if "threshold" in signature.settings else ()
    rest = count, width, per_part, spare, *last
    return Plan(
        lambda given: kernel(*given[:inputs], *dropout, *given[inputs:], *rest),
        ceil_div(count, per_part) * spare * width * value.itemsize,
    )


def _norm_fields(signature: Signature) -> list[float]:
    return [signature.settings[name] for name in ("eps", "rms", "alpha")]


def plan_add_norm(backend: Backend, signature: Signature) -> Plan | None:
    settings, out = signature.settings, signature.outputs[0]
    last = *_norm_fields(signature), *settings["quantisation"], settings["ties_away"]
    plan = _plan_rows("norm", "add_norm", signature, out, *last, spare=out.dtype is dtypes.int8)
    if plan is None or settings["act"]:
        return plan
    return plan._replace(launch=lambda given: plan.launch((*given[:-1], 0, given[-1])))


def plan_norm(backend: Backend, signature: Signature) -> Plan | None:
    """An add-and-norm with nothing to add."""
    plan = plan_add_norm(backend, signature._replace(inputs=signature.inputs + (None,) * 4))
    return plan and plan._replace(
        launch=lambda given: plan.launch((*given[:3], 0, 0, 0, 0, given[3], 0, given[4]))
    )


def plan_norm_backward(backend: Backend, signature: Signature) -> Plan | None:
    """The kernel takes the relu's mask before the dropout's key."""
    grad = signature.inputs[0]
    plan = _plan_rows("norm", "norm_backward", signature, grad, *_norm_fields(signature), spare=4)
    return plan and plan._replace(
        launch=lambda given: plan.launch((*given[:4], given[6], *given[4:6], *given[7:]))
    )


def _plan_epilogue(name: str, signature: Signature, spare: int) -> Plan | None:
    code = {key.upper(): signature.settings[key] for key in ("activation", "activation_backward")}
    return _plan_rows("epilogue", name, signature, signature.inputs[0], spare=spare, **code)


def plan_epilogue(backend: Backend, signature: Signature) -> Plan | None:
    return _plan_epilogue("epilogue", signature, spare=0)


def plan_epilogue_backward(backend: Backend, signature: Signature) -> Plan | None:
    return _plan_epilogue("epilogue_backward", signature, spare=2)


def plan_cross_entropy(backend: Backend, signature: Signature) -> Plan | None:
    (logits, target), ignore = signature.inputs, signature.settings["ignore"]
    last = ignore, signature.settings["smoothing"]
    plan = _plan_rows("indexed", "cross_entropy", signature, logits, *last, spare=1)
    if plan is None:
        return None

    def launch(given: Sequence[Any]) -> None:
        classes = host_array(given[1], target)
        checked("cross_entropy", classes[classes != ignore], logits.shape[-1])
        plan.launch(given)

    return plan._replace(launch=launch)


def plan_cross_entropy_backward(backend: Backend, signature: Signature) -> Plan | None:
    last = signature.settings["ignore"], signature.settings["smoothing"]
    return _plan_rows("indexed", "cross_entropy_backward", signature, signature.inputs[1], *last)


def plan_embedding(backend: Backend, signature: Signature) -> Plan | None:
    """NumPy copies whole rows as fast as a kernel would."""
    (table, ids), (out,) = signature.inputs, signature.outputs
    caller = signature.settings.get("caller", "embedding")

    def launch(given: Sequence[Any]) -> None:
        places = checked(caller, host_array(given[1], ids), table.shape[0])
        np.take(host_array(given[0], table), places, 0, host_array(given[2], out), mode="clip")

    return Plan(launch)


def plan_embedding_backward(backend: Backend, signature: Signature) -> Plan | None:
    (grad, ids), (table,) = signature.inputs, signature.outputs
    value = _value_type(signature, grad)
    if value is None or ids.dtype is not dtypes.int64:
        return None
    kernel = Kernel("indexed", "embedding_backward", Value=value)
    sizes = ids.numel, *table.shape, signature.settings["padding"], thread_count()

    def launch(given: Sequence[Any]) -> None:
        # A compiled step that only wants the gradient never runs the forward op.
        checked("embedding", host_array(given[1], ids), table.shape[0])
        kernel(*given[:3], *sizes)

    return Plan(launch)
