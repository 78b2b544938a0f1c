"""The self-test. It uses the library through its public names alone, and only `__main__` imports it."""
