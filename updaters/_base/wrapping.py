"""Standing between the user and a method of one of their objects."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

Around = Callable[[Any, "partial[Any]"], Any]
"""Gets the owner and the user's call, which it may make or refuse."""


class WrappedMethod:
    """An attribute that hides a method. It keeps neither the object nor its owner alive, and its copy is the method."""

    def __init__(self, instance: object, name: str, owner: object, around: Around) -> None:
        self._instance, self._name, self.owner, self._around = weakref.ref(instance), name, weakref.ref(owner), around

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._instance()), self._name), self._instance())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        instance, owner = self._instance(), self.owner()
        call = partial(getattr(type(instance), self._name), instance, *args, **kwargs)
        return call() if owner is None else self._around(owner, call)


def wrap(instance: object, name: str, owner: object, around: Around) -> None:
    """A method that the user has replaced is left alone."""
    if not is_replaced(instance, name):
        vars(instance)[name] = WrappedMethod(instance, name, owner, around)


def unwrap_all(instance: object, owner: object) -> None:
    for name, value in list(vars(instance).items()):
        if isinstance(value, WrappedMethod) and value.owner() is owner:
            del vars(instance)[name]


def is_replaced(instance: object, name: str) -> bool:
    """Whether the user has put another function in the method's place."""
    value = vars(instance).get(name)
    is_copy = isinstance(value, partial) and value.func is getattr(type(instance), name, None) and not value.keywords
    return not (value is None or is_copy or isinstance(value, WrappedMethod))


def own_method(instance: object, name: str) -> Callable[..., Any]:
    """The method as it is without our wrapper."""
    if isinstance(vars(instance).get(name), WrappedMethod):
        return getattr(type(instance), name).__get__(instance)
    return getattr(instance, name)
