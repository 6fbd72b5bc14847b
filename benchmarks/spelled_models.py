"""One GPT in the many ways that people write it. `build_spelled(sizes, name)` makes one."""

import math
from dataclasses import dataclass, replace

from benchmarks.contender import build_model
from benchmarks.models import GPT, F, Tensor, fw, nn
from benchmarks.workloads import Workload

EPS = 1e-5


@dataclass(frozen=True)
class Spelling:
    """The defaults are the plain model's."""

    attention: str = "sdpa"  # or "matmul" or "einsum", to which the next two apply
    scales_queries: bool = False  # rather than the scores
    adds_mask: bool = False  # rather than filling with -inf
    separate_qkv: bool = False
    norm: str = "layer"  # a key of NORMS
    activation: str = "gelu"  # a key of ACTIVATIONS
    residual: str = "add"  # a key of RESIDUALS
    post_norm: bool = False

    def in_plain_layers(self) -> "Spelling":
        """The same arithmetic, with a ready-made layer wherever there is one."""
        return Spelling(
            norm=self.norm.split("-")[0],
            activation=self.activation.split("-")[0],
            post_norm=self.post_norm,
        )


BY_MATMUL = Spelling(attention="matmul")
SPELLINGS = {
    "plain": Spelling(),
    "matmul": BY_MATMUL,
    "einsum": Spelling(attention="einsum"),
    "scaled-before": replace(BY_MATMUL, scales_queries=True),
    "added-mask": replace(BY_MATMUL, adds_mask=True),
    "separate-qkv": Spelling(separate_qkv=True),
    "layer-norm-by-hand": Spelling(norm="layer-by-hand"),
    "layer-norm-by-var": Spelling(norm="layer-by-var"),
    "rms-norm": Spelling(norm="rms"),
    "rms-norm-by-hand": Spelling(norm="rms-by-hand"),
    "gelu-by-hand": Spelling(activation="gelu-by-hand"),
    "post-norm": Spelling(post_norm=True),
    "relu": Spelling(activation="relu"),
    "relu-in-place": Spelling(activation="relu-in-place"),
    "add-into-branch": Spelling(residual="into-branch"),
    "add-into-copy": Spelling(residual="into-copy"),
    "unforeseen-norm": Spelling(norm="l1"),
    "all-by-hand": replace(
        BY_MATMUL,
        separate_qkv=True,
        norm="layer-by-hand",
        activation="gelu-by-hand",
        residual="into-copy",
    ),
}


def plain_twin(name: str) -> str:
    """The name of the plain-layer model with this one's arithmetic."""
    twin = SPELLINGS[name].in_plain_layers()
    return next(other for other, spelling in SPELLINGS.items() if spelling == twin)


class Gain(nn.Module):
    def __init__(self, width: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(fw.ones(width))
        self.bias = nn.Parameter(fw.zeros(width)) if bias else None

    def affine(self, x: Tensor) -> Tensor:
        return self.weight * x if self.bias is None else self.weight * x + self.bias


class LayerNormByHand(Gain):
    """In the manner of GPT-2 and BERT."""

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.affine((x - mean) / fw.sqrt(variance + EPS))


class LayerNormByVar(Gain):
    """In the manner of tutorials."""

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(dim=-1, keepdim=True)
        variance = x.var(dim=-1, keepdim=True, unbiased=False)
        return self.affine((x - mean) * fw.rsqrt(variance + EPS))


class RMSNormByHand(Gain):
    """In the manner of Llama, with its casts."""

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * fw.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
        return self.affine(normed.type_as(x))


class L1Norm(Gain):
    """No layer or pattern knows this one."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return self.affine(centred / (centred.abs().mean(-1, keepdim=True) + EPS))


class GELUByHand(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * fw.pow(x, 3.0))
        return 0.5 * x * (1.0 + fw.tanh(inner))


def add_into_branch(x: Tensor, branch: Tensor) -> Tensor:
    """As ResNets do. Under autocast this leaves the residual in half precision."""
    branch += x
    return branch


def add_into_copy(x: Tensor, branch: Tensor) -> Tensor:
    """A bare `x += branch` would overwrite what the norm has saved, and backward would raise."""
    x = x.clone()
    x += branch
    return x


NORMS = {
    "layer": lambda width, bias: nn.LayerNorm(width, bias=bias),
    "layer-by-hand": LayerNormByHand,
    "layer-by-var": LayerNormByVar,
    "rms": lambda width, bias: nn.RMSNorm(width, eps=EPS),
    "rms-by-hand": lambda width, bias: RMSNormByHand(width),
    "l1": L1Norm,
}
ACTIVATIONS = {
    "gelu": lambda: nn.GELU(approximate="tanh"),
    "gelu-by-hand": GELUByHand,
    "relu": nn.ReLU,
    "relu-in-place": lambda: nn.ReLU(inplace=True),
}
RESIDUALS = {
    "add": lambda x, branch: x + branch,
    "into-branch": add_into_branch,
    "into-copy": add_into_copy,
}


class SpelledAttention(nn.Module):
    def __init__(self, sizes: Workload, spelling: Spelling) -> None:
        super().__init__()
        self.heads, self.spelling, width = sizes.heads, spelling, sizes.width
        if spelling.separate_qkv:
            self.query, self.key, self.value = (nn.Linear(width, width, sizes.bias) for _ in "qkv")
        else:
            self.qkv = nn.Linear(width, 3 * width, bias=sizes.bias)
        self.out = nn.Linear(width, width, bias=sizes.bias)
        self.dropout = nn.Dropout(sizes.dropout)
        square = sizes.length, sizes.length
        if spelling.adds_mask:
            self.register_buffer("mask", fw.triu(fw.full(square, float("-inf")), diagonal=1))
        elif spelling.attention != "sdpa":
            self.register_buffer("bias", fw.tril(fw.ones(square)).view(1, 1, *square))

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        if self.spelling.separate_qkv:
            parts = self.query(x), self.key(x), self.value(x)
        else:
            parts = self.qkv(x).split(C, dim=2)
        q, k, v = (part.view(B, T, self.heads, C // self.heads) for part in parts)
        attend = getattr(self, f"by_{self.spelling.attention}")
        return self.out(attend(q, k, v).contiguous().view(B, T, C))

    def by_sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        p = self.dropout.p if self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True).transpose(1, 2)

    def by_matmul(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if self.spelling.scales_queries:
            scores = (q * q.size(-1) ** -0.5) @ k.transpose(-2, -1)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        return (self.weights(scores) @ v).transpose(1, 2)

    def by_einsum(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.spelling.scales_queries:
            scores = fw.einsum("bthd,bshd->bhts", q / math.sqrt(q.size(-1)), k)
        else:
            scores = fw.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.size(-1))
        return fw.einsum("bhts,bshd->bthd", self.weights(scores), v)

    def weights(self, scores: Tensor) -> Tensor:
        T = scores.size(-1)
        if self.spelling.adds_mask:
            scores = scores + self.mask[:T, :T]
        else:
            scores = scores.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf"))
        return self.dropout(F.softmax(scores, dim=-1))


class SpelledBlock(nn.Module):
    def __init__(self, sizes: Workload, spelling: Spelling) -> None:
        super().__init__()
        hidden = sizes.hidden or 4 * sizes.width
        self.post_norm, self.add = spelling.post_norm, RESIDUALS[spelling.residual]
        self.attention_norm = NORMS[spelling.norm](sizes.width, sizes.bias)
        self.attention = SpelledAttention(sizes, spelling)
        self.mlp_norm = NORMS[spelling.norm](sizes.width, sizes.bias)
        self.up = nn.Linear(sizes.width, hidden, bias=sizes.bias)
        self.activation = ACTIVATIONS[spelling.activation]()
        self.down = nn.Linear(hidden, sizes.width, bias=sizes.bias)
        self.dropout = nn.Dropout(sizes.dropout)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))

    def forward(self, x: Tensor) -> Tensor:
        for norm, branch in (self.attention_norm, self.attention), (self.mlp_norm, self.mlp):
            if self.post_norm:
                x = norm(self.add(x, self.dropout(branch(x))))
            else:
                x = self.add(x, self.dropout(branch(norm(x))))
        return x


class SpelledGPT(GPT):
    def __init__(self, sizes: Workload, spelling: Spelling) -> None:
        super().__init__(replace(sizes, layers=0))
        self.blocks.extend(SpelledBlock(sizes, spelling) for _ in range(sizes.layers))
        self.norm = NORMS[spelling.norm](sizes.width, sizes.bias)


def build_spelled(sizes: Workload, name: str, plain: nn.Module | None = None) -> nn.Module:
    """The GPT in one of SPELLINGS, with the weights of `plain`, or of `build_model(sizes)`."""
    weights = (build_model(sizes) if plain is None else plain).state_dict()
    for key in [key for key in weights if ".qkv." in key]:
        for part, third in zip(("query", "key", "value"), weights[key].chunk(3), strict=True):
            weights[key.replace("qkv", part)] = third
    model = SpelledGPT(sizes, SPELLINGS[name])
    with fw.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(weights[key])
    return model
