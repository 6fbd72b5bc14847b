"""The memory-bound ops that `benchmarks.bandwidth` times.

A case gives the fewest bytes that each direction must move, per element of its largest tensor:
each input read once and each output written once, with vectors left out. A value that forward
stores counts where storing it makes the two directions together no dearer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.models import F, Tensor, fw, rotate

P, EPS = 0.1, 1e-5


class Inputs:
    """Makes random tensors. At full size the large ones have 128 MiB or more, past any L2."""

    def __init__(self, device: str, miniature: bool) -> None:
        self.device = device
        self.height, self.width = (8, 64) if miniature else (65536, 1024)
        self.image_shape = (2, 8, 4, 4) if miniature else (512, 128, 32, 32)
        self.head_shape = (2, 2, 4, 16) if miniature else (128, 16, 512, 64)
        self.logit_shape = (8, 72) if miniature else (4096, 32000)

    def data(self, shape: tuple[int, ...], dtype: Any = fw.bfloat16) -> Tensor:
        return fw.randn(shape, dtype=dtype, device=self.device)

    def rows(self, dtype: Any = fw.bfloat16) -> Tensor:
        return self.data((self.height, self.width), dtype).requires_grad_()

    def vectors(self, count: int, dtype: Any = fw.bfloat16) -> list[Tensor]:
        return [self.data((self.width,), dtype).requires_grad_() for _ in range(count)]

    def images(self, layout: Any = fw.contiguous_format) -> Tensor:
        return self.data(self.image_shape).contiguous(memory_format=layout).requires_grad_()

    def channels(self) -> list[Tensor]:
        """A batch norm's running mean and variance, weight and bias."""
        mean, variance, *affine = (self.data(self.image_shape[1:2], fw.float32) for _ in range(4))
        return [mean, variance.abs(), *(x.requires_grad_() for x in affine)]

    def heads_and_angles(self) -> list[Tensor]:
        angles = self.data((self.head_shape[2], self.head_shape[3] // 2), fw.float32)
        return [self.data(self.head_shape).requires_grad_(), angles.cos(), angles.sin()]

    def logits_and_targets(self) -> list[Tensor]:
        rows, classes = self.logit_shape
        targets = fw.randint(0, classes, (rows,), device=self.device)
        return [self.data(self.logit_shape).requires_grad_(), targets]

    def ids(self) -> Tensor:
        """Each row of a table once, scattered, so that none is found in the cache."""
        return (fw.arange(self.height, device=self.device) * 7919 % self.height).view(2, -1)

    def view(self) -> Tensor:
        """Half of each row, transposed."""
        return self.data((self.height, 2 * self.width), fw.float32).relu()[:, : self.width].t()

    def optimizer_state(self) -> list[Any]:
        """An optimizer for minifw, and the like of its tensors for the plain definition."""
        weight, grad, mean, square = (self.rows(fw.float32).detach() for _ in range(4))
        parameter = fw.nn.Parameter(weight.clone())
        parameter.grad = grad
        optimizer = fw.optim.AdamW([parameter])
        optimizer.step()
        return [optimizer, weight, grad, mean, square.abs(), fw.ones((), device=self.device)]


class Case(NamedTuple):
    bytes: tuple[float, ...]  # forward, and backward if it has one
    inputs: Callable[[Inputs], list[Any]]
    plain: Callable[..., Any]  # the definition, which torch.compile gets
    fused: Callable[..., Any] | None = None  # what minifw.compile gets, if not the definition


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def with_sum(norm: Callable[..., Tensor], h: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
    return norm(h, *affine), h


def normed_in_half(normed: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """As the next product takes it under autocast."""
    return normed.bfloat16(), h


def quantised(norm: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return (127 * 0.25 * norm(*(x.float() for x in tensors))).round().clamp(-127, 127).to(fw.int8)


def max_abs_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (gain * wide / (wide.abs().amax(-1, keepdim=True) + EPS)).type_as(x)


def gated_mix(a: Tensor, b: Tensor) -> Tensor:
    return fw.sigmoid(a) * fw.tanh(b) + a * b


def adamw(_: Any, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: Tensor) -> None:
    step += 1
    mean.copy_(0.9 * mean + 0.1 * grad)
    square.copy_(0.999 * square + 0.001 * grad * grad)
    change = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
    weight.copy_((1 - 1e-5) * weight - 1e-3 * change)


def image_cases(order: str, layout: Any) -> dict[str, Case]:
    return {
        # Statistics come before the output, so these can reach 100% only out of a cache.
        f"batch_norm_act/{order}": Case(
            (4, 6),
            lambda make: [make.images(layout), *make.channels()],
            lambda x, *channels: F.relu(F.batch_norm(x, *channels, True)),
            lambda x, *channels: F.batch_norm_act(x, *channels, True),
        ),
        f"batch_norm_add_act/{order}": Case(
            (6, 10),
            lambda make: [make.images(layout), make.images(layout), *make.channels()],
            lambda x, residual, *channels: F.relu(F.batch_norm(x, *channels, True) + residual),
            lambda x, residual, *channels: F.batch_norm_add_act(x, residual, *channels, True),
        ),
        # With a byte for each window's choice.
        f"max_pool2d/{order}": Case(
            (2.75, 2.75), lambda make: [make.images(layout)], lambda x: F.max_pool2d(x, 2)
        ),
        f"avg_pool2d/{order}": Case(
            (2.5, 2.5), lambda make: [make.images(layout)], lambda x: F.avg_pool2d(x, 2)
        ),
    }


CASES = {
    "copy": Case((8,), lambda make: [make.rows(fw.float32).detach()], lambda x: x.clone()),
    "bias_dropout_add": Case(
        (10, 6),
        lambda make: [make.rows(), make.rows(fw.float32), *make.vectors(1)],
        lambda x, residual, bias: residual + F.dropout(x + bias, P),
        lambda x, residual, bias: F.bias_dropout_add(x, residual, bias, P),
    ),
    "bias_act_dropout": Case(
        (4, 6),
        lambda make: [make.rows(), *make.vectors(1)],
        lambda x, bias: F.dropout(F.gelu(x + bias, approximate="tanh"), P),
        lambda x, bias: F.bias_act_dropout(x, bias, "gelu_tanh", P),
    ),
    "bias_dropout_add_layer_norm": Case(
        (12, 16),
        lambda make: [make.rows(), make.rows(fw.float32), *make.vectors(3, fw.float32)],
        lambda x, residual, bias, *affine: normed_in_half(
            *with_sum(layer_norm, residual + F.dropout(x + bias, P), *affine)
        ),
        lambda *tensors: normed_in_half(*F.bias_dropout_add_layer_norm(*tensors, P, True)),
    ),
    "layer_norm": Case((4, 6), lambda make: [make.rows(), *make.vectors(2)], layer_norm),
    "rms_norm": Case((4, 6), lambda make: [make.rows(), *make.vectors(1)], rms_norm),
    "skip_layer_norm": Case(
        (8, 6),
        lambda make: [make.rows(), make.rows(), *make.vectors(2)],
        lambda x, residual, *affine: layer_norm(x + residual, *affine),
        lambda *tensors: F.skip_layer_norm(*tensors),
    ),
    "fused_layer_norm": Case(
        (8, 8),
        lambda make: [make.rows(), make.rows(), *make.vectors(3)],
        lambda x, residual, bias, *affine: with_sum(layer_norm, x + bias + residual, *affine),
        lambda x, residual, bias, *affine: F.fused_layer_norm(x, *affine, bias, residual),
    ),
    "fused_rms_norm": Case(
        (8, 8),
        lambda make: [make.rows(), make.rows(), *make.vectors(1)],
        lambda x, residual, weight: with_sum(rms_norm, x + residual, weight),
        lambda x, residual, weight: F.fused_rms_norm(x, weight, residual=residual),
    ),
    "fused_layer_norm/int8": Case(
        (3,),
        lambda make: [x.detach() for x in (make.rows(), *make.vectors(2))],
        lambda *tensors: quantised(layer_norm, *tensors),
        lambda *tensors: F.fused_layer_norm(*tensors, quant_scale=0.25),
    ),
    "fused_rms_norm/int8": Case(
        (3,),
        lambda make: [x.detach() for x in (make.rows(), *make.vectors(1))],
        lambda *tensors: quantised(rms_norm, *tensors),
        lambda *tensors: F.fused_rms_norm(*tensors, quant_scale=0.25),
    ),
    "embedding_sum_layer_norm": Case(
        (12, 20),
        lambda make: [
            *(make.ids(), make.ids().flip(1)),
            *(make.rows(fw.float32), make.rows(fw.float32), *make.vectors(2, fw.float32)),
        ],
        lambda i, j, a, b, *affine: layer_norm(F.embedding(i, a) + F.embedding(j, b), *affine),
        lambda i, j, a, b, *affine: F.embedding_sum_layer_norm([i, j], [a, b], *affine),
    ),
    "rotary_embedding": Case(
        (4, 4), Inputs.heads_and_angles, rotate, lambda *tensors: F.rotary_embedding(*tensors)
    ),
    "swiglu": Case(
        (6, 10),
        lambda make: [make.rows(), make.rows()],
        lambda gate, up: F.silu(gate) * up,
        lambda gate, up: F.swiglu(gate, up),
    ),
    "fusion_group": Case(
        (6, 10),
        lambda make: [make.rows(), make.rows()],
        gated_mix,
        lambda a, b: F.fusion_group(gated_mix, a, b),
    ),
    "unforeseen_norm": Case((4, 6), lambda make: [make.rows(), *make.vectors(1)], max_abs_norm),
    "softmax": Case((4, 6), lambda make: [make.rows()], lambda x: F.softmax(x, dim=-1)),
    "cross_entropy": Case(
        (2, 4), Inputs.logits_and_targets, lambda logits, targets: F.cross_entropy(logits, targets)
    ),
    **image_cases("nchw", fw.contiguous_format),
    **image_cases("channels_last", fw.channels_last),
    # Its gradients can be views, so backward need move nothing.
    "transpose_flatten_concat": Case(
        (4,),
        lambda make: [make.images().detach(), make.images().detach()],
        lambda *images: fw.cat([x.permute(0, 2, 3, 1).flatten(1) for x in images], 1),
        lambda *images: F.transpose_flatten_concat(images, (0, 2, 3, 1), 1, 1),
    ),
    "logical_and/strided": Case(
        (9,), lambda make: [make.view(), make.view()], lambda a, b: fw.logical_and(a, b)
    ),
    "adamw": Case((28,), Inputs.optimizer_state, adamw, lambda optimizer, *_: optimizer.step()),
}
