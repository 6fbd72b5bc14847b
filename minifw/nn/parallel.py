"""One model on several processes, each with a share of every batch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from minifw._tensor import Tensor
from minifw.compiler.trees import flatten, unflatten
from minifw.core.device import DeviceLike, device
from minifw.core.missing import module_getattr
from minifw.core.state import state
from minifw.distributed._group import ProcessGroup, chosen_group
from minifw.distributed._replica import Replica
from minifw.nn.modules.module import Module
from minifw.ops.collectives import finish_all

__all__ = ["DistributedDataParallel"]
__getattr__ = module_getattr(__name__)

BUCKET_MIB = 25


class DistributedDataParallel(Module):
    """Starts `module` from rank 0's weights, and averages its gradients in each backward pass.

    Buffers take rank 0's values then too, and before a forward pass in grad mode. Unused
    parameters are always allowed. With `static_graph`, those that the first step leaves unused are
    left out from then on. Arguments are moved to the card in `device_ids`. `output_device`, `dim`,
    `find_unused_parameters` and `gradient_as_bucket_view` change nothing.
    """

    module: Module

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        *,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        chosen_group("DistributedDataParallel", process_group)
        self.module = module
        self.device_ids = list(device_ids) if device_ids else None
        self._check_device()
        listed = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        ignored = [name.replace("_orig_mod.", "") for name in listed]
        bucket_bytes = int((BUCKET_MIB if bucket_cap_mb is None else bucket_cap_mb) * 2**20)
        replica = self._replica = Replica(module, ignored, bucket_bytes, static_graph)
        self.broadcast_buffers = broadcast_buffers
        tensors = replica.parameters() | replica.shared_buffers()
        replica.check_alike(tensors)
        if init_sync:
            replica.start_broadcast(tensors, "sharing the weights")
            finish_all()
        self._listen()

    def _check_device(self) -> None:
        found = {x.device for x in self.module.parameters()}
        if self.device_ids and (len(self.device_ids) > 1 or {x.type for x in found} != {"cuda"}):
            raise ValueError(
                "DistributedDataParallel: device_ids names the one GPU that the module is on, but "
                f"it is {self.device_ids} and the module is on {sorted(map(str, found))}."
            )

    def _listen(self) -> None:
        self._replica.listen()
        weakref.finalize(self, self._replica.stop_listening).atexit = False

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._listen()  # a copy's parameters are new

    @property
    def broadcast_buffers(self) -> bool:
        """While it is false, each rank's buffers are its own."""
        return self._replica.shares_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, wanted: bool) -> None:
        self._replica.shares_buffers = bool(wanted)

    @property
    def require_backward_grad_sync(self) -> bool:
        """While it is false, backward leaves this rank's gradients as they are."""
        return self._replica.is_on

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, wanted: bool) -> None:
        self._replica.is_on = bool(wanted)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only add up. The next one outside averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = _moved((args, kwargs), device(self.device_ids[0]))
        if state.grad_enabled:  # without it, one rank may evaluate alone
            self._replica.before_forward()
        return self.module(*args, **kwargs)


def _moved(tree: Any, where: device) -> Any:
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return unflatten(structure, (x.to(where) if isinstance(x, Tensor) else x for x in leaves))
