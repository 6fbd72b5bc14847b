"""Train a small GPT on the characters of a text, and print a sample.

    python examples/train_gpt.py [FILE] [--steps N]

The model is plain layers and the loop is an ordinary one. The only line that PyTorch would not
have is `minifw.compile` around the whole step, which finds the fused kernels by itself.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import minifw
from minifw import Tensor, nn
from minifw.nn import functional as F

parser = argparse.ArgumentParser(description="Train a small GPT on the characters of a text.")
parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: Python's own help)")
parser.add_argument("--steps", type=int, help="default: 5000 on a GPU, 2000 on the CPU")
args = parser.parse_args()

# A GPU gets 10.7 million parameters, and a CPU 0.8 million.
if minifw.cuda.is_available():
    device, steps, batch_size, context = "cuda", args.steps or 5000, 64, 256
    layers, heads, width, dropout = 6, 6, 384, 0.2
else:
    device, steps, batch_size, context = "cpu", args.steps or 2000, 12, 64
    layers, heads, width, dropout = 4, 4, 128, 0.0
use_bfloat16 = minifw.cuda.is_bf16_supported()
minifw.manual_seed(0)
random = np.random.default_rng(0)

# The data: each character becomes its place in the vocabulary. The last tenth is held out.

text = args.file.read_text("utf-8-sig") if args.file else "\n".join(topics.values())
code_points, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
vocabulary = [chr(point) for point in code_points]
training, held_out = np.split(ids, [len(ids) * 9 // 10])
if len(held_out) <= context:
    parser.error(f"the text needs more than {10 * context} characters")


def get_batch(part: np.ndarray) -> tuple[Tensor, Tensor]:
    """Windows at random offsets. The targets are the same windows, one character on."""
    places = random.integers(len(part) - context, size=(batch_size, 1)) + np.arange(context)
    inputs, targets = part[places], part[places + 1]
    return minifw.tensor(inputs, device=device), minifw.tensor(targets, device=device)


# The model. B is the batch size, T the length and C the width.


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        q, k, v = self.qkv(x).split(C, dim=2)
        q = q.view(B, T, heads, C // heads).transpose(1, 2)  # (B, heads, T, C / heads)
        k = k.view(B, T, heads, C // heads).transpose(1, 2)
        v = v.view(B, T, heads, C // heads).transpose(1, 2)
        p = dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        return self.out(y.transpose(1, 2).contiguous().view(B, T, C))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = Attention()
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.gelu = nn.GELU(approximate="tanh")
        self.down = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(vocabulary), width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, len(vocabulary), bias=False)
        self.head.weight = self.tokens.weight  # one matrix reads characters and writes them

    def forward(self, inputs: Tensor) -> Tensor:  # (B, T) -> (B, T, vocabulary)
        places = minifw.arange(inputs.size(1), device=inputs.device)
        x = self.dropout(self.tokens(inputs) + self.positions(places))
        return self.head(self.norm(self.blocks(x)))


model = GPT().to(device)
for name, weight in model.named_parameters():
    if name.endswith(("out.weight", "down.weight")):  # these add to the residual stream
        nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers))
    elif weight.ndim == 2:
        nn.init.normal_(weight, std=0.02)

# Training. Matrices decay toward zero, and the norms' scales do not.

optimizer = minifw.optim.AdamW(
    [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ],
    betas=(0.9, 0.99),
)


def learning_rate(step: int) -> float:
    """Up to 1e-3 in 100 steps, then down a cosine to 1e-4."""
    if step <= 100:
        return 1e-3 * step / 100
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / (steps - 100))) / 2


def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
    with minifw.autocast(device, minifw.bfloat16, enabled=use_bfloat16):
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@minifw.compile  # traces this function once, and from then on replays its kernels
def train_step(inputs: Tensor, targets: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = loss_of(inputs, targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()  # a tensor: .item() would wait for the GPU at every step


validation_batches = [get_batch(held_out) for _ in range(10)]
best_loss, best_weights = math.inf, model.state_dict()

for step in range(1, steps + 1):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step)
    loss = train_step(*get_batch(training))

    if step % 250 == 0 or step == steps:
        model.eval()
        with minifw.no_grad():
            val_loss = np.mean([loss_of(*batch).item() for batch in validation_batches])
        model.train()
        print(f"step {step}: train loss {loss.item():.4f}, validation loss {val_loss:.4f}")
        if val_loss < best_loss:  # a small text is soon learned by heart, so keep the best
            best_loss = val_loss
            best_weights = {name: value.clone() for name, value in model.state_dict().items()}

# Sampling: continue the held-out text. The window slides, so its shape never changes.

model.load_state_dict(best_weights)
model.eval()
window = held_out[:context].tolist()
with minifw.no_grad(), minifw.autocast(device, minifw.bfloat16, enabled=use_bfloat16):
    for _ in range(200):
        logits = model(minifw.tensor([window], device=device))[0, -1].float()
        choice = minifw.multinomial(F.softmax(logits / 0.8, dim=-1), 1).item()
        window = [*window[1:], choice]
        print(vocabulary[choice], end="", flush=True)
print()
