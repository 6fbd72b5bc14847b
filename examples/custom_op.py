"""A differentiable op with its own CUDA and C kernels: softsign, x / (1 + |x|)."""

import minifw
from minifw.extension import Kernel


def elementwise(name, inputs, formula):
    """A kernel that sets out[i] to a formula of the inputs' elements i."""
    own = "const int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; if (i < out_numel)"
    every = "for (int64 i = 0; i < out_numel; ++i)"
    line = f"out[i] = {formula};"
    return Kernel(name, inputs, "out", cuda=f"{own} {line}", c=f"{every} {line}")


FORWARD = elementwise("softsign", "x", "x[i] / (1 + fabs(x[i]))")
BACKWARD = elementwise("softsign_backward", "grad x", "grad[i] / pow(1 + fabs(x[i]), T(2))")


class Softsign(minifw.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return FORWARD(x)

    @staticmethod
    def backward(ctx, grad):
        return BACKWARD(grad, *ctx.saved_tensors)


if __name__ == "__main__":
    device = "cuda" if minifw.cuda.is_available() else "cpu"
    x = minifw.randn(3, 4, dtype=minifw.float64, device=device, requires_grad=True)
    print("gradcheck:", minifw.autograd.gradcheck(Softsign.apply, x))
