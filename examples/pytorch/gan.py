"""A convolutional GAN that learns to draw blobs, with a penalty on the critic's gradient."""

import argparse
import os

import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn as nn
import torch.nn.parallel
import torch.optim as optim
import torch.utils.data

NOISE, SIDE, BATCH = 8, 16, 16


def initialise(module):
    kind = module.__class__.__name__
    if "Conv" in kind:
        nn.init.normal_(module.weight.data, 0.0, 0.05)
    elif "BatchNorm" in kind:
        module.weight.data.normal_(1.0, 0.02)
        module.bias.data.fill_(0)


def build_generator():
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 16, 4, 1, 0, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(True),
        nn.ConvTranspose2d(16, 8, 4, 2, 1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.ConvTranspose2d(8, 1, 4, 2, 1),
        nn.Tanh(),
    )


def build_critic():
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(8, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(16, 1, 4),
        nn.Sigmoid(),
        nn.Flatten(0),
    )


def blobs(rng, count):
    centres = torch.FloatTensor(rng.uniform(4, SIDE - 4, size=(2, count, 1, 1, 1)))
    rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    return 2 * torch.exp(-((rows - centres[0]) ** 2 + (columns - centres[1]) ** 2) / 8) - 1


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
parser.add_argument("--init", default="init.pt", help="first weights; written if it is missing")
args = parser.parse_args()
torch.manual_seed(0)
cudnn.benchmark, cudnn.allow_tf32 = True, False
device, rng = torch.device(args.device), np.random.default_rng(0)

generator, critic = (
    build().to(device).apply(initialise) for build in (build_generator, build_critic)
)
if os.path.exists(args.init):
    for network, weights in zip((generator, critic), torch.load(args.init), strict=True):
        network.load_state_dict(weights)
else:
    torch.save([generator.state_dict(), critic.state_dict()], args.init)

criterion = nn.BCELoss()
generator_optimizer = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
critic_optimizer = optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.999))
images = torch.utils.data.TensorDataset(blobs(rng, args.steps * BATCH))

for step, (real,) in enumerate(torch.utils.data.DataLoader(images, batch_size=BATCH)):
    critic.zero_grad()
    real = real.to(device).requires_grad_()
    label, verdicts = torch.full((BATCH,), 1, dtype=real.dtype, device=device), critic(real)
    (slope,) = torch.autograd.grad(verdicts.sum(), real, create_graph=True)
    real_loss = criterion(verdicts, label) + slope.flatten(1).norm(2, dim=1).pow(2).mean()
    real_loss.backward()
    fake = generator(torch.tensor(rng.normal(size=(BATCH, NOISE, 1, 1))).float().to(device))
    fake_loss = criterion(critic(fake.detach()), label.fill_(0))
    fake_loss.backward()
    critic_optimizer.step()

    generator.zero_grad()
    generator_loss = criterion(critic(fake), label.fill_(1))
    generator_loss.backward()
    generator_optimizer.step()
    print(
        f"step {step} critic loss {real_loss + fake_loss:.6f} generator loss {generator_loss:.6f}"
    )
