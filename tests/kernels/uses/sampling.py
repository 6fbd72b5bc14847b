import minifw
from minifw import vision
from minifw.nn import functional as F


def use(backend, dtype):
    x = minifw.empty(2, 8, 4, 4, dtype=dtype, device=backend.device, requires_grad=True)
    boxes = minifw.empty(3, 5, device=backend.device)
    for y in (
        F.interpolate(x, 3, mode="bilinear"),
        vision.roi_align(x, boxes, 2) if dtype is minifw.float16 else vision.roi_pool(x, boxes, 2),
    ):
        minifw.autograd.grad(y, x, y.detach())
