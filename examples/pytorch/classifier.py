"""A convolutional classifier of noisy stripes, fed by a DataLoader with workers."""

import argparse
import os

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, Dataset

CLASSES, SIDE = 4, 16


class Stripes(Dataset):
    """The class is the stripes' direction."""

    def __init__(self, count, seed):
        self.count, self.seed = count, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng, label = np.random.default_rng([self.seed, index]), index % CLASSES
        rows, columns = np.mgrid[:SIDE, :SIDE]
        angle = np.pi * label / CLASSES
        image = np.sin(rows * np.cos(angle) + columns * np.sin(angle) + rng.uniform(0, 6))
        return torch.from_numpy(image + rng.normal(size=image.shape)).float().unsqueeze(0), label


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, kernel_size=3, stride=1),
        )
        self.dropout, self.fc = nn.Dropout(dropout), nn.Linear(16 * 3 * 3, CLASSES)

    def forward(self, x):
        x = F.avg_pool2d(F.relu(self.features(x)), 2)
        return F.log_softmax(self.fc(self.dropout(torch.flatten(x, 1))), dim=1)


def evaluate(model, loader, device):
    model.eval()
    total, correct = 0.0, 0
    with torch.no_grad():
        for images, labels in loader:
            scores, labels = model(images.to(device)), labels.to(device)
            total += F.nll_loss(scores, labels, reduction="sum").item()
            _, predicted = torch.max(scores.data, 1)
            correct += predicted.eq(labels.view_as(predicted)).sum().item()
    return total / len(loader.dataset), correct


def main():
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--device", default=accelerator)
    parser.add_argument("--init", default="init.pt", help="first weights; written if it is missing")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = torch.device(args.device)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

    model = Net(args.dropout).to(device, memory_format=torch.channels_last)
    if os.path.exists(args.init):
        model.load_state_dict(torch.load(args.init))
    else:
        torch.save(model.state_dict(), args.init)
    optimizer = optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = StepLR(optimizer, step_size=1, gamma=0.7)

    rng, training = np.random.default_rng(0), Stripes(16 * args.steps, seed=1)
    options = {"num_workers": 2, "pin_memory": device.type == "cuda"}
    for epoch in range(2):
        model.train()
        order = rng.permutation(len(training)).tolist()
        for step, (images, labels) in enumerate(DataLoader(training, 32, sampler=order, **options)):
            optimizer.zero_grad()
            loss = F.nll_loss(model(images.to(device, non_blocking=True)), labels.to(device))
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch} step {step} loss {loss.item():.6f}")
        scheduler.step()
        loss, correct = evaluate(model, DataLoader(Stripes(100, seed=2), batch_size=64), device)
        print(f"test loss {loss:.6f}\nresult {correct} of 100")


if __name__ == "__main__":
    main()
