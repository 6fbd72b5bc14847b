"""Complex tensors, Fourier transforms and `transpose_flatten_concat`."""

import math

import torch

from tests.ops.table.entry import (
    COMPLEX,
    DEVICE,
    DTYPE,
    FLOATS,
    Entry,
    Sample,
    exactly,
    index,
    inf,
    mask,
    nan,
    positive,
    refuses,
    t,
)

WIDE = ("float32", "float64")
SINGLE = COMPLEX[:1]
AXES = exactly([0j, 1, -1, 2j, -2j])
NOT_FINITE = exactly([complex(1, inf), complex(nan, 0), complex(-inf, nan), 1j], constant=True)


def z(*shape):
    return t(*shape, dtype="complex64")


def on_complex(name, *samples, **options):
    return Entry(f"{name} complex", samples, COMPLEX, **options)


MIXED = [
    Sample(t(3, 8), t(3, 8)),
    Sample(t(2, 1), t(2)),
    Sample(t(8), 0.1 - 0.3j),
    Sample(t(8), 2),
    Sample(t(8), positive(8, dtype="float64")),
]
PROMOTIONS = [
    Sample(t(8, dtype=dtype), other, only=SINGLE)
    for dtype in ("float32", "float64", "int64")
    for other in (0.1j, t(dtype="complex128"))
]
PARTS = [Sample(t(3, 8), t(3, 8)), Sample(t(2, 1), t(3))]
UNLIKE_PARTS = refuses(RuntimeError, "two float32 or two float64", t(3), t(3, dtype="float64"))


def packed(x):
    return x.clone(memory_format=torch.contiguous_format)


def view_as_real(x):
    """PyTorch's backward fails on a gradient at an odd offset, so it is given a copy."""
    pairs = torch.view_as_real(x)
    if pairs.requires_grad:
        pairs.register_hook(packed)
    return pairs


def view_as_complex(x):
    """NumPy gives an empty array strides of zero, which PyTorch then refuses."""
    return torch.view_as_complex(x if x.numel() else packed(x))


COMPLEX_OPS = [
    Entry(
        "complex", [*PARTS, Sample(exactly([1.0, inf]), exactly([inf, 1.0]))], WIDE, [UNLIKE_PARTS]
    ),
    Entry(
        "polar",
        [Sample(positive(3, 8), t(3, 8)), Sample(positive(2, 1), t(3))],
        WIDE,
        [UNLIKE_PARTS],
    ),
    Entry(
        "view_as_complex",
        [Sample(t(3, 4, 2)), Sample(t(2))],
        WIDE,
        [
            refuses(RuntimeError, "last dimension of size 2", t(2, 3)),
            refuses(RuntimeError, "float32 or float64", t(2, dtype="bfloat16")),
        ],
        oracle=view_as_complex,
    ),
    Entry(
        "view_as_real",
        [Sample(t(3, 8))],
        COMPLEX,
        [refuses(RuntimeError, "complex", t(3))],
        oracle=view_as_real,
    ),
    Entry("real", [Sample(t(3, 8))], COMPLEX + WIDE),
    Entry("imag", [Sample(t(3, 8))], COMPLEX, [refuses(RuntimeError, "complex", t(3))]),
    Entry("Tensor.real", [Sample(t(3, 8))], SINGLE, call=lambda x: x.real),
    Entry("Tensor.imag", [Sample(t(3, 8))], SINGLE, call=lambda x: x.imag),
    Entry("conj", [Sample(t(3, 8))], COMPLEX + WIDE, oracle=lambda x: x.conj().resolve_conj()),
    Entry(
        "angle",
        [Sample(t(3, 8)), Sample(AXES, only=COMPLEX), Sample(exactly([0.0, -0.0]), only=WIDE)],
        COMPLEX + FLOATS,
    ),
    *(
        Entry(f"Tensor.{name}", [Sample(t(3, 8))], ("float32", "int64", "complex128"))
        for name in ("cfloat", "cdouble")
    ),
    on_complex("abs", Sample(t(3, 8)), Sample(AXES), Sample(exactly([3e30 + 4e30j]))),
    *(on_complex(name, Sample(t(3, 8))) for name in ("neg", "exp", "norm")),
    *(on_complex(name, Sample(NOT_FINITE)) for name in ("isnan", "isinf", "isfinite")),
    on_complex("add", *MIXED, Sample(t(8), t(8), alpha=2j)),
    on_complex("sub", *MIXED[:3]),
    on_complex("mul", *MIXED, *PROMOTIONS),
    on_complex("div", *MIXED, Sample(exactly([1e30 + 2e30j]), exactly([1e30 - 3e30j, 2e30j]))),
    *(on_complex(name, Sample(AXES, exactly([0, 1 + 1j, -1, 2j, 2j]))) for name in ("eq", "ne")),
    on_complex("where", Sample(mask(3, 8), t(3, 8), t(8)), Sample(mask(8), t(8), 1j)),
    on_complex("sum", Sample(t(3, 8), 0), Sample(t(3, 8))),
    on_complex("mean", Sample(t(3, 8), -1)),
    on_complex("cat", Sample([t(3, 8), t(2, 8)]), Sample([t(3), t(2, dtype="float64")])),
    on_complex("index_select", Sample(t(3, 8), 1, index(8, 12))),
    on_complex(
        "matmul", Sample(t(2, 3, 4), t(4, 5)), Sample(t(2, 3, 4), t(2, 4, 5)), Sample(t(3), t(3))
    ),
    on_complex(
        "full",
        Sample((2, 3), 0.1 + 2j, dtype=DTYPE, device=DEVICE),
        Sample((2,), 1j, device=DEVICE),
        refusals=[refuses(RuntimeError, "imaginary", (2,), 1j, dtype=DTYPE)],
    ),
    on_complex("ones", Sample(2, 3, dtype=DTYPE, device=DEVICE)),
    on_complex(
        "tensor",
        Sample([0.1j, 2], dtype=DTYPE, device=DEVICE),
        Sample([[1j], [0.5]], device=DEVICE),
    ),
    on_complex("randn", Sample(3, 5, dtype=DTYPE, device=DEVICE), random=True),
]


def by_matrix(kind):
    """The transform as a product with the matrix of roots of unity, in double precision."""

    def oracle(x, n=None, dim=-1, norm="backward"):
        getattr(torch.fft, kind)(
            torch.ones(x.shape[dim], dtype=x.dtype if x.is_complex() else None), n, -1, norm
        )
        rows, is_inverse = x.movedim(dim, -1).cdouble(), kind[0] == "i"
        n = n or (2 * (rows.shape[-1] - 1) if kind == "irfft" else rows.shape[-1])
        given = torch.arange(min(rows.shape[-1], n // 2 + 1 if kind == "irfft" else n))
        wanted = torch.arange(n // 2 + 1 if kind == "rfft" else n)
        turns = (given[:, None] * wanted % n).double() / n
        matrix = torch.exp((2j if is_inverse else -2j) * math.pi * turns)
        if kind == "irfft":  # the other half of the spectrum is this one's conjugate
            matrix = matrix * (1 + (2 * given % n != 0))[:, None]
        share = {"backward": is_inverse, "ortho": 0.5, "forward": not is_inverse}[norm]
        result = (rows[..., : len(given)] @ matrix / n**share).movedim(-1, dim)
        is_double = x.dtype in (torch.float64, torch.complex128)
        result = result.cdouble() if is_double else result.cfloat()
        return result.real if kind == "irfft" else result

    return oracle


def transform(kind, dtypes, *refusals):
    samples = [
        Sample(t(3, 8)),
        Sample(t(2, 7), norm="ortho"),
        Sample(t(6, 2, 3), 9, 0, "forward"),
        *(Sample(t(2, 6), n, only=dtypes[:1]) for n in (1, 2, 3, 4, 13, 14)),
    ]
    refusals = [
        *refusals,
        refuses(RuntimeError, f"{kind}: norm must be", t(4), norm="both"),
        refuses(RuntimeError, f"{kind}: .* at least 1 point", t(4), 0),
        refuses(IndexError, f"{kind}: dim 1", t(4), dim=1),
    ]
    return Entry(f"F.{kind}", samples, dtypes, refusals, oracle=by_matrix(kind))


TRANSFORMS = [
    transform("fft", (*COMPLEX, *FLOATS[:3])),
    transform("ifft", COMPLEX),
    transform("rfft", (*FLOATS, "int64"), refuses(RuntimeError, "real tensor.* Use fft", z(4))),
    transform("irfft", (*COMPLEX, "float32"), refuses(RuntimeError, "Pass a positive n", z(1))),
]


def transpose_flatten_concat(tensors, dims, flatten_dim, cat_dim):
    shapes = [x.permute(dims).shape for x in tensors]
    matrices = [
        x.permute(dims).reshape(math.prod(shape[:flatten_dim]), math.prod(shape[flatten_dim:]))
        for x, shape in zip(tensors, shapes, strict=True)
    ]
    return torch.cat(matrices, cat_dim)


HEADS = [t(2, 4, 3, 5), t(2, 6, 2, 2), t(2, 3, 1, 1)]
CONCAT = Entry(
    "F.transpose_flatten_concat",
    [
        Sample(HEADS, (0, 2, 3, 1), 1, 1),
        Sample(HEADS, (3, 1, 2, 0), -1, 0),
        Sample(HEADS, (0, -1, 1, 2), 0, -1),
        Sample([t(2, 8), t(3, 8, constant=True), t(1, 8)], (0, 1), 1, 0),
        Sample([t(2, 3), t(4, 0), t(2, 2, dtype="float32")], (1, 0), 2, 0),
    ],
    (*FLOATS, "uint8", *SINGLE),
    [
        refuses(RuntimeError, r"flatten to \(8, 15\), \(12, 4\)", HEADS, (0, 1, 2, 3), 2, 1),
        refuses(RuntimeError, "each dimension .* once", HEADS, (0, 1, 1, 2), 1, 1),
        refuses(RuntimeError, "each dimension .* once", [t(2, 3), t(2)], (0, 1), 1, 1),
        refuses(IndexError, "concat: dim 2", HEADS, (0, 1, 2, 3), 1, 2),
        refuses(IndexError, "concat: dim 5", HEADS, (0, 1, 2, 3), 5, 1, own=True),
        refuses(ValueError, "non-empty", [], (0,), 0, 0),
    ],
    oracle=transpose_flatten_concat,
)

ENTRIES = [*COMPLEX_OPS, *TRANSFORMS, CONCAT]
