import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    x, table = (minifw.empty(4, size, dtype=dtype, device=backend.device) for size in (32, 16))
    F.rotary_embedding(x, table, table)
