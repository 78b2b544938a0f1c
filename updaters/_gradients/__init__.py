"""From losses to the gradients of one update: the window, the norm, transforms and clipping."""
