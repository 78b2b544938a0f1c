"""Small tools that every part uses: scalars, tensors, checks, warnings and contexts."""
