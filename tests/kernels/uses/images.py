import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    vector = minifw.empty(8, dtype=dtype, device=backend.device, requires_grad=True)
    for order in (minifw.contiguous_format, minifw.channels_last):
        x = minifw.empty(2, 8, 4, 4, dtype=dtype, device=backend.device).to(memory_format=order)
        y = F.batch_norm_add_act(x.requires_grad_(), x, None, None, vector, vector, True)
        y = F.max_pool2d(y, 2) if order is minifw.channels_last else F.adaptive_avg_pool2d(y, 2)
        minifw.autograd.grad(y, x, y.detach())
