"""Training steps timed under minifw and PyTorch. Run `python -m benchmarks.run`."""
