"""A word-level LSTM language model with tied weights, trained by truncated backpropagation."""

import argparse
import collections
import math
import os
from pydoc_data.topics import topics

import torch
import torch.nn as nn
import torch.onnx

WORDS, WIDTH, BATCH, SPAN = 200, 48, 10, 20


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.drop, self.encoder = nn.Dropout(dropout), nn.Embedding(WORDS, WIDTH)
        self.rnn = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=dropout)
        self.decoder = nn.Linear(WIDTH, WORDS)
        self.decoder.weight = self.encoder.weight
        self.encoder.weight.data.uniform_(-0.1, 0.1)
        self.decoder.bias.data.zero_()

    def forward(self, words, hidden):
        states, hidden = self.rnn(self.drop(self.encoder(words)), hidden)
        return self.decoder(self.drop(states)).view(-1, WORDS).log_softmax(1), hidden

    def first_hidden(self, batch):
        weight = next(self.parameters())
        return weight.new_zeros(2, batch, WIDTH), weight.new_zeros(2, batch, WIDTH)


def losses(model, columns):
    hidden, criterion = model.first_hidden(BATCH), nn.NLLLoss()
    for start in range(0, columns.size(0) - 1, SPAN):
        targets = columns[start + 1 : start + 1 + SPAN]
        scores, hidden = model(columns[start : start + len(targets)], hidden)
        yield criterion(scores, targets.view(-1))
        hidden = tuple(each.detach() for each in hidden)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--init", default="init.pt", help="first weights; written if it is missing")
args = parser.parse_args()
torch.manual_seed(0)
if torch.backends.mps.is_available():
    print("Apple's GPU can be used with --device mps")
torch.backends.cudnn.allow_tf32 = False

text = " ".join(topics.values()).split()
numbers = {word: n for n, (word, _) in enumerate(collections.Counter(text).most_common(WORDS))}
ids = torch.LongTensor([numbers[word] for word in text if word in numbers])
columns = ids.narrow(0, 0, len(ids) // BATCH * BATCH).view(BATCH, -1).t().contiguous()
training, held_out = columns[: args.steps * SPAN].to(args.device), columns[-50:].to(args.device)

model = LanguageModel(args.dropout).to(args.device)
if os.path.exists(args.init):
    model.load_state_dict(torch.load(args.init))
else:
    torch.save(model.state_dict(), args.init)

for step, loss in enumerate(losses(model, training)):
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for parameter in model.parameters():
        parameter.data.add_(parameter.grad, alpha=-2.0)
    print(f"step {step} loss {loss.item():.6f}")

with open("model.pt", "wb") as file:
    torch.save(model, file)
with open("model.pt", "rb") as file:
    model = torch.load(file, weights_only=False).eval()
model.rnn.flatten_parameters()
with torch.no_grad():
    loss = torch.stack(list(losses(model, held_out))).mean().item()
print(f"held-out loss {loss:.6f} perplexity {math.exp(loss):.1f}")
