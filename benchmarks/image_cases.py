"""Image ops at realistic sizes, in float32.

`CASES[name](framework, device)` builds the inputs under `minifw` or `torch`. It returns a function
that runs the op forward, or None where that framework, with torchvision if installed, lacks the op.
"""

import functools
import importlib

import numpy as np

FEATURES, PHOTOS, PYRAMID = (32, 64, 128, 128), (32, 3, 512, 512), (2, 256, 200, 304)
SMALL, FILTERS = (32, 64, 56, 56), (64, 64, 3, 3)
TORCHVISION = {"gaussian_blur": "torchvision.transforms.functional"}  # the rest are in its `ops`


def _find(framework, name):
    space, _, function = name.partition(".")
    if space == "F":
        return getattr(framework.nn.functional, function, None)
    if framework.__name__ == "minifw":
        return getattr(framework.vision, function)
    try:
        module = importlib.import_module(TORCHVISION.get(function, "torchvision.ops"))
    except ImportError:
        return None
    return getattr(module, function, None)


def case(name, *inputs, **options):
    """An input is a shape to fill with normal values, or a function that makes an array."""

    def build(framework, device):
        function, random = _find(framework, name), np.random.default_rng(0)
        if function is None:
            return None
        arrays = (
            x(random) if callable(x) else random.standard_normal(x, "float32") for x in inputs
        )
        tensors = [framework.tensor(x, dtype=framework.float32, device=device) for x in arrays]
        return functools.partial(function, *tensors, **options)

    return build


def boxes(random):
    """1000 proposals on two images of 800 x 1216."""
    sides = random.uniform(32, 256, (1000, 2))
    corners = random.uniform(0, 1, (1000, 2)) * ([1216, 800] - sides)
    return np.column_stack([random.integers(0, 2, 1000), corners, corners + sides])


def flow(size, low, high):
    """Every pixel's own place, moved by about a pixel."""

    def make(random):
        steps = np.linspace(low, high, size)
        moves = random.normal(0, (high - low) / size, (32, size, size, 2))
        return np.stack(np.meshgrid(steps, steps), -1) + moves

    return make


def warps(rows):
    spread = np.array([[0.1, 0.1, 10], [0.1, 0.1, 10], [1e-4, 1e-4, 0]])
    return lambda random: random.normal(np.eye(3), spread, (32, 3, 3))[:, :rows]


ROIS = {"output_size": 7, "spatial_scale": 0.25}
CASES = {
    "conv3d": case("F.conv3d", (8, 64, 16, 56, 56), (64, 64, 3, 3, 3), padding=1),
    "conv_transpose3d": case("F.conv_transpose3d", (8, 64, 8, 28, 28), (64, 32, 2, 2, 2), stride=2),
    "batch_conv2d": case("F.batch_conv2d", SMALL, (32, *FILTERS), padding=1),
    "conv_pool2d": case("F.conv_pool2d", SMALL, FILTERS, act="relu", padding=1),
    "separable_conv2d": case("F.separable_conv2d", SMALL, (64, 64, 5), (64, 64, 5), padding=2),
    "masked_conv2d": case("F.masked_conv2d", SMALL, FILTERS, (56, 56), padding=1),
    "mask_propagate": case("F.mask_propagate", (2048, 2048), kernel_size=3),
    "local_conv2d": case("F.local_conv2d", (64, 16, 32, 32), (32, 32, 16, 3, 3, 16), padding=1),
    "local_share_conv2d": case("F.local_share_conv2d", SMALL, (4, 4, 64, 3, 3, 64), padding=1),
    "unfold": case("F.unfold", SMALL, kernel_size=3, padding=1),
    "fold": case("F.fold", (32, 576, 3136), output_size=56, kernel_size=3, padding=1),
    "max_pool2d": case("F.max_pool2d", FEATURES, kernel_size=3, stride=2, padding=1),
    "avg_pool2d": case("F.avg_pool2d", FEATURES, kernel_size=2),
    "adaptive_avg_pool2d": case("F.adaptive_avg_pool2d", (64, 512, 28, 28), output_size=7),
    "adaptive_max_pool2d": case("F.adaptive_max_pool2d", (64, 512, 28, 28), output_size=7),
    "local_response_norm": case("F.local_response_norm", (128, 96, 55, 55), size=5),
    "hardswish": case("F.hardswish", FEATURES),
    "fast_tanh": case("F.fast_tanh", FEATURES),
    **{
        f"pad {mode}": case("F.pad", FEATURES, pad=(3, 3, 3, 3), mode=mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    **{
        f"interpolate {mode}": case("F.interpolate", SMALL, scale_factor=2, mode=mode)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample": case("F.grid_sample", FEATURES, flow(128, -1, 1), align_corners=True),
    "affine_grid": case("F.affine_grid", (32, 2, 3), size=PHOTOS, align_corners=True),
    "remap": case("vision.remap", PHOTOS, flow(512, 0, 511)),
    "warp_affine": case("vision.warp_affine", PHOTOS, warps(2), size=512),
    "warp_perspective": case("vision.warp_perspective", PHOTOS, warps(3), size=512),
    "roi_align": case("vision.roi_align", PYRAMID, boxes, sampling_ratio=2, **ROIS),
    "roi_align adaptive": case("vision.roi_align", PYRAMID, boxes, **ROIS),
    "roi_pool": case("vision.roi_pool", PYRAMID, boxes, **ROIS),
    "deform_ps_roi_pool": case(
        "vision.deform_ps_roi_pool", PYRAMID, boxes, (1000, 2, 7, 7), trans_std=0.1, **ROIS
    ),
    "deform_conv2d": case("vision.deform_conv2d", SMALL, (32, 18, 56, 56), FILTERS, padding=1),
    "correlation": case(
        "vision.correlation", *[(8, 64, 96, 128)] * 2, max_displacement=4, padding=4
    ),
    "separable_filter": case("vision.separable_filter", PHOTOS, (7,), (7,)),
    "gaussian_blur": case("vision.gaussian_blur", PHOTOS, kernel_size=[7, 7], sigma=[1.5, 1.5]),
    "cvt_color": case("vision.cvt_color", PHOTOS, code="RGB2YUV"),
    "dct_channel_select": case("vision.dct_channel_select", PHOTOS),
}
