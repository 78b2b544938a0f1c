"""Python values as bytes and back, with no way for the bytes to run code."""

import hashlib
import io
import pickle
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from .ranks import raw_bytes

_ROW = 1021 * 8  # An odd number of words, so that a change of sign in each does not cancel.
_ALLOWING = threading.Lock()  # torch has one list for the process, and XLA's replicas may be threads.


def encode(value: object, name: str) -> bytes:
    """Refuse what `decode` would."""
    try:
        torch.save(value, file := io.BytesIO())
    except Exception as error:
        raise TypeError(f"A value in {name} cannot be pickled: {error}. Use plain values and tensors.") from error
    try:
        if isinstance(value, Tensor) or name == "extra" or not _is_plain(value):
            file.seek(0)
            decode(file, name)
    except ValueError as error:
        raise TypeError(f"Nothing was saved, since {error}.") from error
    return file.getvalue()


def _is_plain(value: object) -> bool:
    """Whether it has only Python's own types and dtypes. To decode it would take much longer."""
    kinds = set()

    class Listing(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            kinds.add(type(value))
            return NotImplemented

    Listing(io.BytesIO()).dump(value)
    return kinds <= {torch.dtype}


def decode(file: IO[bytes], name: str) -> Any:
    """torch's safe loader fills only plain dicts and lists, so those stand in for two containers until it is done."""
    stand_ins: dict[int, tuple[Any, Callable[[Any], object]]] = {}

    def stand_in(plain: object, convert: Callable[[Any], object]) -> object:
        stand_ins[id(plain)] = plain, convert
        return plain

    def restored(value: Any) -> Any:
        if isinstance(value, dict | list):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = restored(item)
        elif type(value) is tuple:
            value = tuple(map(restored, value))
        elif hasattr(value, "__dict__") and not callable(value):
            restored(vars(value))
        return stand_ins[id(value)][1](value) if id(value) in stand_ins else value

    containers: list[tuple[Callable[..., object], str]] = [
        (lambda factory=None: stand_in({}, partial(defaultdict, factory)), "collections.defaultdict"),
        (lambda items=(), maxlen=None: stand_in(list(items), partial(deque, maxlen=maxlen)), "collections.deque"),
    ]
    try:
        with _allowing(containers):
            value = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        unknown, refused = re.search(r"GLOBAL (\S+)", str(error)), re.search(r"got <class '(.+?)'>", str(error))
        found = unknown or refused
        advice = ", or if you trust it, pass it to torch.serialization.add_safe_globals() before you save or load"
        raise ValueError(
            f"{name} holds {found[1] if found else 'an object'}, which a load does not build, as that could run code. "
            f"Use plain values, tensors and NumPy's arrays{advice if unknown else ''}"
        ) from error
    return restored(value) if stand_ins else value


@contextmanager
def _allowing(more: list[Any]) -> Iterator[None]:
    """Beside what torch and the user allow. NumPy 2 has renamed the module of its two functions."""
    more = [*more, bytes, dict, float, frozenset, int, list, range, slice]
    if numpy := sys.modules.get("numpy"):
        builders = [numpy.empty(0).__reduce__()[0], numpy.float32().__reduce__()[0]]
        more += [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
        more += [numpy.ndarray, numpy.dtype, *{type(numpy.dtype(code)) for code in numpy.typecodes["All"]}]
    with _ALLOWING:
        known = torch.serialization.get_safe_globals()
        try:
            _allow_only([*more, *(each for each in known if each not in (defaultdict, deque))])
            yield
        finally:
            _allow_only(known)


def _allow_only(classes: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(classes)


def tensor_digest(tensor: Tensor) -> str:
    """A hash of the sums of the rows and of the columns of its words, which the tensor's own device can add up."""
    data = tensor.contiguous().view(-1)
    if data.nbytes < 4 * _ROW:
        return _hash(raw_bytes(data))
    data = (data.clone() if data.storage_offset() else data).view(torch.uint8)
    end = len(data) // _ROW * _ROW
    words = data[:end].view(torch.int64).view(-1, _ROW // 8)
    return _hash(b"".join(map(raw_bytes, (words.sum(0), words.sum(1), data[end:]))))


def value_digest(value: object) -> str:
    """The same for the replicas of a value on several ranks."""
    _ReplicaPickler(file := io.BytesIO()).dump(value)
    return _hash(file.getvalue())


class _ReplicaPickler(pickle.Pickler):
    """It leaves out what differs between processes: the device that a tensor is on, and the order of a set."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            memory = getattr(value, "_untyped_storage", value)
            return tensor_digest(torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory))
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        return value.type if isinstance(value, torch.device) else None


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
