"""A recurrent cell run over a whole sequence, as one op each way.

T is the length, B the batch size and K the state's width. The op gets `a`, the inputs' product for
all steps, and makes each step's b = h @ weight.T + bias itself. Backward works the gates out again
from a and b: a gate stored in a half type would round to 1, and so lose its slope.

Past its length a sequence keeps its state, so `reverse` only has to walk from T - 1 down to 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minifw.core import dtypes
from minifw.core.bad_indices import BAD_INPUT_LENGTH
from minifw.core.dtypes import Array
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tape import Gradients
from minifw.ops import cells
from minifw.ops.elementwise import widen
from minifw.ops.gradients import grad as differentiate
from minifw.ops.joining import stack
from minifw.ops.lengths import check_range
from minifw.ops.matmul import product

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _times(steps: int, reverse: bool) -> range:
    return range(steps)[:: -1 if reverse else 1]


def _where_active(lengths: Array | None, t: int, new: Any, old: Any) -> Any:
    return new if lengths is None else np.where(t < lengths[:, None], new, old)


class Recurrence(Op):
    """h0 and the weight have the type of `a`. c0 is in the type that sums are made in."""

    checks_indices = True
    outputs = ("out", "last_h", "last_c", "b", "h", "c")
    statistics = ("b", "h", "c")  # h and c are the states before each step
    writes_any_strides = ("out",)

    def infer(
        self,
        a: Layout,
        h0: Layout,
        c0: Any,
        weight: Layout,
        bias: Any,
        peephole: Any,
        lengths: Any,
        **settings: Any,
    ) -> Any:
        h, c = (x and Layout.dense(x.dtype, (a.shape[0], *x.shape)) for x in (h0, c0))
        last_h, last_c = (x and Layout.dense(x.dtype, x.shape) for x in (h0, c0))
        return h, last_h, last_c, Layout.dense(a.dtype, a.shape), h, c

    def reference(
        self,
        a: Array,
        h: Array,
        c: Any,
        weight: Array,
        bias: Any,
        peephole: Any,
        lengths: Any,
        *,
        cell: str,
        reverse: bool,
    ) -> Any:
        if lengths is not None:
            check_range(BAD_INPUT_LENGTH.format("recurrent layer"), lengths, len(a) + 1)
        out, all_h, all_c = np.empty((3, len(a), *h.shape), a.dtype)
        b, columns = np.empty_like(a), np.ascontiguousarray(weight.T)
        for t in _times(len(a), reverse):
            b[t] = h @ columns if bias is None else h @ columns + bias
            new_h, new_c, _ = cells.step(cells.ON_ARRAYS, cell, a[t], b[t], h, c, peephole)
            out[t] = _where_active(lengths, t, new_h, 0)
            all_h[t], h = h, _where_active(lengths, t, new_h, h)
            if c is not None:
                all_c[t], c = c, _where_active(lengths, t, new_c, c)
        return out, h, c, b, all_h, all_c

    def definition(
        self,
        a: Tensor,
        h: Tensor,
        c: Any,
        weight: Tensor,
        bias: Any,
        peephole: Any,
        lengths: Any,
        *,
        cell: str,
        reverse: bool,
    ) -> Any:
        """Only for higher derivatives: the kernels and the reference take every input."""
        inputs, outputs = widen(a).unbind(), []
        for t in _times(len(a), reverse):
            b = product(h, weight.t(), bias)
            new_h, new_c, _ = cells.step(cells.ON_TENSORS, cell, inputs[t], b, h, c, peephole)
            out = new_h = new_h.to(a.dtype)
            if lengths is not None:
                active = (lengths > t).unsqueeze(1)
                out, new_h = out.where(active, 0), new_h.where(active, h)
                new_c = None if c is None else new_c.where(active, c)
            outputs.append(out)
            h, c = new_h, new_c
        return stack(outputs[::-1] if reverse else outputs), h, c

    def gradients(
        self,
        grads: Gradients,
        needs: Sequence[bool],
        a: Tensor,
        h0: Tensor,
        c0: Any,
        weight: Tensor,
        bias: Any,
        peephole: Any,
        lengths: Any,
        b: Tensor,
        h: Tensor,
        c: Any,
        cell: str,
        reverse: bool,
    ) -> Gradients:
        settings = {"cell": cell, "reverse": reverse}
        if state.grad_enabled:
            inputs = a, h0, c0, weight, bias, peephole, lengths
            return self._differentiable_gradients(grads[:3], needs, inputs, settings)
        last = (None if x is None else widen(x).contiguous() for x in grads[1:3])
        grad_a, grad_b, grad_h0, grad_c0, peephole_terms = RECURRENCE_BACKWARD.all_outputs(
            grads[0], *last, a, b, h, c, weight, peephole, lengths, **settings
        )
        grad_b = grad_a if grad_b is None else grad_b
        return (
            grad_a,
            grad_h0 + product(grad_b[-1 if reverse else 0], weight) if needs[1] else None,
            grad_c0,
            product(grad_b.flatten(0, 1).t(), h.flatten(0, 1)) if needs[3] else None,
            grad_b,  # the engine sums these two over their leading dimensions
            peephole_terms,
        )

    def _differentiable_gradients(
        self, grads: Gradients, needs: Sequence[bool], inputs: Sequence[Any], settings: Any
    ) -> Gradients:
        # Through fresh views, or a path from one input to another would be counted here too.
        views = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        targets = [x for x, need in zip(views, needs, strict=True) if need]
        pairs = zip(self.define(views, settings), grads, strict=True)
        roots = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
        outputs, seeds = [y for y, _ in roots], [seed for _, seed in roots]
        found = iter(differentiate(outputs, targets, seeds, create_graph=True, allow_unused=True))
        return [next(found) if need else None for need in needs]


class RecurrenceBackward(Op):
    """Only the GRU has a `grad_b` that differs from `grad_a`. `grad_h0` lacks what reaches h0
    through the first step's product, and the peephole's terms are not summed over the batch.
    """

    outputs = ("grad_a", "grad_b", "grad_h0", "grad_c0", "peephole_terms")

    def infer(
        self,
        grad: Any,
        grad_h: Any,
        grad_c: Any,
        a: Layout,
        b: Layout,
        h: Layout,
        c: Any,
        weight: Layout,
        peephole: Any,
        lengths: Any,
        *,
        cell: str,
        reverse: bool,
    ) -> Any:
        wide, (_, batch, size) = dtypes.widened(a.dtype), h.shape
        carried = Layout.dense(wide, (batch, size))
        terms = peephole and Layout.dense(wide, (batch, 3, size))
        return b, b if cell == "gru" else None, carried, c and carried, terms

    def reference(
        self,
        grad: Any,
        grad_h: Any,
        grad_c: Any,
        a: Array,
        b: Array,
        h: Array,
        c: Any,
        weight: Array,
        peephole: Any,
        lengths: Any,
        *,
        cell: str,
        reverse: bool,
    ) -> Any:
        grad_h, grad_c = (np.zeros_like(h[0]) if x is None else x for x in (grad_h, grad_c))
        grad_a, grad_b = np.empty((2, *a.shape), a.dtype)
        terms = np.zeros((h.shape[1], 3, h.shape[2]), a.dtype)
        for t in _times(len(a), not reverse):
            old_c = None if c is None else c[t]
            _, new_c, values = cells.step(cells.ON_ARRAYS, cell, a[t], b[t], h[t], old_c, peephole)
            total = grad_h if grad is None else grad_h + grad[t]
            found = cells.step_backward(cell, values, total, grad_c, peephole)
            grad_a[t], grad_b[t], direct, grad_c = (
                _where_active(lengths, t, new, old)
                for new, old in zip(found, (0, 0, grad_h, grad_c), strict=True)
            )
            grad_h = direct + grad_b[t] @ weight
            if peephole is not None:
                gates = grad_a[t].reshape(len(terms), 4, -1)[:, [0, 1, 3]]
                terms += gates * np.stack([c[t], c[t], _where_active(lengths, t, new_c, 0)], 1)
        return grad_a, grad_b, direct, grad_c, terms


RECURRENCE, RECURRENCE_BACKWARD = Recurrence(), RecurrenceBackward()
