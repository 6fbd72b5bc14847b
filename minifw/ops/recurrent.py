"""One direction of one recurrent layer: the inputs' product, then the recurrence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from minifw.core import dtypes
from minifw.core.modes import autocast_down
from minifw.ops.cells import GATES
from minifw.ops.checks import check_floating
from minifw.ops.creation import arange
from minifw.ops.dropout import packed
from minifw.ops.lengths import Lengths, as_lengths
from minifw.ops.linear import linear
from minifw.ops.recurrence import RECURRENCE

if TYPE_CHECKING:
    from minifw._tensor import Tensor


class Weights(NamedTuple):
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # an LSTM's projection of its output
    peephole: Tensor | None = None


def _check(op: str, cell: str, x: Tensor, h0: Tensor, c0: Any, weights: Weights) -> None:
    if x.ndim != 3 or weights.w_hh.ndim != 2:
        raise RuntimeError(
            f"{op}: x must be (time, batch, features) and w_hh a matrix, but they have shapes "
            f"{tuple(x.shape)} and {tuple(weights.w_hh.shape)}."
        )
    (_, batch, features), width = x.shape, weights.w_hh.shape[1]
    size = width if weights.w_hr is None else weights.w_hr.shape[-1]
    rows = GATES[cell] * size
    shapes = (rows, features), (rows, width), (rows,), (rows,), (width, size), (3, size)
    expected = [*zip(Weights._fields, weights, shapes, strict=True)]
    for name, given, shape in [*expected, ("h0", h0, (batch, width)), ("c0", c0, (batch, size))]:
        if given is not None and given.shape != shape:
            raise RuntimeError(
                f"{op}: {name} has shape {tuple(given.shape)}, but must be {shape} for x "
                f"{tuple(x.shape)}, which is (time, batch, features), and a state of {size}. "
                f"Weights are ({GATES[cell]} * state, inputs)."
            )


def _of_one_type(op: str, *tensors: Any) -> list[Any]:
    cast = [autocast_down(x) for x in tensors]
    found = {x.dtype for x in cast if x is not None}
    if len(found) > 1:
        raise RuntimeError(
            f"{op}: the input, the state and the weights must have one floating point dtype, but "
            f"got {', '.join(sorted(map(str, found)))}. Cast with .to(dtype)."
        )
    return cast


def run_layer(
    op: str,
    cell: str,
    x: Tensor,
    h0: Tensor,
    c0: Tensor | None,
    weights: Weights,
    lengths: Lengths | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor, Any]:
    """The outputs, and the last h and c. c keeps the dtype of `c0`, also under autocast."""
    check_floating(op, x=x, h0=h0, c0=c0, **weights._asdict())
    _check(op, cell, x, h0, c0, weights)
    w_ih, w_hh, b_ih, b_hh, w_hr, peephole = weights
    if cell != "gru" and b_hh is not None:  # only the GRU tells its two biases apart
        b_ih, b_hh = b_hh if b_ih is None else b_ih + b_hh, None
    x, h0, w_ih, w_hh, b_ih, b_hh, w_hr = _of_one_type(op, x, h0, w_ih, w_hh, b_ih, b_hh, w_hr)
    steps, batch, _ = x.shape
    counts = None if lengths is None else as_lengths(op, "lengths", lengths, batch, x)
    a = linear(x, w_ih, b_ih)
    if steps == 0:
        return a[..., : h0.shape[1]], h0.clone(), None if c0 is None else c0.clone()

    h = h0
    if w_hr is not None:
        # The recurrence runs on unprojected states. h0 has none, so it enters with the first input.
        first = (steps if counts is None else counts) - 1 if reverse else 0
        is_first = arange(steps, device=x.device).unsqueeze(1) == first
        a = a + linear(h0, w_hh).where(is_first.unsqueeze(2), 0)
        h, w_hh = h0.new_zeros(batch, w_hr.shape[1]), w_hh @ w_hr
    wide = dtypes.widened(a.dtype)
    c, peephole = (None if each is None else each.to(wide) for each in (c0, peephole))
    operands = packed(a, h, c, w_hh, b_hh, peephole, counts)
    out, h, c, *_ = RECURRENCE.all_outputs(*operands, cell=cell, reverse=bool(reverse))
    if w_hr is not None:
        out, h = linear(out, w_hr), linear(h, w_hr)
        h = h if counts is None else h.where((counts > 0).unsqueeze(1), h0)
    return out, h, None if c0 is None else c.to(c0.dtype)


def fused_gru(
    x: Tensor,
    h0: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    lengths: Lengths | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """A GRU over x (time, batch, features), with gates r, z, n: the outputs and the last state.

    Past its length a sequence keeps its state and outputs 0. `reverse` starts at each one's end.
    """
    weights = Weights(w_ih, w_hh, b_ih, b_hh)
    return run_layer("fused_gru", "gru", x, h0, None, weights, lengths, reverse)[:2]


def fused_lstm(
    x: Tensor,
    state: tuple[Tensor, Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    lengths: Lengths | None = None,
    reverse: bool = False,
    peephole: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Like `fused_gru`, with gates i, f, g, o and the state (h, c).

    The three rows of `peephole` add the old c to i and to f, and the new c to o.
    """
    weights = Weights(w_ih, w_hh, b_ih, b_hh, peephole=peephole)
    h0, c0 = state_pair("fused_lstm", state)
    out, h, c = run_layer("fused_lstm", "lstm", x, h0, c0, weights, lengths, reverse)
    return out, (h, c)


def state_pair(op: str, state: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(state, tuple | list) or len(state) != 2 or state[1] is None:
        raise TypeError(f"{op}: an LSTM's state is a pair of tensors. Pass (h0, c0).")
    return state[0], state[1]
