"""Making the user's code wait for an update's outcome, but only if it looks at something that depends on it.

A scheduler and its optimizer are plain objects, with no hook for a read. So between two calls of the updater, each is
an instance of a subclass. It stays the same object, and gets its own class back when the outcome is known.
"""

import threading
import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

_WIRES: "weakref.WeakValueDictionary[int, Tripwire]" = weakref.WeakValueDictionary()
"""By the `id` of each object that is watched."""


class Tripwire:
    """Calls `on_use` before this thread uses an attribute of an object that it watches."""

    def __init__(self, objects: Iterable[object], on_use: Callable[[], object]) -> None:
        self._objects, self._on_use = list({id(each): each for each in objects}.values()), weakref.WeakMethod(on_use)
        self._thread: int | None = None
        self.muted = 0

    def arm(self) -> None:
        self._thread = threading.get_ident()
        for each in self._objects:
            _WIRES[id(each)] = self
            _set_class(each, _watched_class(_own_class(each)))

    def disarm(self) -> None:
        for each in self._objects:
            _set_class(each, _own_class(each))

    def trip(self) -> None:
        if self._thread == threading.get_ident() and not self.muted and (on_use := self._on_use()):
            on_use()


def can_watch(candidate: object) -> bool:
    """Not if making a subclass would run the user's code, which may keep a registry."""
    cls = type(candidate)
    return type(cls) in (type, ABCMeta) and getattr(cls.__init_subclass__, "__module__", None) in (None, "typing")


def _own_class(watched: object) -> type:
    return vars(type(watched)).get("_own_class", type(watched))


def _set_class(watched: object, cls: type) -> None:
    vars(object)["__class__"].__set__(watched, cls)  # Past the class's own `__setattr__`, and so past the wire.


@cache
def _watched_class(cls: Any) -> type:
    def trip(watched: object) -> None:
        if (wire := _WIRES.get(id(watched))) is not None:
            wire.trip()
        else:  # The updater is gone.
            _set_class(watched, cls)

    def read(watched: object, name: str) -> Any:
        if name == "__class__":
            return cls
        if name != "zero_grad":
            trip(watched)
        return cls.__getattribute__(watched, name)

    def write(watched: object, name: str, value: object) -> None:
        trip(watched)
        cls.__setattr__(watched, name, value)

    def reduce(watched: object, protocol: int) -> tuple[Any, ...]:
        """For a pickle that is made without a wait, as in another thread."""
        build, arguments, *rest = cls.__reduce_ex__(watched, protocol)
        return build, tuple(cls if each is subclass else each for each in arguments), *rest

    members = {"__slots__": (), "__module__": cls.__module__, "_own_class": cls}
    members |= {"__getattribute__": read, "__setattr__": write, "__reduce_ex__": reduce}
    if hasattr(cls, "zero_grad"):  # Many loops still have this call. It reads the groups, but not for their rates.
        members["zero_grad"] = _muted(cls.zero_grad)
    subclass = type(cls)(cls.__name__, (cls,), members)
    return subclass


def _muted(method: Callable[..., object]) -> Callable[..., object]:
    @wraps(method)
    def call(watched: object, *args: Any, **kwargs: Any) -> object:
        if (wire := _WIRES.get(id(watched))) is None:
            return method(watched, *args, **kwargs)
        wire.muted += 1
        try:
            return method(watched, *args, **kwargs)
        finally:
            wire.muted -= 1

    return call
