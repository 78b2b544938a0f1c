"""Saving a run, and loading all of it or none. docs/checkpoints.md has the formats."""
