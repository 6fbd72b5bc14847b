import minifw
from minifw.kernels.cuda.backend import Kernel
from minifw.nn import functional as F


def use(backend, dtype):
    x = minifw.empty(2, 4, 8, dtype=dtype, device=backend.device)
    for dims in (0, 1, 2), (0, 2, 1):
        F.transpose_flatten_concat([x, x], dims, 1, 1)
    z = (x * 1j).requires_grad_()
    z[minifw.arange(2, device=backend.device)].sum().abs().backward()
    (z / z.exp()).angle()
    Kernel(backend, "hermitian", 256, T=z.dtype)  # only cuFFT asks for this one
