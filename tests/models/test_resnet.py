import re

import numpy as np
import pytest

import minifw
from minifw.models import ResNet
from minifw.nn import functional as F


@pytest.mark.parametrize(
    ("depth", "size"), [(18, 11_689_512), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)]
)
def test_it_has_the_published_size(depth, size):
    with minifw.device("meta"):
        assert sum(p.numel() for p in ResNet(depth).parameters()) == size


def in_torchvisions_words(name):
    for pattern, replacement in [
        (r"resnet.embedder.embedder.convolution", "conv1"),
        (r"resnet.embedder.embedder.normalization", "bn1"),
        (r"resnet.encoder.stages.(\d).layers", lambda m: f"layer{int(m[1]) + 1}"),
        (r"layer\.(\d).convolution", lambda m: f"conv{int(m[1]) + 1}"),
        (r"layer\.(\d).normalization", lambda m: f"bn{int(m[1]) + 1}"),
        (r"shortcut.convolution", "downsample.0"),
        (r"shortcut.normalization", "downsample.1"),
        (r"classifier.1", "fc"),
    ]:
        name = re.sub(pattern, replacement, name)
    return name


@pytest.mark.parametrize(("depth", "block", "widest"), [(34, "basic", 32), (50, "bottleneck", 128)])
def test_it_equals_an_independent_resnet(depth, block, widest):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    widths = [widest // 8, widest // 4, widest // 2, widest]
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=widths, depths=[3, 4, 6, 3], layer_type=block, num_labels=5
    )
    theirs = transformers.ResNetForImageClassification(config).double().train()
    ours = ResNet(depth, num_classes=5, width=4).double()
    state = theirs.state_dict().items()
    ours.load_state_dict({in_torchvisions_words(k): minifw.tensor(v.numpy()) for k, v in state})
    images = torch.randn(3, 3, 40, 40, dtype=torch.float64)
    expected = theirs(images).logits.detach()
    np.testing.assert_allclose(ours(minifw.tensor(images.numpy())).detach(), expected, atol=1e-8)


def test_each_norm_fuses_with_its_relu():
    model = ResNet(num_classes=5, in_channels=1, width=4)
    step = minifw.compile(lambda x, y: F.cross_entropy(model(x), y).backward(), fullgraph=True)
    step(minifw.randn(2, 1, 32, 32), minifw.tensor([0, 1]))
    assert step.fusion_stats["batch_norm_act"] == 17


def test_a_depth_that_it_lacks_is_named():
    with pytest.raises(ValueError, match="not 20"):
        ResNet(20)
