"""Telling the user what is wrong with a run: the report, per-parameter figures and warnings."""
