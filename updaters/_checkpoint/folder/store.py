"""How ranks hear from each other without a collective: through torch.distributed's store.

A collective that one rank makes alone would be paired with whatever the others make next. So would one from a thread.
"""

import json
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ..._base.checks import some_of
from ..._base.warnings import warn
from ..transaction import Damaged

PATIENCE = 30.0
"""The seconds after which a rank says whom it waits for."""
_ERRORS = {each.__name__: each for each in (FileNotFoundError, OSError, Damaged, ValueError, TypeError, Exception)}

Failure = tuple[str, str]
"""An error on its way to another rank: the name of its class, and its message."""


def failure_of(error: Exception, position: int) -> Failure:
    kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
    return kind, f"{error} (on rank {position})"


def error_of(failure: Failure) -> Exception:
    kind, message = failure
    return RuntimeError(message) if kind == "Exception" else _ERRORS[kind](message)


def wait_for_all(group: "dist.ProcessGroup", action: str) -> None:
    """Return once all the group's ranks have made this call. One may be as late as the group's timeout allows.

    The first rank announces a meeting, the others sign up for it, and it lets each go. All names are new, since a
    store can outlive a job that is restarted.
    """
    store = dist.PrefixStore("updaters", dist.distributed_c10d._get_process_group_store(group))
    first, *others = dist.get_process_group_ranks(group)
    rank, name, meeting = dist.get_rank(), uuid.uuid4().hex, ""

    def all_have_signed() -> bool:
        return store.check([f"{name}/{other}" for other in others])

    def may_go() -> bool:
        nonlocal meeting
        announced = store.get("meeting").decode() if store.check(["meeting"]) else ""
        if announced not in ("", meeting):
            store.set(f"{announced}/{rank}", name)
            meeting = announced
        return store.check([f"go/{name}"])

    def waiting() -> str:
        late = [str(x) for x in others if not store.check([f"{meeting}/{x}"])] if meeting else []
        return (
            f"{action}() on rank {rank} waits for rank {some_of(late or [str(first)], 8)}, which has not called it. "
            "Every rank must, after the same update, so remove any `if rank == 0` around it. A signal's handler "
            "should call request_stop() instead."
        )

    is_done, limit = all_have_signed if rank == first else may_go, timeout_of(group)
    if rank == first:
        store.set("meeting", meeting := name)
    try:
        if not _poll(is_done, min(PATIENCE, limit / 2)):
            warn(f"{waiting()} If that rank is only late, all is well.")
            if not _poll(is_done, limit):
                raise RuntimeError(waiting())
        if rank == first:
            for signature in [store.get(f"{name}/{other}") for other in others]:
                store.set(f"go/{signature.decode()}", "")
    finally:
        if rank == first:
            store.set("meeting", "")
        else:
            store.delete_key(f"go/{name}")
            store.delete_key(f"{meeting}/{rank}")


def timeout_of(group: Any) -> float:
    """In seconds. Not every backend tells its own."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()
    return dist.default_pg_timeout.total_seconds()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


class Mailbox:
    """Carries plain values between the first rank and each of the others. One rank alone needs no `store`."""

    def __init__(self, store: Any, token: str, position: int, count: int, timeout: float) -> None:
        self._store, self._position, self._count = store, position, count
        self._token, self._round, self._timeout = token, 0, timeout

    def ask_first(self, work: Callable[[], Any], decide: Callable[[Iterator[Any]], list[Any]]) -> Any:
        """The first rank gives `decide` each rank's result of `work()`, and each rank gets its item of the answer.

        If either raises on any rank, this raises on all.
        """
        self._round += 1
        return self._ask(work) if self._position else self._answer(work, decide)

    def _ask(self, work: Callable[[], Any]) -> Any:
        try:
            result = work()
        except Exception as error:
            self._send("from", self._position, None, failure_of(error, self._position))
            with suppress(Exception):
                _opened(self._receive("to", self._position, patience=2))
            raise
        self._send("from", self._position, result)
        return _opened(self._receive("to", self._position, patience=2))

    def _answer(self, work: Callable[[], Any], decide: Callable[[Iterator[Any]], list[Any]]) -> Any:
        others, letters = range(1, self._count), list[bytes]()

        def results(mine: Any) -> Iterator[Any]:
            yield mine
            yield from map(_opened, letters)

        try:
            try:
                mine = work()
            finally:  # Nobody may still be writing when a failure is cleared away.
                letters += (self._receive("from", position) for position in others)
            answers, failure = decide(results(mine)), None
            return answers[0]
        except BaseException as error:
            answers = [None] * self._count
            failure = failure_of(error if isinstance(error, Exception) else RuntimeError(repr(error)), 0)
            raise
        finally:
            for position in others:
                self._send("to", position, answers[position], failure)
            for position in others[: len(letters)]:  # The store may end with this process.
                _poll(lambda: not self._store.check([self._key("to", position)]), PATIENCE)  # noqa: B023

    def _key(self, way: str, position: int) -> str:
        return f"updaters/{self._token}/{self._round}/{way}/{position}"

    def _send(self, way: str, position: int, value: Any, failure: Failure | None = None) -> None:
        self._store.set(self._key(way, position), zlib.compress(json.dumps([value, failure]).encode(), 1))

    def _receive(self, way: str, position: int, patience: int = 1) -> bytes:
        key, start = self._key(way, position), time.monotonic()

        def is_over() -> bool:
            return self._store.check([key]) or (_has_crashed() and time.monotonic() - start > PATIENCE)

        _poll(is_over, patience * self._timeout)
        if not self._store.check([key]):
            silent, seconds = position if way == "from" else 0, time.monotonic() - start
            raise RuntimeError(f"The save has heard nothing from rank {silent} for {seconds:.0f} s. It may have died.")
        letter = self._store.get(key)
        with suppress(dist.DistError):  # The first rank has waited for this, and may be gone before the reply.
            self._store.delete_key(key)
        return letter


def _has_crashed() -> bool:
    """Whether the program has ended in an exception, as after another rank's death, and waits only for this thread."""
    return not threading.main_thread().is_alive() and hasattr(sys, "last_value")


def _opened(letter: bytes) -> Any:
    value, failure = json.loads(zlib.decompress(letter))
    if failure:
        raise error_of(failure)
    return value


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """The store's own `wait` would keep other threads from using it."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.0005 + waited / 20, 0.2))
    return True
