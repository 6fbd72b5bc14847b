"""Samplers with parameters, rarer scalar functions, indexing by meshes, and solvers."""

import itertools

import torch
from scipy import special

from tests.ops.table.companions import library_of
from tests.ops.table.creation import BAD_VALUE
from tests.ops.table.entry import (
    ONCE,
    Entry,
    Sample,
    exactly,
    index,
    inf,
    nan,
    positive,
    refuses,
    t,
)

WIDE = ("float32", "float64")
DOUBLE = ("float64",)


def like_parameters(*parameters):
    """For a sampler, PyTorch only judges shape and dtype. test_samplers.py judges the values."""
    return torch.mul(*parameters).detach()


def bad_parameters(*others, bad=(0, -1, inf, nan)):
    return [refuses(BAD_VALUE, "element 1", exactly([1, x]), *others, own=True) for x in bad]


SAMPLERS = [
    Entry(
        "random.gamma",
        [Sample(t(3, 4, low=0.1), 1.5)],
        ONCE,
        [
            *bad_parameters(),
            *(refuses(RuntimeError, "shape must", x, own=True) for x in (0, 1e-60, inf, nan)),
            refuses(RuntimeError, "scale must", 1, -1, own=True),
            refuses(RuntimeError, "broadcast", positive(3), 1, (1,), own=True),
            refuses(RuntimeError, "floating", positive(3, dtype="int64"), own=True),
        ],
        oracle=like_parameters,
        random=True,
    ),
    Entry(
        "random.beta",
        [Sample(t(3, 4, low=0.1), t(4, low=0.1))],
        ONCE,
        bad_parameters(positive(2)),
        oracle=like_parameters,
        random=True,
    ),
    Entry(
        "poisson",
        [Sample(t(3, 4, low=0, high=30, constant=True))],
        DOUBLE,
        [
            refuses(BAD_VALUE, "element 1", exactly([1, x], "float64"), own=True)
            for x in (-1, inf, nan)
        ],
        random=True,
    ),
    Entry(
        "random.shuffle",
        [Sample(t(4, 3, 2)), Sample(t(3, 5), -1)],
        DOUBLE,
        [refuses(IndexError, "dim", t(3), 1, own=True)],
        oracle=lambda x, dim=0: x.clone(),
        random=True,
    ),
]

SORTING = [
    Entry(
        "kthvalue",
        [Sample(t(3, 8), 3), Sample(t(4, 3), 4, 0, True), Sample(exactly([nan, 1, inf]), 3)],
        ONCE,
        [refuses(RuntimeError, "k is", t(3), k) for k in (0, 4)],
    ),
]


class Erfcinv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.is_complex():
            raise RuntimeError("complex")
        y = torch.tensor(special.erfcinv(x.detach().numpy()))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * -(torch.pi**0.5) / 2 * ctx.saved_tensors[0].square().exp()


def edges(*numbers):
    return exactly(numbers, constant=True)


def shifts(x, y):
    z = x.clone()
    z <<= y
    z >>= y
    return x << y, x >> y, z, y.__rlshift__(x), y.__rrshift__(x)


UNIT = t(3, 4, low=-0.9, high=0.9)
SHIFTS = [
    Sample(t(3, 4, low=-99, high=99), t(3, 4, low=0, high=7)),
    Sample(t(2, 5, low=-99, high=99), exactly([-1, 0, 7, 8, 70])),
]
NO_FLOATS = [refuses(RuntimeError, "integer", t(3), 1, own=True)]

SCALARS = [
    Entry("asin", [Sample(UNIT), Sample(edges(-1, 1, 1.5, nan))], WIDE),
    Entry("acos", [Sample(UNIT), Sample(edges(-1, 1, 1.5, nan))], DOUBLE),
    Entry("erfc", [Sample(t(3, 4)), Sample(edges(-inf, 8, inf))], WIDE),
    Entry("erfinv", [Sample(UNIT), Sample(edges(-1, 1, 0, 0.99999, 1.5, nan))], WIDE),
    Entry(
        "special.erfcinv",
        [Sample(t(3, 4, low=0.1, high=1.9)), Sample(edges(0, 1e-30, 1, 2, -1, 3, nan))],
        WIDE,
        oracle=Erfcinv.apply,
    ),
    Entry(
        "fmod",
        [Sample(t(3, 4, low=-9, high=9), t(3, 4, low=1, high=3)), Sample(t(5, high=9), -2)],
        (*WIDE, "int64"),
    ),
    Entry(
        "atan2",
        [Sample(t(3, 4), t(3, 4)), Sample(edges(0, 0, -0.0, inf), edges(0, -1, -1, inf))],
        DOUBLE,
    ),
    Entry(
        "logaddexp",
        [
            Sample(t(3, 4), t(3, 4)),
            Sample(edges(-inf, inf, -inf, 1e3, nan, 1), edges(-inf, inf, 2, 999, 0, nan)),
        ],
        WIDE,
    ),
    Entry("bitwise_left_shift", SHIFTS, ("int8", "int64"), NO_FLOATS),
    Entry("bitwise_right_shift", SHIFTS, ("int8", "int64"), NO_FLOATS),
    Entry(
        "Tensor.__lshift__",
        SHIFTS[:1],
        ("int8",),
        call=shifts,
        also=[f"Tensor.__{name}shift__" for name in ("r", "rl", "rr")],
    ),
]


def mesh_places(x, indices, batched):
    """Each place in `x` of the mesh, by a loop, and the mesh's shape."""
    if len(indices) + batched != x.ndim or any(i is not None and not i.ndim for i in indices):
        raise IndexError
    sizes = x.shape[batched:]
    shape = [n if i is None else i.shape[-1] for n, i in zip(sizes, indices, strict=True)]
    shape = [*x.shape[:batched], *shape]

    def place(at):
        pairs = zip(indices, at[batched:], strict=True)
        return *at[:batched], *(j if i is None else int(i[(*at[:batched], j)]) for i, j in pairs)

    return [place(at) for at in itertools.product(*map(range, shape))], shape


def picked(x, places, shape):
    elements = [x[place] for place in places]
    return (torch.stack(elements) if elements else x.flatten()[:0].clone()).view(shape)


def mesh_by_loop(x, indices, batched=False):
    return picked(x, *mesh_places(x, indices, batched))


def mesh_put_by_loop(x, indices, values, accumulate=False, batched=False):
    (places, shape), y = mesh_places(x, indices, batched), x.clone()
    for place, value in zip(places, values.expand(shape).flatten(), strict=True):
        y[place] = y[place] + value if accumulate else value
    return y


def remap_by_loop(x, index):
    if x.ndim == 0 or index.shape[-1:] != (x.ndim,):
        raise IndexError
    return picked(x, map(tuple, index.reshape(-1, x.ndim).tolist()), index.shape[:-1])


def ids(*numbers):
    return exactly(numbers, "int64")


INDEXING = [
    Entry(
        "index_put",
        [
            Sample(t(4, 3), (index(4, 5, low=-4),), t(5, 3), True),
            Sample(t(4, 3), (ids(2, 0), ids(-1, 1)), t(2)),
            Sample(t(4, 3, constant=True), (ids(1, 1), ids(2, 2)), t(constant=True), True),
        ],
        WIDE,
        [
            refuses(IndexError, "out of range", t(3), (ids(3),), t(1)),
            refuses(RuntimeError, "must be", t(3), (ids(0),), t(1, dtype="float64")),
            refuses(TypeError, "index tensors", t(3, 3), (None, ids(0)), t(1)),
            refuses(TypeError, "index tensors", t(3), (), t(1), own=True),
        ],
    ),
    Entry(
        "mesh_index",
        [
            Sample(t(4, 3, 6), [index(4, 5, low=-4), None, index(6, 2)]),
            Sample(t(2, 4, 3), [index(4, 2, 5), None], True),
        ],
        WIDE,
        [
            refuses(IndexError, "out of range", t(3, 3), [ids(0), ids(3)]),
            refuses(IndexError, "each axis", t(3, 3), [ids(0)]),
            refuses(IndexError, r"must be \(2, L", t(2, 3), [ids(0, 1)], True),
        ],
        oracle=mesh_by_loop,
    ),
    Entry(
        "mesh_index_put",
        [
            Sample(t(4, 3), [index(4, 5), index(3, 2, low=-3)], t(5, 2), True),
            Sample(t(2, 3, 4), [None, ids([0, 3], [2, 1])], t(2, 3, 2), batched=True),
        ],
        WIDE,
        oracle=mesh_put_by_loop,
    ),
    Entry(
        "index_remap",
        [Sample(t(4, 5), index(4, 3, 6, 2, low=-4)), Sample(t(4, 5), ids(3, 4))],
        WIDE,
        [
            refuses(IndexError, "out of range", t(3, 3), ids([0, 3])),
            refuses(IndexError, "one coordinate", t(3, 3), ids([0])),
        ],
        oracle=remap_by_loop,
    ),
    Entry(
        "rot90",
        [Sample(t(3, 4)), *(Sample(t(2, 3, 4), k, (2, 1)) for k in (-1, 2, 4))],
        WIDE,
        [refuses(RuntimeError, "two different", t(3, 4), 1, dims) for dims in [(0, -2), (0,)]],
    ),
]


def triplets(x, **options):
    """In a form that the vectors' signs do not change."""
    u, s, vh = library_of(x).linalg.svd(x, **options)
    k, shapes = s.shape[-1], [each.isnan() for each in (u, vh)]
    return u[..., :k] * vh[..., :k, :1].mT, s, vh[..., :k, :] * vh[..., :k, :1], *shapes


SOLVERS = [
    Entry(
        "linalg.inv",
        [Sample(t(2, 3, 3)), Sample(t(2, 2))],
        WIDE,
        [
            refuses(RuntimeError, "square", t(3, 4)),
            refuses(RuntimeError, "singular", exactly([[1, 2], [2, 4]])),
            refuses(RuntimeError, "singular", exactly([[[1]], [[0]]])),
        ],
        waits=True,  # on a GPU
    ),
    Entry(
        "linalg.svd",
        [Sample(t(2, 4, 3)), Sample(t(3, 5), full_matrices=False), Sample(t(3, 3))],
        DOUBLE,
        [
            refuses(RuntimeError, "matrices", t(3)),
            *(refuses(RuntimeError, "finite", exactly([[1, x]]), own=True) for x in (inf, nan)),
        ],
        call=triplets,
        waits=True,
    ),
    Entry(
        "linalg.svdvals",
        [Sample(t(2, 4, 3)), Sample(t(3, 4, constant=True), only=ONCE)],
        WIDE[::-1],
        waits=True,
    ),
]

ENTRIES = SAMPLERS + SORTING + SCALARS + INDEXING + SOLVERS
