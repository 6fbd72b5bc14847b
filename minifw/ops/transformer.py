"""A transformer's blocks, as chains of products and smaller fused ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core.layout import Shape
from minifw.core.modes import autocast_up
from minifw.core.state import Mode
from minifw.ops.activations import ACTIVATIONS
from minifw.ops.add_norms import bias_dropout_add_layer_norm
from minifw.ops.checks import check_act, check_floating, check_product_types
from minifw.ops.dropout import bias_act_dropout, bias_dropout_add
from minifw.ops.linear import linear
from minifw.ops.norms import layer_norm
from minifw.ops.packed_attention import packed_attention, projected_heads

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class RowNorm(NamedTuple):
    """A LayerNorm over the last dimension."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[-1:], *self)


def residual_block(
    x: Tensor,
    branch: Callable[[Tensor], Tensor],
    weight: Tensor,
    bias: Tensor | None,
    norm: RowNorm,
    *,
    p: float,
    norm_first: bool,
    add_residual: bool = True,
) -> Tensor:
    """x + dropout(linear(branch(x))), with the norm before the branch or after the sum."""
    y = linear(branch(norm(x) if norm_first else x), weight)
    if not add_residual:
        y = bias_act_dropout(y, bias, None, p)
        return y if norm_first else norm(y)
    if norm_first:
        return bias_dropout_add(y, x, bias, p)
    residual = autocast_up(x)
    with Mode(autocast={}):  # the result is the next block's residual, and so stays wide
        result: Tensor = bias_dropout_add_layer_norm(
            y, residual, bias, norm.weight, norm.bias, p, eps=norm.eps
        )
    return result


def _check_parameters(op: str, x: Tensor, **expected: tuple[Tensor | None, Shape]) -> None:
    for name, (tensor, shape) in expected.items():
        check_floating(op, **{name: tensor})
        if tensor is not None and (x.ndim == 0 or tensor.shape != shape):
            hint = " Weights are (out_features, in_features)." if len(shape) == 2 else ""
            raise RuntimeError(
                f"{op}: with x {tuple(x.shape)}, {name} must be {tuple(shape)}, "
                f"not {tuple(tensor.shape)}.{hint}"
            )


def _rates(op: str, training: bool, *rates: float) -> list[float]:
    if not all(0 <= p <= 1 for p in rates):
        raise ValueError(f"{op}: dropout probabilities have to be between 0 and 1, not {rates}.")
    return [p * training for p in rates]


def fused_attention(
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    num_heads: int,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    norm_first: bool = False,
    attn_dropout_p: float = 0.0,
    dropout_p: float = 0.0,
    add_residual: bool = True,
    *,
    eps: float = 1e-5,
    training: bool = True,
) -> Tensor:
    """A self-attention block on x (batch, positions, E). In a bool mask, True attends."""
    op, row = "fused_attention", x.shape[-1:]
    vectors = {
        "out_bias": (out_bias, row),
        "ln_weight": (ln_weight, row),
        "ln_bias": (ln_bias, row),
    }
    _check_parameters(op, x, out_weight=(out_weight, (*row, *row)), **vectors)
    check_product_types(op, x, out_weight=out_weight)
    inner_p, p = _rates(op, training, attn_dropout_p, dropout_p)

    def branch(u: Tensor) -> Tensor:
        qkv = projected_heads(op, u, qkv_weight, qkv_bias, num_heads)
        return packed_attention(op, qkv, attn_mask, inner_p, is_causal, None).flatten(2)

    norm = RowNorm(ln_weight, ln_bias, eps)
    return residual_block(
        x, branch, out_weight, out_bias, norm, p=p, norm_first=norm_first, add_residual=add_residual
    )


def fused_feedforward(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    ln_weight: Tensor | None,
    ln_bias: Tensor | None,
    act: str | None = "relu",
    act_dropout_p: float = 0.0,
    dropout_p: float = 0.0,
    norm_first: bool = False,
    add_residual: bool = True,
    *,
    eps: float = 1e-5,
    training: bool = True,
) -> Tensor:
    """A two-layer MLP block on x (..., E), with w1 (F, E) and w2 (E, F)."""
    op, row, hidden = "fused_feedforward", x.shape[-1:], w1.shape[:1]
    vectors = {"b2": (b2, row), "ln_weight": (ln_weight, row), "ln_bias": (ln_bias, row)}
    weights = {"w1": (w1, (*hidden, *row)), "b1": (b1, hidden), "w2": (w2, (*row, *hidden))}
    _check_parameters(op, x, **weights, **vectors)
    check_act(op, act, ACTIVATIONS)
    check_product_types(op, x, w1=w1, w2=w2)
    inner_p, p = _rates(op, training, act_dropout_p, dropout_p)

    def branch(u: Tensor) -> Tensor:
        return bias_act_dropout(linear(u, w1), b1, act, inner_p)

    norm = RowNorm(ln_weight, ln_bias, eps)
    return residual_block(
        x, branch, w2, b2, norm, p=p, norm_first=norm_first, add_residual=add_residual
    )


def fused_encoder_layer(
    x: Tensor,
    attn_params: Sequence[Any],
    ffn_params: Sequence[Any],
    num_heads: int,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    norm_first: bool = False,
    act: str | None = "relu",
    dropout_p: float = 0.1,
    *,
    eps: float = 1e-5,
    training: bool = True,
) -> Tensor:
    """`fused_feedforward` of `fused_attention`. Each list holds that function's six parameters."""
    if len(attn_params) != 6 or len(ffn_params) != 6:
        raise ValueError(
            "fused_encoder_layer: attn_params must be (qkv_weight, qkv_bias, out_weight, out_bias, "
            "ln_weight, ln_bias) and ffn_params (w1, b1, w2, b2, ln_weight, ln_bias), but they "
            f"hold {len(attn_params)} and {len(ffn_params)} items. Pass None for an absent bias."
        )
    rates = dropout_p, dropout_p
    attention: list[Any] = [*attn_params, num_heads, attn_mask, is_causal, norm_first, *rates]
    feedforward: list[Any] = [*ffn_params, act, *rates, norm_first]
    x = fused_attention(x, *attention, eps=eps, training=training)
    return fused_feedforward(x, *feedforward, eps=eps, training=training)
