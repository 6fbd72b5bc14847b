import minifw
from minifw.extension import Kernel

COPY = Kernel("copy", "x", "y", cuda="if (threadIdx.x < y_numel) y[threadIdx.x] = x[threadIdx.x];")


def use(backend, dtype):
    """A user's kernel, and the scatter of deterministic mode."""
    x = COPY(minifw.empty(8, dtype=dtype, device=backend.device))
    minifw.use_deterministic_algorithms(True)
    try:
        x.scatter_add(0, minifw.empty(8, dtype=minifw.int64, device=backend.device), x)
    finally:
        minifw.use_deterministic_algorithms(False)
