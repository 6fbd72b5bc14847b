"""Quantise a digit classifier to a few bits: by rounding it, and by training it with the rounding.

    python examples/train_quantised.py [--bits N] [--steps N]

Each layer rounds its weights and its inputs to a grid. Gradients pass straight through the
rounding, and LSQ learns the grids' spacing along with the weights.

The digits come with scikit-learn, which this script needs. They are from "Optical Recognition of
Handwritten Digits" by E. Alpaydin and C. Kaynak, in the UCI Machine Learning Repository.
"""

import argparse

from sklearn.datasets import load_digits

import minifw
from minifw import Tensor, nn, quant
from minifw.nn import functional as F

parser = argparse.ArgumentParser(description="Quantisation-aware training of a digit classifier.")
parser.add_argument("--bits", type=int, default=2, choices=range(2, 9), help="default: 2")
parser.add_argument("--steps", type=int, default=500, help="of each training; default: 500")
options = parser.parse_args()

device = "cuda" if minifw.cuda.is_available() else "cpu"
batch_size, width = 64, 32
minifw.manual_seed(0)

# The data: 1797 images of 8 x 8 pixels. A fifth of them is held out.

pixels, labels = load_digits(return_X_y=True)
images = minifw.tensor(pixels / 16, dtype=minifw.float32, device=device)
digits = minifw.tensor(labels, device=device)
order = minifw.randperm(len(images), device=device)
held_out, training = order[: len(images) // 5], order[len(images) // 5 :]

# The model


class Quantiser(nn.Module):
    """Off until it is calibrated. Its scale is learned as a logarithm, to stay positive."""

    def __init__(self, lowest: int) -> None:
        super().__init__()
        self.range = lowest, lowest + 2**options.bits - 1
        self.log_scale = nn.Parameter(minifw.zeros(()))
        self.is_on = False

    @minifw.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Take the scale that changes `x` least, of 50 candidates."""
        scales = minifw.linspace(0.02, 1, 50, device=device) * x.abs().max() / self.range[1]
        errors = [F.mse_loss(quant.lsq(x, scale, *self.range), x) for scale in scales]
        self.log_scale.copy_(scales[minifw.stack(errors).argmin()].log())
        self.is_on = True

    def forward(self, x: Tensor) -> Tensor:
        return quant.lsq(x, self.log_scale.exp(), *self.range) if self.is_on else x


class QuantisedLinear(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.round_input = Quantiser(0)  # neither pixels nor ReLU's outputs are negative
        self.round_weight = Quantiser(-(2 ** (options.bits - 1)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.round_input(x), self.round_weight(self.weight), self.bias)


model = nn.Sequential(
    QuantisedLinear(64, width),
    nn.ReLU(),
    QuantisedLinear(width, width),
    nn.ReLU(),
    QuantisedLinear(width, 10),
).to(device)


def train() -> None:
    optimizer = minifw.optim.Adam(model.parameters(), lr=1e-2)
    schedule = minifw.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @minifw.compile
    def train_step() -> None:
        batch = training[minifw.randint(len(training), (batch_size,), device=device)]
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), digits[batch]).backward()
        optimizer.step()
        schedule.step()

    for _ in range(options.steps):
        train_step()


@minifw.no_grad()
def calibrate() -> None:
    x = images[training[:batch_size]]
    for layer in model:
        if isinstance(layer, QuantisedLinear):
            layer.round_input.calibrate(x)
            layer.round_weight.calibrate(layer.weight)
        x = layer(x)


@minifw.no_grad()
def report(stage: str) -> None:
    is_right = model(images[held_out]).argmax(1) == digits[held_out]
    print(f"{stage}: held-out accuracy {is_right.float().mean().item():.1%}")


train()
report("float32")
calibrate()
report(f"rounded to {options.bits} bits")
train()
report(f"trained at {options.bits} bits")
