"""Reading the addresses and layouts of many tensors in one call of the C library, on any device.

It takes the tensors' descriptions from DLPack's exchange API. Without that or the library, there is no survey.
"""

import ctypes
from array import array
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char_p, c_int, c_uint32, c_void_p, py_object, pythonapi
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from .native import PATH


class Survey(NamedTuple):
    addresses: dict[str, array]
    fingerprints: list[int]
    """For each row, a 64-bit hash of its tensors' classes, devices, dtypes, shapes, strides and addresses.

    The address of the gradient is left out, since that is new in each update.
    """


class _ExchangeApi(ctypes.Structure):
    """The start of DLPack's `DLPackExchangeAPI`."""

    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("others", c_void_p * 4), ("describe", c_void_p))


def survey(tensors: dict[str, list[Tensor]]) -> Survey | None:
    """Of the columns of a `Batch`. None if one of the tensors is not plain memory, or there is no means to look."""
    if (walk := _walk()) is None:
        return None
    rows, columns = len(tensors["grad"]), len(tensors)
    found = array("q", bytes(8 * rows * (columns + 1)))
    try:
        walk(list(tensors.values()), columns, rows, list(tensors).index("grad"), found.buffer_info()[0])
    except Exception:  # DLPack does not say which kind torch raises.
        return None
    # DLPack does not tell of a sign that is yet to be applied. Any other tensor with one would be at a new address.
    if any(map(Tensor.is_neg, tensors["grad"])):
        return None
    addresses = {name: found[at * rows : (at + 1) * rows] for at, name in enumerate(tensors)}
    return Survey(addresses, found[columns * rows :].tolist())


@cache
def _walk() -> Callable[..., None] | None:
    open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
    try:
        capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
        api = _ExchangeApi.from_address(open_capsule(capsule, b"dlpack_exchange_api"))
        walk = ctypes.PyDLL(str(PATH)).updaters_survey
    except (AttributeError, OSError, ValueError):  # The library is old or missing, or torch has no such capsule.
        return None
    if api.major != 1 or not api.describe:
        return None
    walk.restype, walk.argtypes = None, (c_void_p, py_object, c_int, c_int, c_int, c_void_p)
    python = pythonapi.PyList_GetItem, pythonapi.PyObject_Type, pythonapi.Py_DecRef
    return partial(walk, (c_void_p * 4)(*(ctypes.cast(each, c_void_p) for each in python), api.describe))
