"""A bad argument to a fused op gets an error that names that op, and a fix that works."""

import numpy as np
import pytest

import minifw
from minifw.nn import functional as F
from tests.ops.running import Case
from tests.ops.table import attention, fused, images, rows, sequences

FAMILIES = attention, fused, images, rows, sequences
ENTRIES = {x.name[2:]: x for family in FAMILIES for x in family.ENTRIES if " " not in x.name}
TAKE_ANY_TYPE = "fusion_group", "fold", "relu6"
CHAINS = {"fused_encoder_layer": ("fused_attention", "fused_feedforward")}


def errors_of(name, spoil):
    """The message for each float operand of the typical call, with that one spoiled, or None."""
    call, tensors = Case(ENTRIES[name].samples[0], "float32").arguments(minifw, "cpu", False)
    for tensor in filter(minifw.Tensor.is_floating_point, tensors):
        spoiled = call.map(lambda x, tensor=tensor: spoil(x) if x is tensor else x)
        try:
            getattr(F, name)(*spoiled.args, **spoiled.kwargs)
            yield None
        except RuntimeError as error:
            assert str(error).partition(":")[0] in CHAINS.get(name, [name])
            yield str(error)


@pytest.mark.parametrize("name", [x for x in ENTRIES if x not in TAKE_ANY_TYPE])
def test_a_wrong_operand_is_blamed_on_the_op_that_was_called(name):
    for message in errors_of(name, lambda x: x.long()):
        assert "int64" in message
    for message in errors_of(name, lambda x: x.cfloat()):
        assert "complex64" in message and ".float()" not in message
    for message in errors_of(name, lambda x: x.double()):
        assert message is None or "float64" in message
    for message in errors_of(name, lambda x: minifw.cat([x, x[..., :1]], -1)):
        assert message is None or "(" in message


def test_softmax_does_not_send_complex_numbers_to_float():
    with pytest.raises(RuntimeError, match=r"softmax: .*complex64. Use \.real"):
        F.softmax(minifw.ones(2).cfloat(), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.rotary_embedding(x, 1.0, 0.0), "rotary_embedding: cos must be a Tensor"),
        (lambda x: F.batch_norm(x, None, None, True), "batch_norm: weight must be a Tensor"),
        (lambda x: F.fused_lstm(x[None], (x, None), x, x), r"fused_lstm: .*Pass \(h0, c0\)"),
    ],
)
def test_what_is_no_tensor(call, message):
    with pytest.raises(TypeError, match=message):
        call(minifw.ones(2, 2))


LEARNED = {
    "scaled_dot_product_attention: scale": lambda x, y: F.scaled_dot_product_attention(
        x, x, x, scale=y
    ),
    "layer_norm: eps": lambda x, y: F.layer_norm(x, (2,), eps=y),
    "skip_layer_norm: eps": lambda x, y: F.skip_layer_norm(x, x, eps=y),
    "cross_entropy: label_smoothing": lambda x, y: F.cross_entropy(
        x, x[0].long(), label_smoothing=y
    ),
    "batch_norm: eps": lambda x, y: F.batch_norm(x, None, None, training=True, eps=y),
    "embedding_sum_layer_norm: eps": lambda x, y: F.embedding_sum_layer_norm(
        [x.long()], [x], eps=y
    ),
    "rnnt_loss: fastemit_lambda": lambda x, y: F.rnnt_loss(
        x[None, None], [[1]], 1, 1, fastemit_lambda=y
    ),
}


@pytest.mark.parametrize("blamed", LEARNED)
def test_a_setting_that_was_meant_to_learn_is_refused(blamed):
    x, setting = minifw.ones(2, 2), minifw.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match=f"{blamed} is a number, and gets no gradient"):
        LEARNED[blamed](x, setting)
    assert minifw.equal(LEARNED[blamed](x, setting.detach()), LEARNED[blamed](x, 0.5))


def test_numpy_integers_are_sizes():
    x, two = minifw.randn(1, 5, 5), np.int64(2)
    assert minifw.equal(F.max_pool2d(x, two, two), F.max_pool2d(x, 2, []))
    assert minifw.equal(F.avg_pool2d(x, two, two, divisor_override=two), 2 * F.avg_pool2d(x, 2))


def test_offsets_may_be_on_the_host_as_lengths_may(device):
    x, offsets = minifw.randn(1, 5, 1, 4, device=device), [0, 2, 5]
    expected, *others = (
        F.memory_efficient_attention(x, x, x, cu_seqlens_q=each)
        for each in (minifw.tensor(offsets, device=device), minifw.tensor(offsets), offsets)
    )
    assert all(minifw.equal(found, expected) for found in others)


def test_complex_lengths_are_refused():
    with pytest.raises(RuntimeError, match="ctc_loss: input_lengths must be integers"):
        F.ctc_loss(minifw.ones(2, 1, 2), [[1]], [1j], [1])
