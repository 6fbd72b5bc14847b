"""Train a bidirectional LSTM to read strips of handwritten digits, with the CTC loss.

    python examples/train_ctc.py [--steps N]

The model sees a strip one column of pixels at a time. It is told which digits the strip holds, but
not where: CTC sums over all the places that they could be.

The digits come with scikit-learn, which this script needs. They are from "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak, in the UCI Machine Learning Repository.
"""

import argparse
import itertools

import numpy as np
from sklearn.datasets import load_digits

import minifw
from minifw import Tensor, nn
from minifw.nn import functional as F

parser = argparse.ArgumentParser(description="Train an LSTM to read strips of digits.")
parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
steps = parser.parse_args().steps

device = "cuda" if minifw.cuda.is_available() else "cpu"
batch_size, width = 16, 64
most_digits, widest_gap = 5, 2
most_columns = most_digits * (8 + widest_gap)
blank = 10  # the class after the digits, which means "nothing new here"
minifw.manual_seed(0)
random = np.random.default_rng(0)

# The data: 1797 images of 8 x 8 pixels. A fifth of them is held out.

images, digits = load_digits(return_X_y=True)
images = images.reshape(-1, 8, 8).transpose(0, 2, 1) / 8  # (image, column, row)
held_out, training = np.split(random.permutation(len(images)), [len(images) // 5])


def get_batch(part: np.ndarray, size: int) -> list[Tensor]:
    """Strips of random digits with random gaps. Padding gives all batches the same shapes."""
    strips = np.zeros((most_columns, size, 8), np.float32)
    chosen = random.choice(part, (size, most_digits))
    columns, counts = np.zeros(size, int), random.integers(1, most_digits + 1, size)
    for strip in range(size):
        for image in images[chosen[strip, : counts[strip]]]:
            start = columns[strip] + random.integers(widest_gap + 1)
            strips[start : start + 8, strip] = image
            columns[strip] = start + 8
    return [minifw.tensor(x, device=device) for x in (strips, digits[chosen], columns, counts)]


# The model. T is the number of columns and B the batch size.


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, width, bidirectional=True)
        self.head = nn.Linear(2 * width, blank + 1)

    def forward(self, strips: Tensor, columns: Tensor) -> Tensor:  # (T, B, 8) -> (T, B, 11)
        x, _ = self.lstm(strips, lengths=columns)  # right to left starts at each strip's own end
        return F.log_softmax(self.head(x), dim=-1)


model = Reader().to(device)
optimizer = minifw.optim.AdamW(model.parameters(), betas=(0.9, 0.99))


@minifw.compile  # the lengths are tensors, so one trace serves every batch
def train_step(strips: Tensor, targets: Tensor, columns: Tensor, counts: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.ctc_loss(model(strips, columns), targets, columns, counts, blank=blank)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


# Reading: take each column's likeliest class, merge repeats, and drop the blanks.


@minifw.no_grad()
def read(strips: Tensor, columns: Tensor) -> list[str]:
    likeliest = model(strips, columns).argmax(-1).t().tolist()
    paths = [path[:length] for path, length in zip(likeliest, columns.tolist(), strict=True)]
    return ["".join(str(c) for c, _ in itertools.groupby(path) if c != blank) for path in paths]


def edit_distance(a: str, b: str) -> int:
    """The fewest characters to insert, delete or replace."""
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (x != y)))
    return row[-1]


strips, targets, columns, counts = get_batch(held_out, 500)
truths = [
    "".join(map(str, row[:n])) for row, n in zip(targets.tolist(), counts.tolist(), strict=True)
]

for step in range(1, steps + 1):
    optimizer.param_groups[0]["lr"] = 2e-2 * min(1, 2 * (1 - (step - 1) / steps))  # flat, then down
    loss = train_step(*get_batch(training, batch_size))

    if step % 200 == 0 or step == steps:
        errors = sum(map(edit_distance, read(strips, columns), truths)) / sum(map(len, truths))
        print(f"step {step}: train loss {loss.item():.4f}, held-out digit error rate {errors:.1%}")

for strip, reading in enumerate(read(strips[:, :3], columns[:3])):
    print(f"\n{truths[strip]} is read as {reading}")
    for row in strips[:, strip].t().tolist():
        print("".join(" .+#"[int(ink * 1.9)] for ink in row).rstrip())
