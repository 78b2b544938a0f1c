"""Holding signals while the state of a run is half changed."""

import _signal  # type: ignore[import-not-found]  # The `signal` module's enums would cost more than a tiny step.
import ctypes
import os
import threading
from collections.abc import Callable

# Those with which a user, a terminal or a cluster's scheduler asks a program to save or to stop.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_NUMBERS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_Action = ctypes.c_long * 32  # Room for any system's `struct sigaction`.

Handler = Callable[[int, object], object]


class hold_signals:  # Named like `torch.no_grad`.
    """Python's handlers of these signals run when the outermost block ends. A second signal goes through at once."""

    _active = False

    def __enter__(self) -> None:
        self._handlers: dict[int, Handler] = {}
        self._held: list[int] = []
        self._arrived: set[int] = set()
        self._holding = True
        self._outermost = not hold_signals._active and threading.get_ident() == threading.main_thread().ident
        if self._outermost:
            for number in _NUMBERS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_handler(number, self._hold)
            hold_signals._active = True

    def __exit__(self, *_: object) -> None:
        if self._outermost:
            hold_signals._active = False
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) == self._hold:  # Or the user's code has installed another.
                    _set_handler(number, handler)
            self._holding = False
            self._deliver(self._held)

    def _hold(self, number: int, frame: object) -> None:
        if number in self._arrived or not self._holding:  # The user may have put this handler back later.
            self._held = [each for each in self._held if each != number]
            self._handlers[number](number, frame)
        else:
            self._arrived.add(number)
            self._held, self._frame = [*self._held, number], frame

    def _deliver(self, numbers: list[int]) -> None:
        """Each handler runs, even if an earlier one raises."""
        if numbers:
            try:
                self._handlers[numbers[0]](numbers[0], self._frame)
            finally:
                self._deliver(numbers[1:])


def _set_handler(number: int, handler: Handler) -> None:
    """Python would also replace the handler in C, which may be that of `faulthandler` or of another library."""
    action = _Action()
    if _sigaction:
        _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        if _sigaction:
            _sigaction(number, action, None)
