"""Mixed precision."""

from __future__ import annotations

import functools
import operator
import warnings
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.core.device import device as Device
from minifw.core.missing import module_getattr
from minifw.core.modes import autocast, no_grad
from minifw.core.state import untraced
from minifw.ops.multi_tensor import scale_all_, total_norm
from minifw.optim._built_in import BuiltInOptimizer
from minifw.optim.optimizer import Optimizer

__all__ = ["GradScaler", "autocast"]
__getattr__ = module_getattr(__name__)


class GradScaler:
    """Scales the loss up so that float16 gradients do not vanish, and skips steps that overflow.

    Call `scale(loss).backward()`, `step(optimizer)` and `update()`. With a built-in optimizer
    none of them waits for the GPU, so a compiled step can hold them all. A scaler for "cuda"
    does nothing when there is no GPU.
    """

    def __init__(
        self,
        device: DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        from minifw import cuda  # which subclasses this

        if enabled and Device(device).type == "cuda" and not cuda.is_available():
            warnings.warn("GradScaler does nothing, since there is no GPU.", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise ValueError(
                "GradScaler needs a growth_factor above 1 and a backoff_factor below 1."
            )
        self._enabled = enabled
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval
        self._initial = {"scale": init_scale, "_growth_tracker": 0}  # the good steps in a row
        self._current: dict[str, Tensor] = {}  # the same, on the first loss's device
        self._overflows: dict[Optimizer, Tensor] = {}  # of those unscaled since the last update
        self._stepped: set[Optimizer] = set()

    # For the compiler: see compiler/reach.py

    def _fed_entries(self) -> list[Any]:
        return []

    def _lazy_containers(self) -> list[Any]:
        return [self._current]

    def _scale(self, caller: str) -> Tensor:
        if not self._current:
            raise RuntimeError(f"GradScaler.{caller}: call scale(loss).backward() first.")
        return self._current["scale"]

    def scale(self, outputs: Any) -> Any:
        """A loss, or a list or tuple of them, times the current scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise ValueError(f"GradScaler.scale takes tensors, not a {type(outputs).__name__}.")
        if not self._current:
            types = dtypes.float32, dtypes.int64
            with untraced():
                for (name, value), dtype in zip(self._initial.items(), types, strict=True):
                    self._current[name] = outputs.new_full((), value, dtype=dtype)
        return outputs * self._current["scale"].to(outputs.device)

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, as clipping them needs."""
        if not self._enabled:
            return
        if optimizer in self._overflows:
            raise RuntimeError(
                "GradScaler.unscale_: these gradients have been unscaled since the last update()."
            )
        scale, groups = self._scale("unscale_"), optimizer.param_groups
        grads = [grad for group in groups for p in group["params"] if (grad := p.grad) is not None]
        if not grads:
            raise RuntimeError("GradScaler: none of this optimizer's parameters has a gradient.")
        if any(grad.dtype is dtypes.float16 for grad in grads):
            raise ValueError(
                "GradScaler cannot unscale float16 gradients. Keep the parameters in float32, "
                "and use autocast."
            )
        scale_all_(grads, scale.reciprocal())
        self._overflows[optimizer] = ~total_norm(grads).isfinite().to(scale.device)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients if that is still to do, and step unless they overflowed."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("GradScaler.step cannot take a closure.")
        if optimizer in self._stepped:
            raise RuntimeError("GradScaler.step: call update() before this optimizer's next step.")
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        overflow = self._overflows[optimizer]
        is_built_in = getattr(optimizer.step, "__func__", None) is BuiltInOptimizer.step
        if isinstance(optimizer, BuiltInOptimizer) and is_built_in and not (args or kwargs):
            return optimizer._step_unless(overflow)
        return None if overflow else optimizer.step(*args, **kwargs)

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Shrink the scale after an overflow, and grow it after `growth_interval` good steps."""
        if not self._enabled:
            return
        scale, streak = self._scale("update"), self._current["_growth_tracker"]
        if new_scale is not None:
            scale.fill_(new_scale.reshape(()) if isinstance(new_scale, Tensor) else new_scale)
        elif not self._overflows:
            raise RuntimeError("GradScaler.update: call step(optimizer) first.")
        else:
            overflow = functools.reduce(operator.or_, self._overflows.values())
            is_due, grown = streak + 1 >= self._growth_interval, scale * self._growth_factor
            after_good_step = grown.where(is_due & grown.isfinite(), scale)
            scale.copy_((scale * self._backoff_factor).where(overflow, after_good_step))
            streak.copy_((streak + 1).masked_fill(overflow | is_due, 0))
        self._overflows.clear()
        self._stepped.clear()

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._enabled

    def get_scale(self) -> float:
        """The current scale. This waits for the GPU."""
        return float((self._current or self._initial)["scale"]) if self._enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps. Empty if it is not enabled."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": int((self._current or self._initial)["_growth_tracker"]),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from minifw's or PyTorch's `state_dict`."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("GradScaler: the state is empty, as a disabled scaler saves it.")
        self._growth_factor = state_dict["growth_factor"]
        self._backoff_factor = state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
        self._initial = {name: state_dict[name] for name in self._initial}
        for name, tensor in self._current.items():
            tensor.fill_(state_dict[name])
