"""What the table of ops leaves out: video frames, odd boxes and coordinates, layers, layouts."""

import itertools

import numpy as np
import pytest

import minifw
from minifw import nn, vision
from minifw.nn import functional as F
from tests.oracle import assert_close, assert_same_as_torch, make, normal, values


def images(device, *shape):
    return make(minifw, normal(*shape, dtype="float64"), device, requires_grad=True)


@pytest.mark.parametrize("packing", ["NV12", "NV21", "YU12", "YV12"])
def test_video_frames(packing):
    random = np.random.default_rng(0)
    y, (u, v) = random.integers(0, 256, (6, 4)), random.integers(0, 256, (2, 3, 2))
    pair = [u, v] if packing in ("NV12", "YU12") else [v, u]
    chroma = np.stack(pair, -1 if packing.startswith("NV") else 0)
    frame = minifw.tensor(np.append(y, chroma).astype(np.uint8)).view(1, 1, 9, 4)
    full, studio = np.empty((2, 3, 6, 4))
    for i, j in itertools.product(range(6), range(4)):
        a, b, c = y[i, j], u[i // 2, j // 2] - 128, v[i // 2, j // 2] - 128
        full[:, i, j] = a + 359 * c / 256, a - (88 * b + 183 * c) / 256, a + 454 * b / 256
        a = 1.164 * max(a - 16, 0)
        studio[:, i, j] = a + 2.018 * b, a - 0.391 * b - 0.813 * c, a + 1.596 * c
    for code, exact in {"YUV2RGB": full, "BT601_YUV2BGR": studio, "YUV2GRAY": y[None]}.items():
        found = vision.cvt_color(frame, f"{code}_{packing}")
        assert found.dtype is minifw.uint8
        np.testing.assert_allclose(values(found)[0], exact.clip(0, 255), rtol=0, atol=0.5001)


def test_bytes_centre_their_chroma_on_128():
    grey = minifw.full((1, 3, 1, 1), 77, dtype=minifw.uint8)
    assert vision.cvt_color(grey, "RGB2YUV").flatten().tolist() == [77, 128, 128]


def test_a_box_that_is_not_finite_gives_nan_and_a_huge_one_ends(device):
    x = minifw.ones(1, 1, 4, 4, dtype=minifw.float64, device=device)
    corners = [[0, 0, 0, np.nan, 1], [0, 0, 0, 1, np.inf], [0, -1e6, -1e6, 1e6, 1e6]]
    *bad, huge = vision.roi_align(x, x.new_tensor(corners), 1).flatten().tolist()
    assert np.isnan(bad).all()
    assert huge == pytest.approx(25 / 2e6**2, rel=1e-9, abs=0)  # five samples each way are near


def test_no_boxes(device):
    x = images(device, 2, 3, 4, 4)
    y = vision.roi_align(x, x.new_zeros(0, 5), 2)
    assert y.shape == (0, 3, 2, 2)
    assert not values(minifw.autograd.grad(y, x, y.detach())[0]).any()


def test_coordinates_that_are_not_finite(device):
    x = images(device, 1, 1, 2, 3)
    places = x.new_tensor([[[[np.nan, 0], [np.inf, 1], [-1e30, 0]]]])
    pixels = values(x)[0, 0]
    found = values(vision.remap(x, places)).ravel()
    np.testing.assert_array_equal(found, [np.nan, pixels[1, 2], pixels[0, 0]])


def test_layers_and_lists_of_boxes():
    x, rows = images("cpu", 3, 4, 6, 6), minifw.tensor([[0, 1, 0, 8, 9.0], [2, 3, 2, 7, 5]])
    listed = [rows[:1, 1:], rows[:0, 1:], rows[1:, 1:]]
    assert_close(
        vision.RoIAlign(2, 0.5, 3, True)(x, listed), vision.roi_align(x, rows, 2, 0.5, 3, True)
    )
    assert_close(vision.RoIPool(2, 0.5)(x, listed), vision.roi_pool(x, rows, 2, 0.5))
    layer = vision.DeformConv2d(4, 6, 3, 2, 1, groups=2).double()
    plain = F.conv2d(x, layer.weight, layer.bias, 2, 1, groups=2)
    assert_close(layer(x, x.new_zeros(3, 18, 3, 3)), plain)


def test_autocast_leaves_coordinates_and_filters_alone():
    x, matrix = minifw.rand(1, 1, 8, 304), minifw.tensor([[[1.001, 0, 0.3], [0, 1, 0]]])

    def work():
        warped = vision.warp_affine(x, matrix, (8, 304))
        return vision.dct_channel_select(vision.gaussian_blur(warped, 3))

    with minifw.autocast("cpu"):
        found = work()
    assert_close(found, work(), exact=True)


def test_channels_last_stays(device):
    def scenario(library, device):
        x = make(library, normal(2, 3, 4, 6, dtype="float64"), device, True).movedim(-1, 1)
        functional = library.nn.functional
        resized = functional.interpolate(x, (5, 7), mode="bilinear")
        for y in (resized, functional.adaptive_max_pool2d(x, (2, 3))):
            yield from (y, y.stride(), *library.autograd.grad(y, x, y.detach()))

    assert_same_as_torch(scenario, device)


def test_deterministic_mode_refuses_atomic_sums(cuda):
    y = F.interpolate(images(cuda, 1, 1, 2, 2), 3, mode="bilinear")
    minifw.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="no fixed order"):
            y.backward(y.detach())
    finally:
        minifw.use_deterministic_algorithms(False)


def test_a_compiled_volume_block_in_evaluation():
    block = nn.Sequential(nn.Conv3d(3, 3, 2), nn.BatchNorm3d(3), nn.ReLU())
    x = minifw.randn(2, 3, 3, 4, 5)
    block(x * minifw.tensor([1.0, 5, 20]).view(3, 1, 1, 1))  # statistics that differ by channel
    assert_close(minifw.compile(block.eval())(x), block(x))


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_volumes_reach_cudnn(cuda, channels_last):
    def ordered(*shape):
        x = minifw.randint(-1, 2, shape).half()  # so that every sum is exact
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x

    def results(*given):
        x, weight = (each.requires_grad_() for each in given)
        y = F.conv3d(x, weight, padding=1)
        return y, *minifw.autograd.grad(y, (x, weight), y.detach().sign())

    operands = ordered(2, 8, 4, 5, 6), ordered(16, 8, 3, 3, 3)
    expected = results(*(x.clone() for x in operands))
    with minifw.profiler.profile() as profile:
        found = results(*(x.to(cuda) for x in operands))
    assert len({x.name for x in profile.events() if x.name.startswith("cuDNN")}) == 3
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, exact=True)


def test_a_pixel_on_the_horizon_spoils_no_gradient(device):
    images = minifw.arange(1.0, 17, device=device).view(1, 1, 4, 4).requires_grad_()
    matrix = minifw.tensor([[[1, 0, 0], [0, 1, 0], [0, -0.5, 1]]], device=device)
    warped = vision.warp_perspective(images, matrix.requires_grad_(), (4, 4))
    warped.sum().backward()
    assert warped[0, 0, 2].tolist() == [1] * 4
    assert images.grad.sum().item() == 16 and matrix.grad.isfinite().all()
