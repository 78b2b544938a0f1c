"""Changing the weights and the optimizer state, with one small class for each way to do it."""
