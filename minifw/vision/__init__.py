"""Warps, regions of interest, deformable convolution, filters and colours, for (N, C, H, W)."""

from minifw.core.missing import module_getattr
from minifw.vision._colours import cvt_color
from minifw.vision._correlation import correlation
from minifw.vision._deformable import DeformConv2d, deform_conv2d
from minifw.vision._filters import dct_channel_select, gaussian_blur, separable_filter
from minifw.vision._regions import RoIAlign, RoIPool, deform_ps_roi_pool, roi_align, roi_pool
from minifw.vision._warps import remap, warp_affine, warp_perspective

__all__ = [
    "DeformConv2d",
    "RoIAlign",
    "RoIPool",
    "correlation",
    "cvt_color",
    "dct_channel_select",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "gaussian_blur",
    "remap",
    "roi_align",
    "roi_pool",
    "separable_filter",
    "warp_affine",
    "warp_perspective",
]
__getattr__ = module_getattr(__name__)
