"""Ops over whole lists of tensors, so that an optimizer step is a few launches, not hundreds."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from minifw.core import dtypes
from minifw.core.host import feed
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.elementwise import widen
from minifw.ops.joining import stack

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Item = TypeVar("Item")


def _alike(leads: Sequence[Tensor], items: Sequence[Item]) -> Iterable[list[Item]]:
    """The items grouped by the device and dtype of their leads: a kernel takes one group."""
    groups: dict[Any, list[Item]] = defaultdict(list)
    for lead, item in zip(leads, items, strict=True):
        groups[lead._storage.backend, lead._layout.dtype].append(item)
    return groups.values()


class SumOfSquares(Op):
    def infer(self, *tensors: Layout) -> Layout:
        return Layout.dense(dtypes.widened(tensors[0].dtype), ())

    def definition(self, *tensors: Tensor) -> Tensor:
        return stack([(widen(x) ** 2).sum() for x in tensors]).sum()


class BadIndexFlag(Op):
    """Nonzero from when a kernel meets a bad index until that has been raised."""

    heeds_bad_indices = True


def committer(like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Like `Tensor.copy_`, but a step computed from a bad index leaves the target alone."""
    if not like._storage.backend.raises_late:
        return lambda target, values: target.copy_(values)
    is_bad = BAD_INDEX_FLAG(out=like.new_empty((), dtype=dtypes.int64)) != 0
    return lambda target, values: target.copy_(target.where(is_bad, values))


class ScaleAll(Op):
    def definition(self, factor: Tensor, *tensors: Tensor) -> None:
        for x in tensors:
            x.mul_(factor)


class CopyAll(Op):
    """Cast each input to its output. The compiler gathers the casts of weights into one."""

    def definition(self, *tensors: Tensor) -> Sequence[Tensor]:
        return tensors


class AdamStep(Op):
    """`settings` holds lr, beta1, beta2, eps and weight decay in float64. Then, per parameter:
    itself, its gradient, both moments, its step count and, for AMSGrad, the largest second moment.
    """

    heeds_bad_indices = True

    def definition(
        self, settings: Tensor, *tensors: Tensor, decoupled: bool, maximize: bool, amsgrad: bool
    ) -> None:
        lr, beta1, beta2, eps, decay = settings.unbind()
        stride, commit = 5 + amsgrad, committer(settings)
        for start in range(0, len(tensors), stride):
            parameter, grad, mean, square, step, *peak = tensors[start : start + stride]
            count = commit(step, step + 1).double()
            weights, grad = widen(parameter), widen(-grad if maximize else grad)
            if decoupled:
                weights = weights * (1 - lr * decay)
            else:
                grad = grad + decay * weights
            first = widen(mean) + (1 - beta1) * (grad - mean)
            second = widen(square) * beta2 + (1 - beta2) * grad**2
            commit(mean, first)
            commit(square, second)
            if amsgrad:
                second = commit(peak[0], peak[0].maximum(second))
            spread = second.sqrt() * (1 - beta2**count).rsqrt() + eps
            commit(parameter, weights - lr / (1 - beta1**count) * first / spread)


SUM_OF_SQUARES, SCALE_ALL, COPY_ALL, ADAM_STEP = SumOfSquares(), ScaleAll(), CopyAll(), AdamStep()
BAD_INDEX_FLAG = BadIndexFlag()


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all the tensors' elements together, on the first one's device."""
    sums = [SUM_OF_SQUARES(*group).to(tensors[0].device) for group in _alike(tensors, tensors)]
    return sum(sums[1:], sums[0]).sqrt()


def scale_all_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    for targets in _alike(tensors, tensors):
        SCALE_ALL.apply((factor.to(targets[0].device), *targets), {}, out=targets)


def adam_step_(states: Sequence[Sequence[Tensor]], read_settings: Any, **switches: bool) -> None:
    """Update parameters and their states, each given in the order that `AdamStep` lists."""
    for group in _alike([tensors[0] for tensors in states], states):
        settings = feed(group[0][0]._storage.backend, read_settings)
        inputs = list(itertools.chain.from_iterable(group))
        written = inputs.copy()
        del written[1 :: len(group[0])]  # the gradients
        ADAM_STEP.apply((settings, *inputs), switches, out=written)
