"""Recurrent layers and batches of sequences, against PyTorch's."""

import pytest
import torch

import minifw
from minifw import nn
from minifw.nn.utils import rnn
from tests.kernels.helpers import relative_error
from tests.nn.test_layers import twins
from tests.oracle import assert_close, assert_same_as_torch, make, normal

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")  # PyTorch's own

# Each: the layer, and the shapes of its input and states.
LAYERS = {
    "RNN": (lambda nn: nn.RNN(3, 5, 2), [(4, 2, 3), (2, 2, 5)]),
    "RNN with relu": (lambda nn: nn.RNN(3, 5, 1, "relu", False, True, 0.0, True), [(2, 4, 3)]),
    "GRU": (lambda nn: nn.GRU(3, 5, 2, bidirectional=True), [(4, 2, 3), (4, 2, 5)]),
    "GRU unbatched": (lambda nn: nn.GRU(3, 5, bias=False, batch_first=True), [(4, 3), (1, 5)]),
    "GRU in eval": (lambda nn: nn.GRU(3, 5, 2, dropout=0.5).eval(), [(4, 2, 3)]),
    "LSTM": (
        lambda nn: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
        [(2, 4, 3), (4, 2, 5), (4, 2, 5)],
    ),
    "LSTM projected": (
        lambda nn: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        [(4, 2, 3), (4, 2, 2), (4, 2, 5)],
    ),
    "LSTM unbatched": (lambda nn: nn.LSTM(3, 5), [(4, 3)]),
    "LSTM on an empty batch": (lambda nn: nn.LSTM(3, 5), [(4, 0, 3)]),
    "RNNCell": (lambda nn: nn.RNNCell(3, 5, nonlinearity="relu"), [(2, 3), (2, 5)]),
    "GRUCell": (lambda nn: nn.GRUCell(3, 5, bias=False), [(2, 3)]),
    "LSTMCell": (lambda nn: nn.LSTMCell(3, 5), [(2, 3), (2, 5), (2, 5)]),
    "LSTMCell unbatched": (lambda nn: nn.LSTMCell(3, 5), [(3,), (5,), (5,)]),
}


def flat(result):
    return [y for part in result for y in flat(part)] if type(result) is tuple else [result]


def state_of(states):
    return None if not states else states[0] if len(states) == 1 else tuple(states)


def check(name, device, call=lambda library, model, x, state: model(x, state)):
    build, shapes = LAYERS[name]
    models = twins(lambda library: build(library.nn), device)
    results = []
    for library, model in zip((minifw, torch), models, strict=True):
        inputs = [make(library, normal(*x, seed=i), device, True) for i, x in enumerate(shapes)]
        outputs = flat(call(library, model, inputs[0], state_of(inputs[1:])))
        seeds = [make(library, normal(*y.shape, seed=9), device) for y in outputs]
        library.autograd.backward(outputs, seeds)
        results.append([*outputs, *(x.grad for x in (*inputs, *model.parameters()))])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, device):
    check(name, device)


@pytest.mark.parametrize("name", LAYERS)
def test_names_and_initial_range(name):
    ours, theirs = (LAYERS[name][0](library.nn) for library in (minifw, torch))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    weights = minifw.cat([x.flatten() for x in ours.parameters()])
    assert 0.8 < -weights.min() * 5**0.5 <= 1 and 0.8 < weights.max() * 5**0.5 <= 1


@pytest.mark.parametrize("name", ["GRU", "LSTM", "LSTM projected"])
@pytest.mark.parametrize("packs", [True, False])
def test_packing_and_lengths_are_pytorchs_packing(name, packs, device):
    def call(library, model, x, state):
        if library is minifw and not packs:
            return model(x, state, lengths=minifw.tensor([2, 4], device=device))
        utils = library.nn.utils.rnn
        out, state = model(utils.pack_padded_sequence(x, [2, 4], model.batch_first, False), state)
        return utils.pad_packed_sequence(out, model.batch_first)[0], state

    check(name, device, call)


def test_dropout_acts_between_layers_only():
    model, x = nn.GRU(3, 5, 2, dropout=1.0), minifw.randn(4, 2, 3)
    (out, states), (other, other_states) = model(x), model(x + 1)
    assert out.all() and minifw.equal(out, other)
    assert not minifw.equal(states[0], other_states[0])


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM projected", "LSTMCell"])
def test_compiled_under_autocast(name, device):
    build, shapes = LAYERS[name]
    model = build(nn).to(device)
    options = {} if "Cell" in name else {"lengths": minifw.tensor([3, 4], device=device)}

    def step(model, x, *states, halves=True):
        with minifw.autocast(device, minifw.bfloat16, enabled=halves):
            outputs = flat(model(x, state_of(states), **options))
        loss = sum(y.float().sin().sum() for y in outputs)
        return *(y.detach() for y in outputs), *minifw.autograd.grad(loss, [*model.parameters()])

    compiled = minifw.compile(step, fullgraph=True)
    for _ in range(3):
        inputs = [minifw.randn(shape, device=device) for shape in shapes]
        found = compiled(model, *inputs)
        assert found[0].dtype is minifw.bfloat16
        assert max(map(relative_error, found, step(model, *inputs, halves=False))) < 0.03
        name, weight = next(model.named_parameters())
        setattr(model, name, nn.Parameter(-weight.detach()))


def test_ctc_loss_layer(device):
    def scenario(library, device):
        log_probs = make(library, normal(3, 2, 4), device).log_softmax(-1)
        problem = make(library, [[0, 2, 2], [3, 0, 0]], device), (3, 3), (3, 2)
        return [library.nn.CTCLoss(1, "none", True)(log_probs, *problem)]

    assert_same_as_torch(scenario, device)


def test_padding_and_packing(device):
    def scenario(library, device):
        utils = library.nn.utils.rnn
        parts = [make(library, normal(length, 2), device, True) for length in (2, 4, 1, 3)]
        packed = utils.pack_sequence(parts, enforce_sorted=False)
        padded, lengths = utils.pad_packed_sequence(packed, True, -1.0, total_length=5)
        left = utils.pad_sequence(parts, True, 7.0, "left")
        ordered = utils.pack_padded_sequence(left, library.tensor([4, 2, 2, 1]), batch_first=True)
        (padded.square().sum() + ordered.data.sin().sum()).backward()
        words = utils.pad_sequence(
            [make(library, ids, device) for ids in ([1, 2], [3])], False, -100
        )
        grads = [x.grad for x in parts]
        return *packed.to(library.float64), padded, lengths, left, *ordered, words, *grads

    assert_same_as_torch(scenario, device)


X = minifw.zeros(4, 2, 3)
REFUSALS = {
    "must end in input_size": (RuntimeError, lambda: nn.GRU(2, 5)(X)),
    "must be 3-d": (ValueError, lambda: nn.GRU(3, 5)(X[None])),
    r"must be \(1, 4, 5\)": (RuntimeError, lambda: nn.GRU(3, 5, 1, True, True)(X, X)),
    r"Pass \(h0, c0\)": (TypeError, lambda: nn.LSTM(3, 5)(X, minifw.zeros(2, 2, 5))),
    "a state is a tensor": (TypeError, lambda: nn.GRU(3, 5)(X, (X, X))),
    "one floating point dtype": (RuntimeError, lambda: nn.LSTM(3, 5)(X.double())),
    "only for an LSTM": (ValueError, lambda: nn.GRU(3, 5, proj_size=2)),
    "nonlinearity must be": (ValueError, lambda: nn.RNN(3, 5, nonlinearity="gelu")),
    "hidden_size must be": (ValueError, lambda: nn.LSTMCell(3, 0)),
    "num_layers must be": (ValueError, lambda: nn.LSTM(3, 5, 0)),
    "dropout must be": (ValueError, lambda: nn.LSTM(3, 5, 2, dropout=2)),
    "enforce_sorted=False": (RuntimeError, lambda: rnn.pack_padded_sequence(X, [1, 2])),
    "run from 0 to 2": (RuntimeError, lambda: rnn.pack_padded_sequence(X, [2, 0])),
    "run from 1 to 5": (RuntimeError, lambda: rnn.pack_padded_sequence(X, [5, 1])),
    "one length per sequence": (RuntimeError, lambda: rnn.pack_padded_sequence(X, [2, 1], True)),
    "total_length is 3": (
        ValueError,
        lambda: rnn.pad_packed_sequence(rnn.pack_sequence([X]), total_length=3),
    ),
    "only in their first size": (RuntimeError, lambda: rnn.pad_sequence([X, X[0]])),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    error, call = REFUSALS[message]
    with pytest.raises(error, match=message):
        call()
