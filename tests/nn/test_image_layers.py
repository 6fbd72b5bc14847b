"""The layers for images, against PyTorch's from the same weights."""

import pytest
import torch

import minifw
from minifw import nn
from minifw.nn import functional as F
from tests.oracle import assert_close, assert_same_as_torch, make, normal, values

IMAGES, SIGNALS, VOLUMES = (3, 4, 5, 6), (3, 4, 7), (2, 4, 2, 3, 4)
LAYERS = [
    ("Conv2d", (4, 6, 3), {}, IMAGES),
    ("Conv2d", (4, 6, (1, 2), 2, 1, 2, 2, False), {}, IMAGES),
    ("Conv1d", (4, 6, 3), {"padding": "same"}, SIGNALS),
    ("BatchNorm2d", (4,), {}, IMAGES),
    ("BatchNorm1d", (4, 0.1, None, False), {}, SIGNALS),
    ("BatchNorm1d", (4,), {"track_running_stats": False}, (6, 4)),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGES),
    ("MaxPool1d", (2,), {"dilation": 2}, SIGNALS),
    ("AvgPool2d", (3, 2, 1, True, False), {}, IMAGES),
    ("AvgPool1d", ((2,), None, (1,)), {}, SIGNALS),
    ("AdaptiveAvgPool2d", ((2, None),), {}, IMAGES),
    ("AdaptiveAvgPool1d", (3,), {}, SIGNALS),
    ("Conv3d", (4, 2, (1, 2, 3)), {"padding": 1}, VOLUMES),
    ("ConvTranspose3d", (4, 2, 2, 2), {}, VOLUMES),
    ("Conv2d", (4, 6, (2, 3)), {"padding": "same", "padding_mode": "reflect"}, IMAGES),
    ("Conv2d", (4, 6, 3), {"padding": (1, 2), "padding_mode": "circular"}, IMAGES),
    ("BatchNorm3d", (4,), {}, VOLUMES),
    ("AdaptiveMaxPool2d", ((2, None),), {}, IMAGES),
    ("AdaptiveMaxPool1d", (3,), {}, SIGNALS),
    ("LocalResponseNorm", (2, 0.5), {}, IMAGES),
    ("Hardswish", (), {}, IMAGES),
    ("Unfold", (2, 1, 1), {}, IMAGES),
    ("Fold", ((2, 8), 2), {}, SIGNALS),
    ("UpsamplingBilinear2d", (), {"scale_factor": 2}, IMAGES),
    ("UpsamplingNearest2d", (7,), {}, IMAGES),
    *(
        (f"{kind}Pad{rank}d", (1, 2.5) if kind == "Constant" else (1,), {}, shape)
        for kind in ("Zero", "Constant", "Reflection", "Replication", "Circular")
        for rank, shape in enumerate([SIGNALS, IMAGES, VOLUMES], 1)
    ),
    ("Flatten", (), {}, IMAGES),
    ("ReLU6", (True,), {}, IMAGES),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS)
def test_training_and_then_evaluation(name, args, kwargs, shape):
    state = getattr(torch.nn, name)(*args, **kwargs).state_dict()

    def scenario(library, device):
        layer = getattr(library.nn, name)(*args, **kwargs)
        layer.load_state_dict({key: make(library, values(x)) for key, x in state.items()})
        yield list(layer.state_dict())
        if torch.__version__.startswith("2.13."):
            yield repr(layer)
        for seed, training in enumerate([True, True, True, False]):
            yield layer.train(training)(make(library, 3 * normal(*shape, seed=seed)))
        yield from layer.state_dict().values()

    assert_same_as_torch(scenario, "cpu")


def test_a_convolution_starts_within_its_fan_in():
    layer = nn.Conv2d(8, 200, 5, groups=2)
    for term in (layer.weight, layer.bias):
        assert 0.09 < term.abs().max() <= 0.1


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_move_once_a_step_when_compiled(momentum, device):
    eager, traced = (nn.BatchNorm1d(4, momentum=momentum).to(device) for _ in range(2))
    compiled = minifw.compile(traced, fullgraph=True)
    for seed, training in enumerate([True, True, True, False, False, True]):
        x = make(minifw, normal(6, 4, seed=seed), device)
        traced.train(training)
        assert_close(compiled(x), eager.train(training)(x))
    assert traced.num_batches_tracked.item() == 4
    for found, expected in zip(traced.buffers(), eager.buffers(), strict=True):
        assert_close(found, expected)


def test_the_tracked_variance_is_unbiased_and_a_refused_batch_changes_nothing(device):
    layer = nn.BatchNorm1d(1).to(device)
    layer(minifw.tensor([[0.0], [4.0]], device=device))
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(minifw.ones(1, 1, device=device))
    assert [x.item() for x in layer.buffers()] == pytest.approx([0.2, 1.7, 1])


def test_autocast_keeps_halves_between_layers_and_float32_within(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2))
    model.to(device, memory_format=minifw.channels_last)
    with minifw.autocast(device, minifw.bfloat16):
        y = model(minifw.randn(IMAGES, device=device))
    y.float().square().sum().backward()
    assert y.dtype is minifw.bfloat16 and y.is_contiguous(memory_format=minifw.channels_last)
    assert model[1].running_var.dtype is model[0].weight.grad.dtype is minifw.float32


def test_results_can_be_written_in_place_before_backward():
    def scenario(library, device):
        functional = library.nn.functional
        leaves = [make(library, normal(*x), device, True) for x in [IMAGES, (4, 4, 1, 1), (4,)]]
        x, weight, bias = leaves
        y = functional.relu(functional.conv2d(x, weight, bias), inplace=True)
        y = functional.batch_norm(y, None, None, bias, None, True)
        y += x
        y = functional.relu6(functional.max_pool2d(y, 2), inplace=True)
        return library.autograd.grad(y, leaves, y.detach() / 10)

    assert_same_as_torch(scenario, "cpu")


def test_refusals():
    with pytest.raises(ValueError, match="divide both"):
        nn.Conv2d(4, 6, 3, groups=4)
    with pytest.raises(ValueError, match="stride of 1"):
        nn.Conv2d(4, 6, 3, stride=2, padding="same")
    with pytest.raises(ValueError, match="padding_mode"):
        nn.ConvTranspose1d(4, 6, 3, padding_mode="reflect")
    with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
        nn.BatchNorm2d(4)(minifw.ones(SIGNALS))
    with pytest.raises(RuntimeError, match="cannot require grad"):
        F.batch_norm(minifw.ones(2, 3), minifw.ones(3, requires_grad=True), minifw.ones(3))
