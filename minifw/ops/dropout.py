"""Dropout, alone and fused with its neighbours. Backward draws the mask again: none is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minifw.core import dtypes
from minifw.core.backend import Signature
from minifw.core.layout import Layout
from minifw.core.op import Op
from minifw.core.tape import Gradients
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.checks import check_act, check_floating
from minifw.ops.elementwise import widen
from minifw.ops.random import KEEP, draw

if TYPE_CHECKING:
    from minifw._tensor import Tensor

Wanted = tuple[dtypes.dtype | None, ...]  # per output of a backward op: its type, or None to skip


def dropout_settings(p: float) -> dict[str, Any]:
    """Keep an element if its 16-bit draw reaches the threshold, and scale it."""
    return {"threshold": round(p * 2**16), "keep_scale": 0.0 if p == 1 else 1 / (1 - p)}


def drop(x: Tensor, key: Tensor | None, call: int | None, p: float) -> Tensor:
    """The definition of dropout, for use in other definitions."""
    if key is None:
        return x
    settings = dropout_settings(p)
    scale: float = settings["keep_scale"]
    keep = KEEP(key, call, settings["threshold"], layout=Layout.dense(dtypes.bool, x.shape))
    return x * keep * scale


def dropout_draw(op: str, x: Tensor, p: float, training: bool) -> tuple[Any, Any, float]:
    """The `key`, `call` and `p` of a dropout. One that changes nothing draws nothing."""
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: dropout probability has to be between 0 and 1, but got {p}.")
    return (*draw(x), float(p)) if training and p else (None, None, 0.0)


def wanted_types(layouts: Sequence[Any], needs: Sequence[bool], *inputs: int) -> Wanted:
    return tuple([layouts[index].dtype if needs[index] else None for index in inputs])


def check_row_operands(op: str, x: Tensor, residual: Tensor | None, **vectors: Any) -> None:
    """`x` and `residual` are floats of one shape, and each vector is as long as a row."""
    check_floating(op, x=x, residual=residual, **vectors)
    shape = x._layout.shape
    if residual is not None and residual._layout.shape != shape:
        raise RuntimeError(
            f"{op}: x {shape} and residual {tuple(residual.shape)} must be equal in shape."
        )
    for name, vector in vectors.items():
        if vector is not None and (not shape or vector._layout.shape != shape[-1:]):
            raise RuntimeError(
                f"{op}: {name} has shape {tuple(vector.shape)}, but must be a vector as "
                f"long as a row of the input {shape}."
            )


def packed(*tensors: Any) -> list[Any]:
    """Row kernels read contiguous tensors."""
    return [None if x is None else x.contiguous() for x in tensors]


class _EpilogueKernel(Op):
    def kernel_settings(self, signature: Signature) -> Mapping[str, Any]:
        forward, backward = ACTIVATIONS.get(signature.settings["act"], (None, None))
        return {
            **dropout_settings(signature.settings["p"]),
            "activation": forward.expression if forward else "x",
            "activation_backward": backward.expression if backward else "grad",
        }


class Epilogue(_EpilogueKernel):
    """residual + drop(act(x + bias)). Any part may be absent."""

    writes_any_float = ("out",)

    def infer(
        self, x: Layout, residual: Any, bias: Any, key: Any, call: Any, **settings: Any
    ) -> Layout:
        element = dtypes.promote_types(x.dtype, residual.dtype) if residual else x.dtype
        return Layout.dense(element, x.shape)

    def definition(
        self, x: Tensor, residual: Any, bias: Any, key: Any, call: Any, *, act: Any, p: float
    ) -> Tensor:
        z = widen(x) if bias is None else widen(x) + bias
        branch = drop(ACTIVATIONS[act].forward(z) if act else z, key, call, p)
        return branch if residual is None else residual + branch

    def _gradients(
        self, grad: Tensor, x: Any, bias: Any, key: Any, call: Any, wanted: Wanted, **settings: Any
    ) -> Gradients:
        grad_x = grad_bias = None
        if any(wanted):
            grad_x, grad_bias = EPILOGUE_BACKWARD.all_outputs(
                grad.contiguous(), x, bias, key, call, wanted=wanted, **settings
            )
        return grad_x, grad, grad_bias


class BiasActDropout(Epilogue):
    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        bias: Any,
        key: Any,
        call: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        act: str,
        p: float,
    ) -> Gradients:
        wanted = wanted_types(layouts, needs, 0, 2)
        return self._gradients(grad, x, bias, key, call, wanted, act=act, p=p)


class BiasDropoutAdd(Epilogue):
    """With no activation, backward needs neither x nor the bias."""

    def gradients(
        self,
        grad: Tensor,
        key: Any,
        call: Any,
        layouts: Sequence[Any],
        needs: Sequence[bool],
        p: float,
    ) -> Gradients:
        wanted = wanted_types(layouts, needs, 0, 2)
        return self._gradients(grad, None, None, key, call, wanted, act=None, p=p)


class Dropout(BiasDropoutAdd):
    """With neither bias nor residual."""


class EpilogueBackward(_EpilogueKernel):
    outputs = writes_any_float = ("grad_x", "grad_bias")
    reads_any_float = ("grad",)

    def infer(
        self, grad: Layout, x: Any, bias: Any, key: Any, call: Any, *, wanted: Wanted, **_: Any
    ) -> Any:
        shapes = grad.shape, grad.shape[-1:]
        return [t and Layout.dense(t, shape) for t, shape in zip(wanted, shapes, strict=True)]

    def definition(
        self,
        grad: Tensor,
        x: Any,
        bias: Any,
        key: Any,
        call: Any,
        *,
        wanted: Wanted,
        act: Any,
        p: float,
    ) -> Gradients:
        grad_x = drop(widen(grad), key, call, p)
        if act:
            z = widen(x) if bias is None else widen(x) + bias
            grad_x = ACTIVATIONS[act].backward(grad_x, z)
        return grad_x, grad_x.sum_to_size(grad.shape[-1:]) if wanted[1] else None


BIAS_ACT_DROPOUT, BIAS_DROPOUT_ADD, DROPOUT = BiasActDropout(), BiasDropoutAdd(), Dropout()
BIAS_ACT_DROPOUT.kernel = BIAS_DROPOUT_ADD.kernel = DROPOUT.kernel = "epilogue"
EPILOGUE_BACKWARD = EpilogueBackward()


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    key, call, p = dropout_draw("dropout", input, p, training)
    if key is None:
        return input
    check_floating("dropout", x=input)
    result = DROPOUT(input.contiguous(), None, None, key, call, act=None, p=p)
    return input.copy_(result) if inplace else result


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, ...)."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: expected (N, C, H, W), but got {tuple(input.shape)}.")
    ones = input.new_ones(*input.shape[:2], *[1] * (input.ndim - 2))
    scales = dropout(ones, p, training)
    if scales is ones:
        return input
    return input.mul_(scales) if inplace else input * scales


def bias_dropout_add(
    x: Tensor, residual: Tensor, bias: Tensor | None = None, p: float = 0.0, training: bool = True
) -> Tensor:
    """residual + dropout(x + bias), as one kernel each way."""
    check_row_operands("bias_dropout_add", x, residual, bias=bias)
    key, call, p = dropout_draw("bias_dropout_add", x, p, training)
    return BIAS_DROPOUT_ADD(*packed(x, residual, bias), key, call, act=None, p=p)


def bias_act_dropout(
    x: Tensor,
    bias: Tensor | None = None,
    act: str | None = "gelu",
    p: float = 0.0,
    training: bool = True,
) -> Tensor:
    """dropout(act(x + bias)), as one kernel each way."""
    check_act("bias_act_dropout", act, ACTIVATIONS)
    check_row_operands("bias_act_dropout", x, None, bias=bias)
    key, call, p = dropout_draw("bias_act_dropout", x, p, training)
    op = BIAS_ACT_DROPOUT if act else BIAS_DROPOUT_ADD
    return op(*packed(x, None, bias), key, call, act=act, p=p)
