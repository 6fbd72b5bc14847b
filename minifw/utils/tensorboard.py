"""Event files for TensorBoard, written by tensorboardX."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.missing import module_getattr

try:
    import tensorboardX
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'SummaryWriter needs the tensorboard extra. From a clone: pip install ".[tensorboard]"'
    ) from error

__all__ = ["SummaryWriter"]
__getattr__ = module_getattr(__name__)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        array = value.to(dtypes.widened(value.dtype)).numpy(force=True)
        return array.copy() if array.ndim else array.item()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def converting(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, *_plain(args), **_plain(kwargs))

    return converting


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Logs scalars, histograms, images, text and more. Every `add_` method takes tensors."""

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(log_dir and os.fspath(log_dir), *args, **kwargs)
        self.log_dir: str = self.logdir

    def get_logdir(self) -> str:
        """The folder of the event files."""
        return self.log_dir

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        *,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """Log a run's settings with its results, in a folder of their own."""
        super().add_hparams(_plain(hparam_dict), _plain(metric_dict), run_name, global_step)

    def add_graph(self, *args: Any, **kwargs: Any) -> None:
        """Refused: the graph would come from TorchScript."""
        raise NotImplementedError("add_graph needs TorchScript, which minifw lacks. Leave it out.")


for _name, _method in vars(tensorboardX.SummaryWriter).items():
    if _name.startswith("add_") and _name not in vars(SummaryWriter):
        setattr(SummaryWriter, _name, _taking_tensors(_method))
