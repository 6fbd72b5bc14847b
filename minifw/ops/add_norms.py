"""The fused forms of add-and-norm. All run the one row kernel of `norms.AddNorm`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from minifw.ops.checks import as_number, check_act, check_product_types
from minifw.ops.linear import linear
from minifw.ops.norms import Quantisation, add_norm

if TYPE_CHECKING:
    from minifw._tensor import Tensor


def _quantisation(
    op: str, quant_scale: float | None, rounding: str, qmin: int, qmax: int
) -> Quantisation | None:
    if rounding not in ("even", "away"):
        raise ValueError(f"{op}: rounding must be 'even' or 'away', not {rounding!r}.")
    if not (-128 <= qmin < qmax <= 127 and qmax > 0) or qmin % 1 or qmax % 1:
        raise ValueError(
            f"{op}: qmin {qmin} and qmax {qmax} must be whole numbers that fit in int8, "
            "with qmax above both qmin and 0."
        )
    if quant_scale is None:
        return None
    scale = float(quant_scale)
    if not 0 < scale < math.inf:
        raise ValueError(
            f"{op}: quant_scale is 1 / the largest magnitude, so must be positive and finite, "
            f"not {scale}. Pass None for a result in floats."
        )
    return Quantisation(qmax * scale, float(qmin), float(qmax), rounding == "away")


def bias_dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    p: float = 0.0,
    return_sum: bool = False,
    *,
    eps: float = 1e-5,
    training: bool = True,
) -> Any:
    """LayerNorm of h = residual + dropout(x + bias), as one kernel. `return_sum` adds h."""
    op = "bias_dropout_add_layer_norm"
    vectors = {"ln_weight": ln_weight, "ln_bias": ln_bias, "bias": bias}
    result, h = add_norm(op, x, residual, vectors, eps=eps, p=p, training=training)
    return (result, h) if return_sum else result


def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm of x + residual, as one kernel."""
    vectors = {"ln_weight": ln_weight, "ln_bias": ln_bias, "bias": None}
    return add_norm("skip_layer_norm", x, residual, vectors, eps=eps)[0]


def linear_add_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    act: str | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm of act(x @ weight.T + bias) + residual: a product, then one kernel."""
    op = "linear_add_layer_norm"
    check_act(op, act, ["relu"])
    check_product_types(op, x, weight=weight)
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    if not fits or residual.shape != (*x.shape[:-1], weight.shape[0]):
        raise RuntimeError(
            f"{op}: x {tuple(x.shape)}, weight {tuple(weight.shape)} and residual "
            f"{tuple(residual.shape)} must be (..., K), (E, K) and (..., E). "
            "Weights are (out_features, in_features)."
        )
    vectors = {"ln_weight": ln_weight, "ln_bias": ln_bias, "bias": bias}
    return add_norm(op, linear(x, weight), residual, vectors, eps=eps, act=act)[0]


def fused_layer_norm(
    x: Tensor,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_alpha: float = 1.0,
    quant_scale: float | None = None,
    rounding: str = "even",
    qmin: int = -127,
    qmax: int = 127,
    *,
    eps: float = 1e-5,
) -> Any:
    """LayerNorm of h = x + bias + residual_alpha * residual, and with a residual, h too.

    With `quant_scale`, the norm y is returned as int8: clamp(round(qmax * quant_scale * y)).
    """
    op, vectors = "fused_layer_norm", {"ln_weight": ln_weight, "ln_bias": ln_bias, "bias": bias}
    fix = "To learn it, pass residual_alpha * residual as the residual."
    alpha = as_number(op, "residual_alpha", residual_alpha, fix)
    int8 = _quantisation(op, quant_scale, rounding, qmin, qmax)
    result, h = add_norm(op, x, residual, vectors, eps=eps, quantisation=int8, alpha=alpha)
    return result if residual is None else (result, h)


def fused_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    quant_scale: float | None = None,
    rounding: str = "even",
    qmin: int = -127,
    qmax: int = 127,
    *,
    eps: float = 1e-5,
) -> Any:
    """RMSNorm of h = x + bias + residual, plus `norm_bias`, and with a residual, h too.

    With `quant_scale`, the norm y is returned as int8: clamp(round(qmax * quant_scale * y)).
    """
    op, vectors = "fused_rms_norm", {"weight": weight, "norm_bias": norm_bias, "bias": bias}
    int8 = _quantisation(op, quant_scale, rounding, qmin, qmax)
    result, h = add_norm(op, x, residual, vectors, eps=eps, rms=True, quantisation=int8)
    return result if residual is None else (result, h)
