"""float32 master weights for half-precision parameters."""
