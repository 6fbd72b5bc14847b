"""A character GPT with a hand-written loop, gradient accumulation and torch.compile(model)."""

import argparse
import contextlib
import inspect
import math
import os
from dataclasses import asdict, dataclass
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn as nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel


@dataclass
class Config:
    vocab_size: int
    context: int = 64
    layers: int = 2
    heads: int = 4
    width: int = 64
    dropout: float = 0.0


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, width = config.heads, config.width
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop = nn.Dropout(config.dropout)
        self.register_buffer("visible", torch.tril(torch.ones(config.context, config.context)))

    def attend(self, x):
        B, T, C = x.size()
        q, k, v = self.qkv(x).view(B, T, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        scores = scores.masked_fill(self.visible[:T, :T] == 0, float("-inf"))
        mixed = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.proj(mixed.transpose(1, 2).reshape(B, T, C))

    def forward(self, x):
        x = x + self.drop(self.attend(self.ln1(x)))
        return x + self.drop(self.mlp(self.ln2(x)))


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.body = nn.ModuleDict(
            {
                "tokens": nn.Embedding(config.vocab_size, config.width),
                "places": nn.Embedding(config.context, config.width),
                "blocks": nn.ModuleList(Block(config) for _ in range(config.layers)),
                "norm": nn.LayerNorm(config.width),
            }
        )
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        self.body.tokens.weight = self.head.weight
        self.apply(self.initialise)

    @staticmethod
    def initialise(module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            torch.nn.init.normal_(module.weight, mean=0.0, std=0.02)

    def forward(self, ids, targets=None):
        places = torch.arange(0, ids.size(1), dtype=torch.long, device=ids.device)
        x = self.body.tokens(ids) + self.body.places(places)
        for block in self.body.blocks:
            x = block(x)
        logits = self.head(self.body.norm(x))
        if targets is None:
            return logits[:, [-1], :], None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.view(-1), ignore_index=-1)

    @torch.no_grad()
    def generate(self, ids, count, top_k=5):
        for _ in range(count):
            logits = self(ids[:, -self.config.context :])[0][:, -1, :]
            logits[logits < torch.topk(logits, top_k).values[:, [-1]]] = -float("inf")
            ids = torch.cat((ids, torch.multinomial(logits.softmax(-1), num_samples=1)), dim=1)
        return ids


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--init", default="init.pt", help="first weights; written if it is missing")
args = parser.parse_args()

rank = int(os.environ.get("RANK", 0))
if is_parallel := "RANK" in os.environ:  # under torchrun, or minifw launch
    init_process_group(backend="nccl" if args.device == "cuda" else "gloo")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
torch.cuda.manual_seed(0)
rng = np.random.default_rng(rank)

text = "".join(topics.values())
alphabet, encoded = np.unique(list(text), return_inverse=True)
encoded.astype(np.uint16).tofile(f"tokens-{rank}.bin")
tokens = np.memmap(f"tokens-{rank}.bin", dtype=np.uint16, mode="r")
config = Config(vocab_size=len(alphabet))


def get_batch(size=8):
    starts = torch.as_tensor(rng.integers(len(tokens) - config.context, size=size))
    rows = [torch.from_numpy(tokens[i : i + config.context + 1].astype(np.int64)) for i in starts]
    batch = torch.stack(rows)
    if args.device == "cuda":
        batch = batch.pin_memory().to(args.device, non_blocking=True)
    return batch[:, :-1].contiguous(), batch[:, 1:].contiguous()


model = GPT(config).to(args.device)
if rank == 0 and os.path.exists(args.init):  # the other ranks get its weights
    model.load_state_dict(torch.load(args.init, map_location=args.device))
elif rank == 0:
    torch.save(model.state_dict(), args.init)

groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
fused = "fused" in inspect.signature(torch.optim.AdamW).parameters and args.device == "cuda"
optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), fused=fused)
scaler = torch.amp.GradScaler(enabled=args.dtype == "float16")
precision = contextlib.nullcontext()
if args.dtype != "float32":
    precision = torch.amp.autocast(device_type=args.device, dtype=getattr(torch, args.dtype))

plain, model = model, torch.compile(model)
if is_parallel:
    model = DistributedDataParallel(model)

for step in range(args.steps):
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * min((step + 1) / 5, 1) * (1 + math.cos(step / args.steps * 3)) / 2
    for part in range(2):
        if is_parallel:
            model.require_backward_grad_sync = part == 1
        with precision:
            _, loss = model(*get_batch())
        scaler.scale(loss / 2).backward()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    if rank == 0:
        print(f"step {step} loss {loss.item():.6f} norm {norm:.3f}")

if rank == 0:
    checkpoint = {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**checkpoint, "config": asdict(config), "loss": loss.detach()}, "checkpoint.pt")
    plain.eval()
    start = torch.zeros((1, 1), dtype=torch.long, device=args.device)
    print(repr("".join(alphabet[plain.generate(start, 20)[0].tolist()])))
if is_parallel:
    destroy_process_group()
