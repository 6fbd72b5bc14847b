"""What this family adds to `nn` and `nn.functional`."""

FUNCTIONS: list[object] = []
LAYERS: list[object] = []
