"""The models, in plain layers. The same source runs under minifw and PyTorch.

BENCHMARK_FRAMEWORK names the one that this process uses. Each model returns its loss, so that
`torch.compile(model)` can fuse the cross-entropy too.
"""

import importlib
import os

from benchmarks.workloads import ImageWorkload, Workload

fw = importlib.import_module(os.environ.get("BENCHMARK_FRAMEWORK", "minifw"))
nn, F, Tensor = fw.nn, fw.nn.functional, fw.Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: feature i turns together with feature i + half."""
    first, second = x.chunk(2, dim=-1)
    return fw.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


class Classifier(nn.Module):
    """A subclass defines `logits(inputs)`."""

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return loss_of(self.logits(inputs), targets)


class WithLogits(nn.Module):
    """The same model, returning its logits and then its loss."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.logits(inputs)
        return logits, loss_of(logits, targets)


class Attention(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        self.heads, self.dropout = sizes.heads, sizes.dropout
        self.qkv = nn.Linear(sizes.width, 3 * sizes.width, bias=sizes.bias)
        self.out = nn.Linear(sizes.width, sizes.width, bias=sizes.bias)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(x).split(C, dim=2)
        q = q.view(B, T, self.heads, C // self.heads).transpose(1, 2)
        k = k.view(B, T, self.heads, C // self.heads).transpose(1, 2)
        v = v.view(B, T, self.heads, C // self.heads).transpose(1, 2)
        if rotation is not None:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.out(y.transpose(1, 2).contiguous().view(B, T, C))


class GPTBlock(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        hidden = sizes.hidden or 4 * sizes.width
        self.attention_norm = nn.LayerNorm(sizes.width, bias=sizes.bias)
        self.attention = Attention(sizes)
        self.mlp_norm = nn.LayerNorm(sizes.width, bias=sizes.bias)
        self.up = nn.Linear(sizes.width, hidden, bias=sizes.bias)
        self.gelu = nn.GELU(approximate="tanh")
        self.down = nn.Linear(hidden, sizes.width, bias=sizes.bias)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))


class GPT(Classifier):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.positions = nn.Embedding(sizes.length, sizes.width)
        self.dropout = nn.Dropout(sizes.dropout)
        self.blocks = nn.ModuleList([GPTBlock(sizes) for _ in range(sizes.layers)])
        self.norm = nn.LayerNorm(sizes.width, bias=sizes.bias)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def logits(self, inputs: Tensor) -> Tensor:
        places = fw.arange(inputs.size(1), device=inputs.device)
        x = self.dropout(self.tokens(inputs) + self.positions(places))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class LlamaBlock(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        hidden = sizes.hidden or 4 * sizes.width
        self.attention_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.attention = Attention(sizes)
        self.mlp_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.gate = nn.Linear(sizes.width, hidden, bias=False)
        self.up = nn.Linear(sizes.width, hidden, bias=False)
        self.down = nn.Linear(hidden, sizes.width, bias=False)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation)
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(Classifier):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList([LlamaBlock(sizes) for _ in range(sizes.layers)])
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        half = sizes.width // sizes.heads // 2
        frequencies = 10000.0 ** (-fw.arange(half).float() / half)
        angles = fw.outer(fw.arange(sizes.length).float(), frequencies)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def logits(self, inputs: Tensor) -> Tensor:
        x = self.tokens(inputs)
        for block in self.blocks:
            x = block(x, (self.cos, self.sin))
        return self.head(self.norm(x))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = None
        if stride != 1 or inputs != width:
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        identity = x if self.downsample is None else self.downsample(x)
        out += identity
        return self.relu(out)


class ResNet(Classifier):
    """For small images: the first convolution is 3x3, and no pooling follows it."""

    def __init__(self, sizes: ImageWorkload) -> None:
        super().__init__()
        inputs, blocks = sizes.widths[0], []
        self.conv1 = nn.Conv2d(3, inputs, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.relu = nn.ReLU(inplace=True)
        for stage, width in enumerate(sizes.widths):
            for index in range(sizes.blocks):
                blocks.append(BasicBlock(inputs, width, 2 if stage and not index else 1))
                inputs = width
        self.blocks = nn.Sequential(*blocks)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(inputs, sizes.classes)
        self.to(memory_format=fw.channels_last)

    def logits(self, inputs: Tensor) -> Tensor:
        x = self.blocks(self.relu(self.bn1(self.conv1(inputs))))
        return self.head(fw.flatten(self.pool(x), 1))


MODELS = {"gpt": GPT, "llama": Llama, "resnet": ResNet}
