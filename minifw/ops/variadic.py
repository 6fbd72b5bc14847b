"""For ops with any number of inputs, which a gradient rule cannot ask for one by one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from minifw.core.op import Op, Rule
from minifw.core.tape import Edge, Record, Saved
from minifw.core.tensor_base import TensorBase


class _RuleOfRest(Rule):
    def __call__(self, values: Mapping[Any, Any]) -> Any:
        positions = itertools.takewhile(values.__contains__, itertools.count())
        return super().__call__({**values, "rest": [values[each] for each in positions]})


class Variadic(Op):
    """`gradients` may ask for `rest`: the inputs after those that `infer` names. All are saved."""

    def __init__(self) -> None:
        super().__init__()
        assert self.gradients is not None
        self.joint_rule = _RuleOfRest(self.gradients)

    def extend_tape(
        self,
        edges: Sequence[Edge | None],
        layouts: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        settings: Mapping[str, Any],
    ) -> Record | None:
        record = super().extend_tape(edges, layouts, inputs, outputs, settings)
        assert record is not None and record.saved is not None
        for position, value in enumerate(inputs[len(self.inputs) :]):
            record.saved[position] = Saved(value) if isinstance(value, TensorBase) else value
        return record
