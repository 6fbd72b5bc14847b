"""Ops over whole lists of tensors, so that an optimizer step is a few launches, not hundreds."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from minifw.core import dtypes
from minifw.core.host import feed
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.ops.elementwise import widen
from minifw.ops.joining import cat, stack

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Item = TypeVar("Item")
Commit = Callable[["Tensor", "Tensor"], "Tensor"]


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


def committer(like: Tensor, *skips: Tensor | None) -> Commit:
    """Like `Tensor.copy_`, but it leaves the target alone after a bad index, or if a skip holds."""
    reasons = [skip.to(like.device) for skip in skips if skip is not None]
    if like._storage.backend.raises_late:
        reasons.append(BAD_INDEX_FLAG(out=like.new_empty((), dtype=dtypes.int64)) != 0)
    if not reasons:
        return lambda target, values: target.copy_(values)
    is_skipped = functools.reduce(operator.or_, reasons)
    return lambda target, values: target.copy_(target.where(is_skipped, values))


class ScaleAll(Op):
    def definition(self, factor: Tensor, *tensors: Tensor) -> None:
        for x in tensors:
            x.mul_(factor)


class CopyAll(Op):
    """Cast each input to its output. The compiler gathers the casts of weights into one."""

    def definition(self, *tensors: Tensor) -> Sequence[Tensor]:
        return tensors


class AdamStep(Op):
    """`settings` holds lr, beta1, beta2, eps, weight decay and whether to skip, in float64.

    Then, per parameter: itself, its gradient, both moments, its step count and, for AMSGrad, the
    largest second moment.
    """

    heeds_bad_indices = True

    def definition(
        self, settings: Tensor, *tensors: Tensor, decoupled: bool, maximize: bool, amsgrad: bool
    ) -> None:
        lr, beta1, beta2, eps, decay, skip = settings.unbind()
        stride, commit = 5 + amsgrad, committer(settings, skip != 0)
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


def adam_step_(
    states: Sequence[Sequence[Tensor]],
    read_settings: Callable[[], Sequence[float]],
    skip: Tensor | None,
    **switches: bool,
) -> None:
    """Update parameters and their states, each given in the order that `AdamStep` lists."""
    for group in _alike([tensors[0] for tensors in states], states):
        backend = group[0][0]._storage.backend
        settings = feed(backend, lambda: np.array([*read_settings(), 0], np.float64))
        if skip is not None:
            settings = cat([settings[:-1], skip.to(settings).view(1)])
        inputs = list(itertools.chain.from_iterable(group))
        written = inputs.copy()
        del written[1 :: len(group[0])]  # the gradients
        ADAM_STEP.apply((settings, *inputs), switches, out=written)
