"""Python values as bytes and back, with no way for the bytes to run code."""

import hashlib
import io
import pickle
import re
import sys
import threading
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
        file.seek(0)
        decode(file, name)
    except ValueError as error:
        raise TypeError(f"Nothing was saved, since {error}.") from error
    return file.getvalue()


def decode(file: IO[bytes], name: str) -> Any:
    with _ALLOWING:
        known = torch.serialization.get_safe_globals()
        try:
            with torch.serialization.safe_globals([each for each in _also_safe() if each not in known]):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)|but got <class '(.+?)'>", str(error))
            raise ValueError(
                f"{name} holds {found[1] or found[2] if found else 'an object'}, which a load does not build, as that "
                "could run code. Use plain values, tensors and NumPy's arrays, or if you trust the class, pass it to "
                "torch.serialization.add_safe_globals() before you save and before you load"
            ) from error


def _also_safe() -> list[Any]:
    """Beside what torch allows. NumPy 2 has renamed the module of its two functions."""
    safe: list[Any] = [bytes, frozenset, range, slice]
    if numpy := sys.modules.get("numpy"):
        builders = [numpy.empty(0).__reduce__()[0], numpy.float32().__reduce__()[0]]
        safe += [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
        safe += [numpy.ndarray, numpy.dtype, *{type(numpy.dtype(code)) for code in numpy.typecodes["All"]}]
    return safe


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
