"""Stopping at a cluster's request."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from updaters import Updater


@contextmanager
def stopping_on_sigterm(updater: Updater) -> Iterator[None]:
    """In this block, a SIGTERM to any rank makes `should_stop` true. Python has no handlers for other threads."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: updater.request_stop())
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
