"""A Llama with complex rotary positions and grouped queries, which then decodes with a cache."""

import argparse
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB, LENGTH, WIDTH, HEADS, KV_HEADS = 32, 24, 64, 4, 2
HEAD = WIDTH // HEADS


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return (wide * scale).type_as(x) * self.weight


def unit_turns(length, device, base=10000.0):
    rates = base ** -(torch.arange(0, HEAD, 2, device=device).float() / HEAD)
    angles = torch.outer(torch.arange(length, device=device, dtype=torch.float32), rates)
    return torch.polar(torch.ones_like(angles), angles)


def turned(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None, :]).flatten(3).type_as(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False) for _ in range(2))
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x, turns, start):
        batch, length, _ = x.shape
        q, k, v = (w(x).view(batch, length, -1, HEAD) for w in (self.wq, self.wk, self.wv))
        q, k, end = turned(q, turns), turned(k, turns), start + length
        if self.cache is not None:
            self.cache[0, :batch, start:end], self.cache[1, :batch, start:end] = k, v
            k, v = self.cache[:, :batch, :end]
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, dim=2) for each in (k, v))
        mask = torch.full((length, end), -torch.inf, device=x.device).triu(start + 1)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return self.wo(mixed.transpose(1, 2).contiguous().view(batch, length, -1))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm1, self.norm2 = Attention(), RMSNorm(WIDTH), RMSNorm(WIDTH)
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x, turns, start):
        x = x + self.attention(self.norm1(x), turns, start)
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCAB, WIDTH), RMSNorm(WIDTH)
        self.layers = nn.ModuleList([Layer() for _ in range(2)])
        self.output = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, start=0):
        x, turns = self.embed(tokens), unit_turns(start + tokens.shape[1], tokens.device)[start:]
        for layer in self.layers:
            x = checkpoint(layer, x, turns, start, use_reentrant=False)
        return self.output(self.norm(x)).float()


@torch.inference_mode()
def complete(model, prompt):
    for layer in model.layers:
        layer.attention.cache = prompt.new_zeros(2, 1, LENGTH, KV_HEADS, HEAD, dtype=torch.float)
    tokens, start = F.pad(prompt, (0, LENGTH - prompt.size(1))), 0
    for end in range(prompt.size(1), LENGTH):
        tokens[:, end] = torch.argmax(model(tokens[:, start:end], start)[:, -1], dim=-1)
        start = end
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--init", default="init.pt", help="first weights; written if it is missing")
    args = parser.parse_args()
    torch.manual_seed(0)

    if not os.path.exists(args.init):
        torch.save(Llama().state_dict(), args.init)
    with torch.device("meta"):
        model = Llama()
    model.load_state_dict(torch.load(args.init, mmap=True, weights_only=True), assign=True)
    model.to(args.device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1))
    rng = np.random.default_rng(0)
    for step in range(args.steps):  # the text counts upwards, with a stride of its own in each row
        first, stride = rng.integers(VOCAB, size=(16, 1)), rng.integers(1, 4, size=(16, 1))
        batch = torch.tensor((first + stride * np.arange(LENGTH + 1)) % VOCAB, device=args.device)
        loss = F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        print(f"step {step} loss {loss:.6f}")
    print("result", *complete(model.eval(), torch.tensor([[1, 3, 5]]).to(args.device))[0].tolist())


if __name__ == "__main__":
    main()
