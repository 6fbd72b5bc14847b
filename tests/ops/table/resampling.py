"""Padding, resizing and reading images at coordinates."""

from torch.nn import functional as F

from tests.ops.table.entry import ONCE, Entry, Sample, exactly, inf, refuses, t
from tests.ops.table.images import in_float64, with_channels

DOUBLE = ("float64",)
IMAGES, GRID = t(2, 5, 3, 4), t(2, 6, 7, 2, low=-4, high=4)
CORNERS = exactly([[[[-1, -1], [1, 1], [0, 0], [-1, 0.3]]]] * 2)

ENTRIES = [
    Entry(
        "F.pad",
        [
            Sample(t(3, 4), (1, 2)),
            Sample(t(3, 4), (-1, 2, 1, 0), value=1),
            Sample(t(3, 4), (0, -1)),
            Sample(t(3, 4), (0, 0)),
            Sample(t(3), (1, 1), value=-inf, only=ONCE),
            Sample(t(2, 3, 4), (3, 1, -1, 2), "reflect", only=ONCE),
            Sample(t(2, 4), (6, -1), "replicate", only=ONCE),
            Sample(t(1, 2, 3, 4), (-1, 3, 3, 0, 1, 1), "circular", only=ONCE),
        ],
        ("float32", "float64", "bfloat16", "int64", "bool"),
        [
            refuses(RuntimeError, "pair", t(3), (1,)),
            refuses(RuntimeError, "pair", t(3), (1, 1, 1, 1)),
            refuses(RuntimeError, "crops", t(3), (-2, -2)),
            refuses(RuntimeError, "cannot add", t(2, 3), (3, 0), "reflect"),
            refuses(RuntimeError, "cannot add", t(2, 3), (0, 4), "circular"),
            refuses(RuntimeError, "takes a value", t(2, 3), (1, 1), "reflect", 2.0),
            refuses(NotImplementedError, "mode must be", t(2, 3), (1, 1), "mirror"),
        ],
    ),
    Entry(
        "F.interpolate",
        [
            Sample(t(2, 4, 3, 5), scale_factor=2),
            Sample(t(2, 4, 3, 5), (7, 3)),
            Sample(t(2, 4, 3, 5), scale_factor=(1.7, 0.5)),
            Sample(t(2, 4, 3, 5), scale_factor=(3.1, 1.1)),
            Sample(t(1, 2, 7), scale_factor=1.3, recompute_scale_factor=True),
            Sample(t(1, 1, 2, 3, 2), 3),
            Sample(t(2, 4, 3, 5), scale_factor=(2.4, 1.19), mode="nearest-exact", only=ONCE),
            Sample(IMAGES, (2, 3), mode="area", only=DOUBLE),
            Sample(IMAGES, (7, 3), mode="bilinear", only=DOUBLE),
            Sample(IMAGES, scale_factor=(1.7, 1.1), mode="bilinear", only=DOUBLE),
            Sample(IMAGES, (1, 9), mode="bilinear", align_corners=True, only=DOUBLE),
            Sample(IMAGES, scale_factor=(2.5, 1.1), mode="bicubic", only=DOUBLE),
            Sample(t(2, 3, 5), 8, mode="linear", only=DOUBLE),
            Sample(t(1, 2, 3, 2, 4), (5, 3, 2), mode="trilinear", only=DOUBLE),
        ],
        ("float32", "float64"),
        [
            refuses(ValueError, "either size or", IMAGES),
            refuses(ValueError, "align_corners", IMAGES, 2, align_corners=True),
            refuses(NotImplementedError, "takes the modes", IMAGES, 2, mode="linear"),
            refuses(
                NotImplementedError,
                "antialias",
                IMAGES,
                2,
                None,
                "bilinear",
                antialias=True,
                own=True,
            ),
        ],
    ),
    Entry(
        "F.grid_sample",
        [
            Sample(IMAGES, t(2, 6, 7, 2, low=-1.5, high=1.5), align_corners=False),
            Sample(IMAGES, GRID, "bilinear", "reflection", True, only=DOUBLE),
            Sample(IMAGES, GRID, "nearest", "reflection", False, only=DOUBLE),
            Sample(IMAGES, GRID, "bicubic", "border", False, only=DOUBLE),
            Sample(IMAGES, CORNERS, "bilinear", "border", True, only=DOUBLE),
        ],
        ("float64", "bfloat16"),
        [
            refuses(ValueError, "mode must be", IMAGES, GRID, "linear"),
            refuses(ValueError, "padding_mode must be", IMAGES, GRID, padding_mode="wrap"),
            refuses(RuntimeError, r"\(2, OH, OW, 2\)", IMAGES, t(1, 6, 7, 2)),
        ],
        oracle=with_channels(in_float64(F.grid_sample)),
    ),
    Entry(
        "F.affine_grid",
        [Sample(t(2, 2, 3), (2, 1, 4, 5), False), Sample(t(2, 2, 3), (2, 1, 3, 5), True)],
        DOUBLE,
        [refuses(ValueError, "expected theta", t(2, 3, 3), (2, 1, 4, 5))],
        composite=True,
    ),
]
