"""Recurrences, against their formulas run on one sequence at a time, and the alignment losses."""

import torch
from torch.nn import functional as F

import minifw
from tests.ops.table.entry import FLOATS, Entry, Input, Sample, exactly, refuses, t


def recur(step, x, states, w_ih, w_hh, b_ih, b_hh, lengths, reverse):
    """The outputs and the last states, computed in float64."""
    steps, batch, _ = x.shape
    first = [state.double() for state in states]
    weights = [None if each is None else each.double() for each in (w_ih, b_ih, w_hh, b_hh)]
    a = F.linear(x.double(), *weights[:2])
    out, last = a[..., : w_hh.shape[1]] * 0, [state.clone() for state in first]
    for sample in range(batch):
        state = [each[sample] for each in first]
        for time in range(steps if lengths is None else lengths[sample])[:: -1 if reverse else 1]:
            state = step(a[time, sample], F.linear(state[0], *weights[2:]), *state)
            out[time, sample] = state[0]
        for whole, own in zip(last, state, strict=True):
            whole[sample] = own
    return out.to(x.dtype), *(y.to(given.dtype) for y, given in zip(last, states, strict=True))


def gru(x, h0, w_ih, w_hh, b_ih=None, b_hh=None, lengths=None, reverse=False):
    def step(a, b, h):
        (a_r, a_z, a_n), (b_r, b_z, b_n) = a.chunk(3), b.chunk(3)
        r, z = (a_r + b_r).sigmoid(), (a_z + b_z).sigmoid()
        return [(1 - z) * (a_n + r * b_n).tanh() + z * h]

    return recur(step, x, [h0], w_ih, w_hh, b_ih, b_hh, lengths, reverse)


def lstm(x, state, w_ih, w_hh, b_ih=None, b_hh=None, lengths=None, reverse=False, peephole=None):
    to_i, to_f, to_o = (0, 0, 0) if peephole is None else peephole.double()

    def step(a, b, h, c):
        i, f, g, o = (a + b).chunk(4)
        c = (f + to_f * c).sigmoid() * c + (i + to_i * c).sigmoid() * g.tanh()
        return [(o + to_o * c).sigmoid() * c.tanh(), c]

    return recur(step, x, state, w_ih, w_hh, b_ih, b_hh, lengths, reverse)


def flat_lstm(*args, **kwargs):
    out, state = minifw.nn.functional.fused_lstm(*args, **kwargs)
    return out, *state


def small(*shape):
    return t(*shape, low=-0.5, high=0.5)


def layer(gates, steps=4, batch=3, features=2, size=5):
    """x, the state, both weights and both biases."""
    state = (small(batch, size),) * 2 if gates == 4 else small(batch, size)
    rows = gates * size
    weights = small(rows, features), small(rows, size), small(rows), small(rows)
    return small(steps, batch, features), state, *weights


def whole(*numbers, dtype="int64"):
    return exactly(list(numbers), dtype)


def recurrent_samples(gates):
    return [
        Sample(*layer(gates)),
        Sample(*layer(gates), whole(2, 4, 0), True),
        Sample(*layer(gates, batch=2, size=8)[:4], lengths=[4, 1]),
        Sample(*layer(gates, 1, 1, 1, 1)[:4], None, small(gates), reverse=True),
        Sample(*layer(gates, steps=2, batch=9, size=15), only=["float32"]),  # two blocks
    ]


def recurrent_refusals(gates):
    x, state, w_ih, w_hh, *biases = given = layer(gates)
    return [
        refuses(error, match, *args, own=True)
        for error, match, *args in [
            (RuntimeError, r"x must be \(time, batch", t(4, 2), state, w_ih, w_hh),
            (RuntimeError, "w_ih has shape", x, state, t(2, gates * 5), w_hh),
            (RuntimeError, "h0 has shape", t(3, 4, 2), state, w_ih, w_hh),
            (RuntimeError, "one floating", t(4, 3, 2, dtype="float64"), state, w_ih, w_hh, *biases),
            (RuntimeError, "one length for each", *given, whole(1, 2)),
            (RuntimeError, "lengths must be integers", *given, t(3)),
            (IndexError, "length is 5, .* 0 to the 4 time steps", *given, whole(1, 5, 2)),
            (IndexError, "length is -1", *given, [1, -1, 2]),
        ]
    ]


def ctc(logits, *args, **kwargs):
    """From logits, since PyTorch's gradient of log_probs is only right through a log softmax."""
    if not isinstance(logits, torch.Tensor):
        return minifw.nn.functional.ctc_loss(logits.log_softmax(-1), *args, **kwargs)
    return F.ctc_loss(logits.double().log_softmax(-1), *args, **kwargs).to(logits.dtype)


def rnnt(logits, targets, frames, labels, blank=0, reduction="mean", fastemit_lambda=0.0):
    losses = []
    for scores, target, steps, length in zip(
        logits.double().log_softmax(-1), targets, map(int, frames), map(int, labels), strict=True
    ):
        boosted = scores + fastemit_lambda * (scores - scores.detach())
        alpha = {(0, 0): 0}
        for time, place in [(i, j) for i in range(steps) for j in range(length + 1)][1:]:
            ways = [alpha[time - 1, place] + scores[time - 1, place, blank]] if time else []
            if place:
                ways.append(alpha[time, place - 1] + boosted[time, place - 1, target[place - 1]])
            alpha[time, place] = torch.stack(ways).logsumexp(0)
        losses.append(-alpha[steps - 1, length] - scores[steps - 1, length, blank])
    losses = torch.stack(losses)
    return (losses if reduction == "none" else getattr(losses, reduction)()).to(logits.dtype)


def once(*args, **kwargs):
    """The losses have no second derivative. tests/kernels/test_sequences.py checks the first."""
    return Sample(*args, smooth=False, **kwargs)


TARGETS = whole([1, 1, 2], [3, 2, -1], [9, 9, 9])  # padding may hold anything
CTC = t(7, 3, 4), TARGETS, (7, 4, 2), (3, 2, 0)
RNNT = t(3, 5, 4, 6), TARGETS, (5, 2, 1), (3, 2, 0)
WIDE = ["float32", "float64"]


def alignment_refusals(scores):
    return [
        refuses(error, match, *args, own=True)
        for error, match, *args in [
            (IndexError, "hold 9, but the classes", scores, TARGETS, (2, 2, 2), (1, 1, 1)),
            (IndexError, "hold -1, but the classes", scores, TARGETS, (2, 2, 2), (1, 3, 0)),
            (IndexError, "hold the blank, 2. Pass", scores, TARGETS, (2, 2, 2), (1, 2, 0), 2),
            (IndexError, "input length is 8", scores, TARGETS, (2, 8, 2), (1, 1, 0)),
            (IndexError, "target length is 4, .* 3 labels", scores, TARGETS, (2, 2, 2), (4, 1, 0)),
            (RuntimeError, "one length for each", scores, TARGETS, (2, 2), (1, 1, 0)),
            (RuntimeError, "targets must be integers", scores, t(3, 3), (2, 2, 2), (1, 1, 0)),
            (RuntimeError, "blank must be", scores, TARGETS, (2, 2, 2), (1, 1, 0), 6),
            (ValueError, "reduction must be", scores, TARGETS, (2, 2, 2), (1, 1, 0), 0, "all"),
        ]
    ]


ENTRIES = [
    Entry("F.fused_gru", recurrent_samples(3), FLOATS, recurrent_refusals(3), oracle=gru),
    Entry(
        "F.fused_lstm",
        [*recurrent_samples(4), Sample(*layer(4), whole(3, 1, 4), peephole=small(3, 5))],
        FLOATS,
        [
            *recurrent_refusals(4),
            refuses(TypeError, r"Pass \(h0, c0\)", *layer(3), own=True),
            refuses(RuntimeError, "peephole has shape", *layer(4), peephole=t(5), own=True),
        ],
        call=flat_lstm,
        oracle=lstm,
    ),
    Entry(
        "F.ctc_loss",
        [
            once(*CTC),
            once(*CTC[:2], whole(7, 4, 0), whole(3, 2, 0, dtype="int32"), reduction="none"),
            once(t(7, 3, 4), whole(0, 0, 1, 2, 1), (7, 4, 2), (3, 2, 0), 3, "sum"),
            once(t(3, 2, 4), whole(1, 2, 1, 2, 1, 3), whole(3, 3), whole(5, 1), zero_infinity=True),
            once(*CTC[:2], (3, 4, 2), (3, 2, 0), reduction="none", zero_infinity=True),
            once(*CTC[:2], (3, 4, 2), (3, 2, 0), reduction="none", only=WIDE),  # inf, and NaN
            once(t(5, 4), whole(2, 2, 1), exactly(5, "int64"), exactly(3, "int64"), 0, "none"),
            once(t(5, 2, 4), Input((2, 0), "int64"), (5, 3), (0, 0)),
        ],
        FLOATS,
        [
            *alignment_refusals(CTC[0]),
            refuses(IndexError, "length is -1", CTC[0], whole(1, 2), CTC[2], (3, -1, 0), own=True),
            refuses(RuntimeError, "add up to 5", CTC[0], whole(1, 2), *CTC[2:]),
            refuses(RuntimeError, r"must be \(3, longest\)", CTC[0], whole([1, 2, 3]), *CTC[2:]),
        ],
        call=ctc,
    ),
    Entry(
        "F.rnnt_loss",
        [
            once(*RNNT),
            once(*RNNT[:2], whole(5, 2, 1), whole(3, 2, 0, dtype="int32"), -1, "none", 0.25),
            once(t(2, 3, 1, 6), Input((2, 0), "int64"), (3, 2), (0, 0), reduction="sum"),
            once(t(1, 2, 3, 37), whole([36, 5]), (2,), (2,), only=["float32"]),
        ],
        FLOATS,
        [
            *alignment_refusals(RNNT[0]),
            refuses(RuntimeError, "before the first label", t(3, 5, 3, 6), *RNNT[1:], own=True),
            refuses(ValueError, "fastemit_lambda", *RNNT, fastemit_lambda=-1, own=True),
        ],
        oracle=rnnt,
    ),
]
