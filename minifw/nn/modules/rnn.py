"""Recurrent layers, and their single steps."""

from __future__ import annotations

import warnings
from typing import Any

from minifw._tensor import Tensor
from minifw.core import dtypes
from minifw.core.device import DeviceLike
from minifw.nn import functional as F
from minifw.nn import init
from minifw.nn.modules.module import Module
from minifw.nn.parameter import Parameter
from minifw.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from minifw.ops.cells import GATES
from minifw.ops.creation import empty
from minifw.ops.joining import cat, stack
from minifw.ops.lengths import Lengths, as_lengths
from minifw.ops.recurrent import Weights, run_layer, state_pair

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")  # as in `Weights`


class _Recurrent(Module):
    """What layers and cells share: sets of weights, told apart by a suffix, and states."""

    _cell: str
    _defaults: tuple[tuple[str, Any], ...] = (("bias", True),)  # `repr` leaves these out
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        if hidden_size <= 0:
            raise ValueError(f"{self._name}: hidden_size must be positive, not {hidden_size}.")

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _add_weights(self, suffix: str, input_size: int, **options: Any) -> None:
        rows, width = GATES[self._cell] * self.hidden_size, self.proj_size or self.hidden_size
        bias = (rows,) if self.bias else None
        projection = (width, self.hidden_size) if self.proj_size else None
        shapes = (rows, input_size), (rows, width), bias, bias, projection
        for name, shape in zip(WEIGHT_NAMES, shapes, strict=True):
            if shape is not None:
                self.register_parameter(name + suffix, Parameter(empty(shape, **options)))

    def _weights(self, suffix: str) -> Weights:
        found: Any = [getattr(self, name + suffix, None) for name in WEIGHT_NAMES]
        return Weights(*found)

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, input: Tensor, batched_ndim: int) -> None:
        if input.ndim not in (batched_ndim - 1, batched_ndim):
            raise ValueError(
                f"{self._name}: the input must be {batched_ndim}-d, or {batched_ndim - 1}-d "
                f"without a batch, but has shape {tuple(input.shape)}."
            )
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"{self._name}: the input {tuple(input.shape)} must end in input_size, "
                f"which is {self.input_size}."
            )

    def _states(self, hx: Any, input: Tensor, *leading: int) -> list[Tensor]:
        """h, and for an LSTM c: those given, or zeros."""
        shapes = [(*leading, self.proj_size or self.hidden_size)]
        shapes += [(*leading, self.hidden_size)] if self._cell == "lstm" else []
        if hx is None:
            return [input.new_zeros(shape) for shape in shapes]
        states = list(state_pair(self._name, hx)) if self._cell == "lstm" else [hx]
        if not all(isinstance(state, Tensor) for state in states):
            raise TypeError(f"{self._name}: a state is a tensor, or for an LSTM a pair of them.")
        for name, state, shape in zip("hc", states, shapes, strict=False):
            if state.shape != shape:
                raise RuntimeError(
                    f"{self._name}: the state {name} has shape {tuple(state.shape)}, but must be "
                    f"{shape} for this input. batch_first does not apply to states."
                )
        return states

    def _run(self, suffix: str, x: Tensor, states: list[Any], **options: Any) -> list[Tensor]:
        """The outputs, then the last states."""
        h, c, *_ = *states, None
        results = run_layer(self._name, self._cell, x, h, c, self._weights(suffix), **options)
        return [each for each in results if each is not None]

    def _as_state(self, states: list[Tensor]) -> Any:
        return tuple(states) if self._cell == "lstm" else states[0]

    def extra_repr(self) -> str:
        settings = [(name, getattr(self, name), usual) for name, usual in self._defaults]
        changed = [f"{name}={value}" for name, value, usual in settings if value != usual]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def _plain_cell(layer: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{layer}: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
    return nonlinearity


class _Layers(_Recurrent):
    _defaults = (
        ("proj_size", 0),
        ("num_layers", 1),
        ("bias", True),
        ("batch_first", False),
        ("dropout", 0),
        ("bidirectional", False),
    )

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if num_layers <= 0:
            raise ValueError(f"{self._name}: num_layers must be positive, not {num_layers}.")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{self._name}: dropout must be between 0 and 1, not {dropout}.")
        if proj_size and not (self._cell == "lstm" and 0 < proj_size < hidden_size):
            raise ValueError(
                f"{self._name}: proj_size is {proj_size}, but is only for an LSTM, and must be "
                f"between 0 and hidden_size, which is {hidden_size}."
            )
        if dropout and num_layers == 1:
            message = f"{self._name}: dropout acts between layers, so with one it does nothing."
            warnings.warn(message, stacklevel=2)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            width = (1 + bidirectional) * (proj_size or hidden_size) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, width, device=device, dtype=dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        suffixes = [each for layer in range(self.num_layers) for each in self._suffixes(layer)]
        return [[x for x in self._weights(suffix) if x is not None] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""

    def forward(self, input: Any, hx: Any = None, *, lengths: Lengths | None = None) -> Any:
        """The last layer's outputs, and the last states of all layers and directions.

        `lengths` does for a padded batch what packing would, and can be compiled.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError(f"{self._name}: a PackedSequence has its lengths. Pass no others.")
            return self._forward_packed(input, hx)
        self._check_input(input, 3)
        if input.ndim == 2:
            given = self._states(hx, input, self.num_layers * (1 + self.bidirectional))
            hx = self._as_state([x.unsqueeze(1) for x in given])
            out, states = self._forward_padded(input.unsqueeze(1), hx, lengths)
            return out.squeeze(1), self._as_state([x.squeeze(1) for x in states])
        x = input.transpose(0, 1) if self.batch_first else input
        out, states = self._forward_padded(x, hx, lengths)
        return out.transpose(0, 1) if self.batch_first else out, self._as_state(states)

    def _forward_packed(self, input: PackedSequence, hx: Any) -> Any:
        x, lengths = pad_packed_sequence(input)
        self._check_input(x, 3)
        out, states = self._forward_padded(x, hx, lengths)
        if input.sorted_indices is not None:
            out = out.index_select(1, input.sorted_indices)
        data = pack_padded_sequence(out, sorted(lengths.tolist(), reverse=True)).data
        return input._replace(data=data), self._as_state(states)

    def _forward_padded(self, x: Tensor, hx: Any, lengths: Any) -> tuple[Tensor, list[Tensor]]:
        batch = x.shape[1]
        given = self._states(hx, x, self.num_layers * (1 + self.bidirectional), batch)
        first = zip(*(state.unbind() for state in given), strict=True)
        if lengths is not None:
            lengths = as_lengths(self._name, "lengths", lengths, batch, x)
        last = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            results = [
                self._run(suffix, x, list(next(first)), lengths=lengths, reverse=direction == 1)
                for direction, suffix in enumerate(self._suffixes(layer))
            ]
            x = cat([out for out, *_ in results], 2) if self.bidirectional else results[0][0]
            last += [states for _, *states in results]
        return x, [stack(states) for states in zip(*last, strict=True)]


class RNN(_Layers):
    """Layers of h = nonlinearity(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `LSTM`'s, from `bias` on."""
        self._cell = self.nonlinearity = _plain_cell("RNN", nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(_Layers):
    """Layers of `functional.fused_gru`."""

    _cell = "gru"


class LSTM(_Layers):
    """Layers of `functional.fused_lstm`. With `proj_size`, each h is projected to that size."""

    _cell = "lstm"


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The state after one step."""
        self._check_input(input, 2)
        states = self._states(hx, input, *input.shape[:-1])
        if input.ndim == 2:
            return self._as_state(self._run("", input[None], states)[1:])
        _, *last = self._run("", input[None, None], [x[None] for x in states])
        return self._as_state([x[0] for x in last])


class RNNCell(_Cell):
    _defaults = (("bias", True), ("nonlinearity", "tanh"))

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self._cell = self.nonlinearity = _plain_cell("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    _cell = "gru"


class LSTMCell(_Cell):
    _cell = "lstm"
