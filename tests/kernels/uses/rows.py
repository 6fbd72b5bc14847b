import minifw
from minifw.nn import functional as F


def use(backend, dtype):
    """The norm's kernels have parts that only these settings reach."""
    x = minifw.empty(8, 8, dtype=dtype, device=backend.device, requires_grad=True)
    ids = minifw.empty(2, 4, dtype=minifw.int64, device=backend.device)
    y = F.embedding_sum_layer_norm([ids, ids[0]], [x, x]).view(8, 8)
    y = F.linear_add_layer_norm(y, x, None, x, act="relu")
    _, h = F.fused_layer_norm(y, residual=x, residual_alpha=2, quant_scale=0.5)
    minifw.autograd.grad(h, x, h.detach())
