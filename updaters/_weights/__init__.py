"""Which tensors are trained, and where their precise values are."""
