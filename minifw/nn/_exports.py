"""Gathers the families' exports."""

from typing import Any

from minifw.nn import (
    _exports_attention,
    _exports_convolution,
    _exports_rows,
    _exports_sequence,
    _exports_spectral,
)

_FAMILIES: Any = (
    _exports_attention,
    _exports_convolution,
    _exports_rows,
    _exports_sequence,
    _exports_spectral,
)
FUNCTIONS = {each.__name__: each for family in _FAMILIES for each in family.FUNCTIONS}
LAYERS = {each.__name__: each for family in _FAMILIES for each in family.LAYERS}
