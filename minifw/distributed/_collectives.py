"""The collectives as users call them: checks, and copies of tensors that are not contiguous."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.core.backend import open_backends
from minifw.core.device import DeviceLike
from minifw.core.state import interrupt_trace
from minifw.distributed._group import ProcessGroup, chosen_group
from minifw.ops import collectives
from minifw.ops.collectives import Work

ReduceOp = enum.Enum("ReduceOp", "SUM AVG MAX MIN PRODUCT")


def _plain(name: str, *tensors: Tensor) -> list[Tensor]:
    """Without history, once they are known to be alike."""
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected a Tensor, not {type(x).__name__}.")
        if (x.dtype, x.device) != (tensors[0].dtype, tensors[0].device):
            raise TypeError(
                f"{name}: the tensors must be alike, but one is {x.dtype} on {x.device} and "
                f"another {tensors[0].dtype} on {tensors[0].device}."
            )
    return [x.detach() for x in tensors]


def _reduction(name: str, op: ReduceOp, x: Tensor) -> str:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be a ReduceOp, not {op!r}.")
    averages_integers = op is ReduceOp.AVG and not x.dtype.is_differentiable
    if averages_integers or (x.is_complex() and op not in (ReduceOp.SUM, ReduceOp.AVG)):
        raise TypeError(f"{name}: cannot take the {op.name} of {x.dtype} tensors.")
    return op.name


def _rank(name: str, rank: int, group: ProcessGroup) -> int:
    if not 0 <= operator.index(rank) < group._world.size:
        raise ValueError(f"{name}: there is no rank {rank} among {group._world.size}.")
    return operator.index(rank)


def _check_sizes(name: str, whole: Tensor, part: Tensor, group: ProcessGroup) -> None:
    if whole.numel() != group._world.size * part.numel():
        raise ValueError(
            f"{name}: with {group._world.size} ranks, a tensor of {tuple(part.shape)} needs a "
            f"partner of {group._world.size * part.numel()} elements, not {tuple(whole.shape)}."
        )


def start(
    kind: str,
    group: ProcessGroup,
    targets: Sequence[Tensor],
    source: Tensor | None = None,
    then: Callable[[], object] = lambda: None,
    **settings: Any,
) -> Work:
    """A collective on tensors of any strides. Without a `source`, it works in place."""
    if any(x._layout.overlaps_itself for x in targets):
        raise RuntimeError(f"{kind}: cannot write to a tensor whose elements overlap. Clone it.")
    packed = sources = [x.contiguous() for x in targets]
    if source is not None:
        is_inside = source._storage is targets[0]._storage
        sources = [(source.clone() if is_inside else source).contiguous()]

    def unpack() -> None:
        for target, values in zip(targets, packed, strict=True):
            if values is not target:
                target.copy_(values)
        then()

    route = group._may_use_nccl
    return collectives.start(sources, packed, unpack, may_use_nccl=route, kind=kind, **settings)


def _handed_over(work: Work, async_op: bool) -> Work | None:
    if async_op:
        return work
    work.wait()
    return None


def all_reduce(
    tensor: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine `tensor` over the ranks, in place. With `async_op`, call `wait` on the result."""
    group, (x,) = chosen_group("all_reduce", group), _plain("all_reduce", tensor)
    work = start("all_reduce", group, [x], reduce=_reduction("all_reduce", op, x))
    return _handed_over(work, async_op)


def reduce(
    tensor: Tensor,
    dst: int,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """As `all_reduce`, but only rank `dst` gets the result."""
    group, (x,) = chosen_group("reduce", group), _plain("reduce", tensor)
    is_wanted = _rank("reduce", dst, group) == group._world.rank
    return all_reduce(x if is_wanted else x.clone(), op, group, async_op)


def broadcast(
    tensor: Tensor, src: int, group: ProcessGroup | None = None, async_op: bool = False
) -> Work | None:
    """Give `tensor` the values that it has on rank `src`."""
    group, targets = chosen_group("broadcast", group), _plain("broadcast", tensor)
    work = start("broadcast", group, targets, root=_rank("broadcast", src, group))
    return _handed_over(work, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill the output with every rank's input, one after another."""
    name = "all_gather_into_tensor"
    group, (whole, part) = chosen_group(name, group), _plain(name, output_tensor, input_tensor)
    _check_sizes(name, whole, part, group)
    return _handed_over(start("all_gather", group, [whole], part), async_op)


def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Fill each tensor of the list with that rank's `tensor`."""
    group = chosen_group("all_gather", group)
    own, *targets = _plain("all_gather", tensor, *tensor_list)
    if [x.shape for x in targets] != [own.shape] * group._world.size:
        raise ValueError(
            f"all_gather: expected {group._world.size} tensors of {tuple(own.shape)}, "
            f"but got {[tuple(x.shape) for x in targets]}."
        )
    whole = own.new_empty(len(targets), *own.shape)

    def share_out() -> None:
        for target, values in zip(targets, whole, strict=True):
            target.copy_(values)

    return _handed_over(start("all_gather", group, [whole], own, share_out), async_op)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Combine `input` over the ranks, cut it in equal parts, and give each rank its part."""
    name = "reduce_scatter_tensor"
    group, (part, whole) = chosen_group(name, group), _plain(name, output, input)
    _check_sizes(name, whole, part, group)
    work = start("reduce_scatter", group, [part], whole, reduce=_reduction(name, op, part))
    return _handed_over(work, async_op)


def gathered(call: str, value: Any, group: ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`, by way of the host."""
    interrupt_trace(f"it calls {call}")
    return chosen_group(call, group)._world.gather(call, value)


def barrier(group: ProcessGroup | None = None, *, device_ids: Sequence[int] | None = None) -> None:
    """Return once every rank has come here and its devices are idle."""
    interrupt_trace("it calls barrier")
    collectives.finish_all()
    for backend in open_backends():
        backend.synchronize()
    gathered("barrier", None, group)


def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroup | None = None) -> None:
    """Fill the list with every rank's `obj`, which is pickled."""
    size = chosen_group("all_gather_object", group)._world.size
    if len(object_list) != size:
        raise ValueError(f"all_gather_object: the list has {len(object_list)} places, not {size}.")
    object_list[:] = gathered("all_gather_object", obj, group)


def broadcast_object_list(
    object_list: list[Any],
    src: int = 0,
    group: ProcessGroup | None = None,
    device: DeviceLike | None = None,
) -> None:
    """Give the list the contents that it has on rank `src`, pickled. `device` changes nothing."""
    name = "broadcast_object_list"
    is_source = _rank(name, src, group := chosen_group(name, group)) == group._world.rank
    lists = gathered(f"{name} from rank {src}", object_list if is_source else None, group)
    if not is_source:
        object_list[:] = lists[src]
