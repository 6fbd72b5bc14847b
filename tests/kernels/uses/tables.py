import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    """Only many long rows are counted."""
    table = minifw.empty(2**14, 1024, dtype=dtype, device=backend.device, requires_grad=True)
    rows = F.embedding(minifw.arange(2**14, device=backend.device), table)
    minifw.autograd.grad(rows, table, rows.detach())
