"""Launches a recurrence: for each step, a product and a cell kernel.

Both write straight into the step's rows of tensors that hold all steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minifw.core.backend import ALIGNMENT, Plan, Signature
from minifw.core.bad_indices import BAD_INPUT_LENGTH
from minifw.core.layout import Layout
from minifw.kernels.cuda.backend import CudaBackend, Kernel
from minifw.kernels.cuda.shaping import value_type
from minifw.kernels.shaping import ceil_div

CELL_THREADS = 128  # a step is small, and should still spread over the multiprocessors


class _Steps:
    """What both directions work out from the layouts of a (T, B, G * K) and h (T, B, K)."""

    def __init__(
        self, backend: CudaBackend, signature: Signature, file: str, a: Layout, h: Layout
    ) -> None:
        self.backend, settings, value = backend, signature.settings, value_type(a)
        steps, self.batch, self.size = h.shape
        self.times = range(steps)[:: -1 if settings["reverse"] else 1]
        self.gates, self.state = (Layout.dense(a.dtype, x.shape[1:]) for x in (a, h))
        self.gate_bytes, self.h_bytes = self.gates.nbytes, self.state.nbytes
        self.c_bytes = self.state.numel * value.itemsize
        self.aligned = signature.aligned and self.h_bytes % ALIGNMENT == 0
        self.blocks = ceil_div(self.state.numel, CELL_THREADS)
        self.kernel = Kernel(
            backend,
            file,
            CELL_THREADS,
            Element=a,
            Value=value,
            GATES=a.shape[2] // self.size,
            RELU=settings["cell"] == "relu",
        )

    def product(self, a: Layout, b: Layout, bias: Layout | None, out: Layout) -> Plan:
        signature = Signature((a, b, bias), (out,), {}, self.aligned)
        plan = self.backend.planners["matmul"](self.backend, signature)
        assert plan is not None
        return plan

    def step(self, t: int, a: int, b: int, h: int, c: int, *shared: int) -> tuple[int, ...]:
        """The fields of a `Step`, from the addresses of the whole tensors."""
        gates = a + t * self.gate_bytes, b + t * self.gate_bytes
        states = h + t * self.h_bytes, c + t * self.c_bytes
        return *gates, *states, *shared, t, self.batch, self.size


def plan_forward(backend: CudaBackend, signature: Signature) -> Plan:
    (a, _, _, weight, bias, *_), (out, *_) = signature.inputs, signature.outputs
    steps = _Steps(backend, signature, "cell_forward", a, out)
    product = steps.product(steps.state, weight.permuted([1, 0]), bias, steps.gates)
    out_bytes, times = out.strides[0] * out.dtype.itemsize, steps.times
    rest = len(times), *backend.index_check(BAD_INPUT_LENGTH.format("recurrent layer"))

    def launch(arguments: Sequence[Any]) -> None:
        a, h0, c0, weight, bias, peephole, lengths = arguments[:7]
        target, last_h, last_c, b, h, c, workspace = arguments[7:]
        places = [(h + t * steps.h_bytes, c + t * steps.c_bytes) for t in times]
        backend.copy(places[0][0], h0, steps.h_bytes)
        if c0:
            backend.copy(places[0][1], c0, steps.c_bytes)
        for t, following in zip(times, [*places[1:], (last_h, last_c)], strict=True):
            step = steps.step(t, a, b, h, c, peephole, lengths)
            product.launch((step[2], weight, bias, step[1], workspace))
            row = target + t * out_bytes, *out.strides[1:]
            steps.kernel(steps.blocks, *step, *row, *following, *rest)

    def tune(arguments: Sequence[Any]) -> None:
        if product.tune is not None:
            product.tune((arguments[1], *arguments[3:5], arguments[10], arguments[-1]))

    return Plan(launch, product.workspace, 2 * len(times), tune=tune)


def plan_backward(backend: CudaBackend, signature: Signature) -> Plan:
    grad, _, _, a, _, h, _, weight, *_ = signature.inputs
    steps = _Steps(backend, signature, "cell_backward", a, h)
    product = steps.product(steps.gates, weight, None, steps.state)
    product_start = ceil_div(product.workspace, ALIGNMENT) * ALIGNMENT
    time_stride, *grad_strides = grad.strides if grad else (0, 0, 0)
    grad_bytes, times = time_stride * a.dtype.itemsize, steps.times[::-1]

    def launch(arguments: Sequence[Any]) -> None:
        grad, grad_h, grad_c, a, b, h, c, weight, peephole, lengths = arguments[:10]
        grad_a, grad_b, *carried, workspace = arguments[10:]
        later = [0, grad_h, grad_c, 0]
        for t in times:
            step = steps.step(t, a, b, h, c, peephole, lengths)
            row = grad + t * grad_bytes, *grad_strides
            targets = [x + t * steps.gate_bytes for x in (grad_a, grad_b or grad_a)]
            steps.kernel(steps.blocks, *step, *row, *later, *carried, *targets)
            later = [workspace + product_start, *carried]
            if t != times[-1]:
                product.launch((targets[1], weight, 0, later[0], workspace))

    def tune(arguments: Sequence[Any]) -> None:
        b, weight, workspace = arguments[4], arguments[7], arguments[-1]
        if product.tune is not None:
            product.tune((b, weight, 0, workspace + product_start, workspace))

    return Plan(launch, product_start + steps.h_bytes, 2 * len(times) - 1, tune=tune)


PLANNERS = {"recurrence": plan_forward, "recurrence_backward": plan_backward}
