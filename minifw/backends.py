"""Switches that choose how ops run."""

from minifw.core.state import strided

__all__ = ["strided"]
