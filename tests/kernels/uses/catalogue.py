import minifw
from minifw.kernels.cuda.backend import Kernel


def use(backend, dtype):
    x = minifw.empty(2, 3000, dtype=dtype, device=backend.device)
    x.uniform_().exponential_().bernoulli().multinomial(1)
    minifw.random.gamma(x), minifw.random.beta(x, x), minifw.poisson(x)
    minifw.randperm(3000, device=backend.device), minifw.randperm(10**5, device=backend.device)
    x[x.long()[0], x.long()[1]] = x[x.long()[0, :5]].sum()
    x.multinomial(2), x.multinomial(2, replacement=True)
    Kernel(backend, "invert", 256, T=minifw.float32, SIZE=5, ROW_THREADS=32)  # a launch would wait
    x.argsort(), x.cumsum(0)
