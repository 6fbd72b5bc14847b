"""Ready-made models, written in plain layers."""

from minifw.models._gpt import GPT

__all__ = ["GPT"]
