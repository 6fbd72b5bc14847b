import minifw


def use(backend, dtype):
    x = minifw.empty(2, 3000, dtype=dtype, device=backend.device)
    x.uniform_().exponential_().bernoulli().multinomial(1)
    minifw.random.gamma(x), minifw.random.beta(x, x), minifw.poisson(x)
    minifw.randperm(3000, device=backend.device)
    x.argsort(), x.cumsum(0)
