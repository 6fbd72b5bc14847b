"""The layers, at the same paths as in PyTorch."""
