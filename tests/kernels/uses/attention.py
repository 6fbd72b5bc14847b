import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    x = minifw.empty(1, 24, 2, 16, dtype=dtype, device=backend.device, requires_grad=True)
    bias = minifw.empty(24, 24, device=backend.device, requires_grad=True)
    offsets = minifw.empty(3, dtype=minifw.int32, device=backend.device)
    out = F.memory_efficient_attention(x, x, x, bias, 0.1, True, None, offsets)
    out.backward(out.detach())
