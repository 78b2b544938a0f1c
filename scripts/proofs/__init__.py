"""The experiments of `prove.py`."""
