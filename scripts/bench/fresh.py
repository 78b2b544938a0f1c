"""Calling a function in a new Python process."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

T = TypeVar("T")


def in_fresh_process(function: Callable[[], T], **environment: str) -> T:
    """The process imports only what the function needs. If it fails, its traceback goes to standard error."""
    with TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps(function))
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
        subprocess.run([sys.executable, "-m", __name__, message], env=variables, check=True)
        return pickle.loads(message.read_bytes())


if __name__ == "__main__":
    message = Path(sys.argv[1])
    message.write_bytes(pickle.dumps(pickle.loads(message.read_bytes())()))
