"""PyTorch's older place for `minifw.mps`."""

from minifw.mps import is_available

__all__ = ["is_available", "is_built"]

is_built = is_available
