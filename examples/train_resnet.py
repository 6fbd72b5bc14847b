"""Train a small ResNet to classify images, and print its accuracy on images that it has not seen.

    python examples/train_resnet.py [FOLDER] [--epochs N]

With no folder it learns scikit-learn's handwritten digits (pip install scikit-learn), which come
from the UCI Machine Learning Repository. A folder holds the binary version of CIFAR-10:
data_batch_1.bin to data_batch_5.bin, and test_batch.bin.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import minifw
from minifw import Tensor, nn
from minifw.nn import functional as F

parser = argparse.ArgumentParser(description="Train a small ResNet to classify images.")
parser.add_argument("folder", nargs="?", type=Path, help="CIFAR-10, binary (default: digits)")
parser.add_argument("--epochs", type=int, help="default: 10 on digits, 30 on CIFAR-10")
args = parser.parse_args()
if args.epochs is not None and args.epochs < 1:
    parser.error("--epochs must be at least 1")

device = "cuda" if minifw.cuda.is_available() else "cpu"
use_bfloat16 = minifw.cuda.is_bf16_supported()
minifw.manual_seed(0)
random = np.random.default_rng(0)

# The data: images of (N, H, W, C), each with a label from 0 to 9.


def read_cifar(*names: str) -> tuple[np.ndarray, np.ndarray]:
    """A record is a byte for the label, then a red, a green and a blue plane of 32 x 32 bytes."""
    parts = []
    for path in (args.folder / name for name in names):
        if not path.is_file():
            parser.error(
                f"{path} is missing. Unpack CIFAR-10's binary version, not the Python one."
            )
        data = np.fromfile(path, np.uint8)
        if data.size == 0 or data.size % 3073 or data[::3073].max() > 9:
            parser.error(f"{path} is not whole records of CIFAR-10. Download it again.")
        parts.append(data.reshape(-1, 3073))
    records = np.concatenate(parts)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


if args.folder:
    images, labels = read_cifar(*(f"data_batch_{n}.bin" for n in range(1, 6)))
    test_images, test_labels = read_cifar("test_batch.bin")
    epochs, batch_size, reach = args.epochs or 30, min(256, len(images)), 4
    widths = (64, 128, 256) if device == "cuda" else (16, 32, 64)
else:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        parser.error("the digits come with scikit-learn: pip install scikit-learn")
    digits = load_digits()  # 1797 of 8 x 8; the last 360 are held out
    images, test_images = np.split(digits.images[..., None], [-360])
    labels, test_labels = np.split(digits.target, [-360])
    epochs, batch_size, reach, widths = args.epochs or 10, 32, 1, (16, 32)


def to_tensors(images: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    """The permuted images are (N, C, H, W) in shape, and stay channels last in memory."""
    pixels = minifw.tensor(np.ascontiguousarray(images, np.float32), device=device)
    return pixels.permute(0, 3, 1, 2), minifw.tensor(labels.astype(np.int64), device=device)


def augmented(images: np.ndarray) -> np.ndarray:
    """Shift each image by up to `reach` pixels. Photographs are also mirrored, half the time."""
    N, H, W, _ = images.shape
    rows = np.arange(H) + random.integers(-reach, reach + 1, (N, 1))
    columns = np.arange(W) + random.integers(-reach, reach + 1, (N, 1))
    if args.folder:
        columns = np.where(random.random((N, 1)) < 0.5, columns, columns[:, ::-1])
    rows, columns = rows.clip(0, H - 1), columns.clip(0, W - 1)
    return images[np.arange(N)[:, None, None], rows[:, :, None], columns[:, None, :]]


# The model. The compiler finds each batch norm, add and ReLU, and runs them as one.


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = 1 if inputs == width else 2  # a wider block works on half the image
        self.first = conv_norm(inputs, width, 3, stride)
        self.second = conv_norm(width, width, 3)
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


channels = images.shape[-1]
block_widths = [width for width in widths for _ in range(2)]
model = nn.Sequential(
    nn.BatchNorm2d(channels, affine=False),  # scales the pixels, whatever their range
    conv_norm(channels, widths[0], 3),
    nn.ReLU(),
    *map(Block, [widths[0], *block_widths], block_widths),
    nn.AdaptiveAvgPool2d(1),  # (N, C, H, W) -> (N, C, 1, 1)
    nn.Flatten(),
    nn.Linear(widths[-1], 10),
).to(device, memory_format=minifw.channels_last)

# Training. The learning rate rises for a tenth of the steps, then falls along a cosine to zero.

optimizer = minifw.optim.AdamW(model.parameters(), weight_decay=0.05)
steps_per_epoch = len(images) // batch_size


def learning_rate(step: int) -> float:
    progress = (step + 0.5) / (epochs * steps_per_epoch)
    return 1e-2 * min(10 * progress, (1 + math.cos(math.pi * progress)) / 2)


def logits_of(inputs: Tensor) -> Tensor:
    with minifw.autocast(device, minifw.bfloat16, enabled=use_bfloat16):
        return model(inputs).float()


@minifw.compile
def train_step(inputs: Tensor, targets: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(logits_of(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


@minifw.no_grad()
def accuracy() -> float:
    correct = 0
    for start in range(0, len(test_images), batch_size):
        part = slice(start, start + batch_size)
        inputs, targets = to_tensors(test_images[part], test_labels[part])
        correct += (logits_of(inputs).argmax(1) == targets).sum().item()
    return correct / len(test_images)


for epoch in range(epochs):
    model.train()
    batches = random.permutation(len(images))[: steps_per_epoch * batch_size].reshape(
        -1, batch_size
    )
    for step, chosen in enumerate(batches, epoch * steps_per_epoch):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        loss = train_step(*to_tensors(augmented(images[chosen]), labels[chosen]))

    model.eval()  # batch norm now uses its running statistics
    print(f"epoch {epoch + 1}: train loss {loss.item():.4f}, test accuracy {accuracy():.2%}")
