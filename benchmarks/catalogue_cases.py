"""One forward call of each family of the operator catalogue, at a realistic size.

`CASES[name](framework, device)` takes `minifw` or `torch`, and builds the inputs. It returns the
call to time, or None where PyTorch lacks the op.
"""

from collections.abc import Callable
from typing import Any

Case = Callable[[Any, str], Callable[[], Any] | None]
MANY = 2**24
VOCABULARY = 50257


def _is_torch(framework: Any) -> bool:
    return bool(framework.__name__ == "torch")


def _on(*shape: int, call: Callable[[Any, Any], Any], own: bool = False) -> Case:
    """`call(framework, x)`, with `x` uniform in [0, 1). PyTorch lacks an op that is our `own`."""

    def build(framework: Any, device: str) -> Callable[[], Any] | None:
        if own and _is_torch(framework):
            return None
        x = framework.rand(shape, device=device)
        return lambda: call(framework, x)

    return build


def _gamma(shape: float) -> Case:
    def build(framework: Any, device: str) -> Callable[[], Any]:
        shapes = framework.full((MANY,), shape, device=device)
        sampler = framework._standard_gamma if _is_torch(framework) else framework.random.gamma
        return lambda: sampler(shapes)

    return build


def _beta(framework: Any, device: str) -> Callable[[], Any]:
    a, b = (framework.full((MANY,), value, device=device) for value in (2.0, 0.5))
    if _is_torch(framework):
        sample: Callable[[], Any] = framework.distributions.Beta(a, b).sample
        return sample
    return lambda: framework.random.beta(a, b)


def _poisson(rate: float) -> Case:
    def build(framework: Any, device: str) -> Callable[[], Any]:
        rates = framework.full((MANY,), rate, device=device)
        return lambda: framework.poisson(rates)

    return build


def _shuffle(framework: Any, x: Any) -> Any:
    if _is_torch(framework):
        return x[framework.randperm(len(x), device=x.device)]
    return framework.random.shuffle(x)


def _shift(framework: Any, device: str) -> Callable[[], Any]:
    x = framework.randint(2**20, (MANY,), device=device)
    return lambda: x << 3


def _indexed(call: Callable[[Any, Any, Any, Any], Any], own: bool = False) -> Case:
    """`call(framework, table, rows, values)`, for 4096 rows of a (8192, 1024) table."""

    def build(framework: Any, device: str) -> Callable[[], Any] | None:
        if own and _is_torch(framework):
            return None
        table, values = (framework.rand(n, 1024, device=device) for n in (8192, 4096))
        rows = framework.randint(8192, (4096,), device=device)
        return lambda: call(framework, table, rows, values)

    return build


def _index_remap(framework: Any, device: str) -> Callable[[], Any]:
    x = framework.rand(2048, 2048, device=device)
    index = framework.randint(2048, (2048, 2048, 2), device=device)
    if _is_torch(framework):
        return lambda: x[index.unbind(-1)]
    return lambda: framework.index_remap(x, index)


def _cache_write(per_sequence: bool) -> Case:
    def build(framework: Any, device: str) -> Callable[[], Any]:
        cache, new = (framework.zeros(16, 12, n, 64, device=device) for n in (2048, 1))
        sequences = framework.arange(16, device=device)
        if per_sequence:
            key, new = (sequences, slice(None), sequences * 100), new[:, :, 0]
        else:
            key = slice(None), slice(None), sequences[5:6]
        return lambda: cache.__setitem__(key, new)

    return build


CASES: dict[str, Case] = {
    "rand": _on(1, call=lambda fw, x: fw.rand(4 * MANY, device=x.device)),
    "randn": _on(1, call=lambda fw, x: fw.randn(4 * MANY, device=x.device)),
    "randn bfloat16": _on(
        1, call=lambda fw, x: fw.randn(4 * MANY, dtype=fw.bfloat16, device=x.device)
    ),
    "randint": _on(1, call=lambda fw, x: fw.randint(VOCABULARY, (4 * MANY,), device=x.device)),
    "uniform_": _on(4 * MANY, call=lambda fw, x: x.uniform_(-1, 1)),
    "normal_": _on(4 * MANY, call=lambda fw, x: x.normal_(0, 0.02)),
    "exponential_": _on(4 * MANY, call=lambda fw, x: x.exponential_()),
    "bernoulli_": _on(4 * MANY, call=lambda fw, x: x.bernoulli_(0.1)),
    "bernoulli": _on(4 * MANY, call=lambda fw, x: x.bernoulli()),
    "gamma 0.3": _gamma(0.3),
    "gamma 4": _gamma(4.0),
    "beta": _beta,
    "poisson 3": _poisson(3.0),
    "poisson 100": _poisson(100.0),
    "multinomial, one of each row": _on(64, VOCABULARY, call=lambda fw, x: x.multinomial(1)),
    "multinomial with replacement": _on(2**20, call=lambda fw, x: x.multinomial(2**20, True)),
    "multinomial without replacement": _on(64, VOCABULARY, call=lambda fw, x: x.multinomial(16)),
    "randperm 50,000": _on(1, call=lambda fw, x: fw.randperm(50_000, device=x.device)),
    "randperm 4M": _on(1, call=lambda fw, x: fw.randperm(2**22, device=x.device)),
    "shuffle": _on(50_000, 784, call=_shuffle),
    "cumsum, short rows": _on(2**16, 256, call=lambda fw, x: x.cumsum(1)),
    "cumsum, one row": _on(MANY, call=lambda fw, x: x.cumsum(0)),
    "cumsum, columns": _on(4096, 4096, call=lambda fw, x: x.cumsum(0)),
    "sort, short rows": _on(2**16, 256, call=lambda fw, x: x.sort(stable=True)),
    "sort, vocabulary rows": _on(64, VOCABULARY, call=lambda fw, x: x.sort(stable=True)),
    "sort, one row": _on(MANY, call=lambda fw, x: x.sort(stable=True)),
    "topk, experts": _on(2**16, 64, call=lambda fw, x: x.topk(2)),
    "topk, vocabulary rows": _on(64, VOCABULARY, call=lambda fw, x: x.topk(50)),
    "topk, one row": _on(MANY, call=lambda fw, x: x.topk(100)),
    "kthvalue": _on(4096, 1024, call=lambda fw, x: x.kthvalue(512)),
    "fmod": _on(MANY, call=lambda fw, x: x.fmod(0.3)),
    "atan2": _on(MANY, call=lambda fw, x: x.atan2(x)),
    "logaddexp": _on(MANY, call=lambda fw, x: x.logaddexp(x)),
    "asin": _on(MANY, call=lambda fw, x: x.asin()),
    "erfinv": _on(MANY, call=lambda fw, x: x.erfinv()),
    "erfcinv": _on(MANY, call=lambda fw, x: fw.special.erfcinv(x), own=True),
    "left shift": _shift,
    "rot90": _on(32, 3, 512, 512, call=lambda fw, x: x.rot90(1, (2, 3))),
    "index": _indexed(lambda fw, x, rows, values: x[rows]),
    "index_put": _indexed(lambda fw, x, rows, values: x.index_put((rows,), values, True)),
    "index_add_": _indexed(lambda fw, x, rows, values: x.index_add_(0, rows, values)),
    "mesh_index": _indexed(lambda fw, x, rows, _: fw.mesh_index(x, [rows, rows % 1024]), True),
    "mesh_index_put": _indexed(
        lambda fw, x, rows, values: fw.mesh_index_put(x, [rows, None], values), True
    ),
    "index_remap": _index_remap,
    "cache write": _cache_write(False),
    "cache write, a position per sequence": _cache_write(True),
    "inv": _on(1024, 1024, call=lambda fw, x: fw.linalg.inv(x)),
    "inv, batched": _on(4096, 16, 16, call=lambda fw, x: fw.linalg.inv(x)),
    "svd": _on(1024, 512, call=lambda fw, x: fw.linalg.svd(x, full_matrices=False)),
    "svd, batched": _on(1024, 16, 16, call=lambda fw, x: fw.linalg.svd(x)),
    "svdvals": _on(1024, 512, call=lambda fw, x: fw.linalg.svdvals(x)),
    "eigh": _on(512, 512, call=lambda fw, x: fw.linalg.eigh(x)),
}
