import minifw
from minifw import nn
from minifw.nn import functional as F


def use(backend, dtype):
    x = minifw.empty(3, 2, 8, dtype=dtype, device=backend.device, requires_grad=True)
    for layer in nn.RNN, nn.GRU, nn.LSTM:
        x = layer(8, 8, device=backend.device, dtype=dtype)(x)[0]
    targets = minifw.ones(2, 1, dtype=minifw.int64, device=backend.device)
    problem = targets, (1, 1), (1, 1), 0, "sum"
    (F.ctc_loss(x, *problem) + F.rnnt_loss(x.view(2, 3, 2, 4), *problem)).backward()
