"""Mixed precision."""

from minifw.core.modes import autocast

__all__ = ["autocast"]
