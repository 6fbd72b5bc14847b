"""What each op means, one file per family: shape rule, reference or definition, and gradient."""
