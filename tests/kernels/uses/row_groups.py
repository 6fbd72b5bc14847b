import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    x = minifw.empty(4, 2**14, dtype=dtype, device=backend.device, requires_grad=True)
    gain = minifw.empty(40, dtype=dtype, device=backend.device, requires_grad=True)
    targets = minifw.empty(4, dtype=minifw.int64, device=backend.device)

    def step():
        rows = x[:, :40]
        norm = (gain * rows / rows.abs().amax(-1, True)).sum()
        return minifw.autograd.grad(norm + F.cross_entropy(x, targets), [x, gain])

    minifw.compile(step)()
