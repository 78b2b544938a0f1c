"""The update in two passes over memory: the gradients' norms, and then the whole step."""
