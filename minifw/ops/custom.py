"""A user's own kernel as an op."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from minifw.core.formula import UserCode
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.state import state
from minifw.core.tensor_base import TensorBase
from minifw.ops.elementwise import as_operand

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class UserOp(Op):
    takes_complex = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.kernel = name, "user"

    def infer(self, *inputs: Any, layouts: tuple[Layout, ...], **settings: Any) -> Any:
        return layouts


class Kernel:
    """Your own CUDA or C code as an op, which `compile` can replay.

    `inputs` and `outputs` name its operands, with spaces between. `cuda` is the body of a kernel
    and `c` that of a function for the CPU; a device without one raises. In a body, a tensor `x`
    points at contiguous elements, and comes with `x_numel` and `x_shape`. A number is an `int64`
    or a `float64`, and `T` is the first tensor's type. `header` goes before either body.

    To give it a gradient, call it from an `autograd.Function`.
    """

    _unguarded = ("_op",)

    def __init__(
        self,
        name: str,
        inputs: str,
        outputs: str,
        *,
        cuda: str | None = None,
        c: str | None = None,
        header: str = "",
    ) -> None:
        self._code = UserCode(tuple(inputs.split()), tuple(outputs.split()), cuda, c, header)
        names = self._code.inputs + self._code.outputs
        are_names = all(re.fullmatch(r"[A-Za-z_]\w*", each, re.ASCII) for each in names)
        if not (are_names and len(set(names)) == len(names) and inputs.split() and outputs.split()):
            raise ValueError(
                f"{name}: inputs and outputs must be distinct C names with spaces between, "
                f"but are {inputs!r} and {outputs!r}."
            )
        self._op = UserOp(name)

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        name, expected = self._op.name, self._code.inputs
        if len(inputs) != len(expected):
            raise TypeError(f"{name}: expected the inputs {expected}, but got {len(inputs)}.")
        operands = [as_operand(name, value) for value in inputs]
        tensors = [x for x in operands if isinstance(x, TensorBase)]
        if not tensors or complex in map(type, operands):
            raise TypeError(f"{name}: expected at least one Tensor, and otherwise real numbers.")
        if state.grad_enabled and any(x.requires_grad for x in tensors):
            raise RuntimeError(
                f"{name}: an input requires grad, but a Kernel has no gradient. Call it in the "
                "forward of an autograd.Function, or under no_grad."
            )
        return [x.contiguous() if isinstance(x, TensorBase) else x for x in operands]

    def __call__(
        self,
        *inputs: Tensor | float,
        like: Tensor | Sequence[Tensor] | None = None,
        zeroed: bool = False,
        threads: int | None = None,
        block: int = 256,
    ) -> Any:
        """Run it, and return the output, or a tuple of them.

        Each output has the shape and dtype of `like`, or of its own entry there; by default those
        of the first tensor. It starts unwritten unless `zeroed`. On a GPU, at least `threads` run,
        by default one per element of the first output, in blocks of `block`.
        """
        operands, name, count = self._operands(inputs), self._op.name, len(self._code.outputs)
        first = next(x for x in operands if isinstance(x, TensorBase))
        given: Any = first if like is None else like
        examples: Sequence[Any] = [given] * count if isinstance(given, TensorBase) else given
        if len(examples) != count:
            raise ValueError(f"{name}: like has {len(examples)} tensors for {count} outputs.")
        block = operator.index(block)  # it is written into the source
        if not (0 < block <= 1024 and (threads is None or threads >= 0)):
            raise ValueError(f"{name}: block must be 1 to 1024, and threads at least 0.")
        layouts = tuple(Layout.dense(x.dtype, x.shape) for x in examples)
        outputs = self._op.all_outputs(
            *operands,
            layouts=layouts,
            code=self._code,
            zeroed=zeroed,
            threads=layouts[0].numel if threads is None else threads,
            block=block,
        )
        return outputs[0] if count == 1 else tuple(outputs)
