"""Host memory by address.

Plans hold addresses and not arrays, so that one plan serves numpy, torch and JAX alike. Whoever
passes an address must keep its owner alive.
"""

import ctypes
import types
from collections.abc import Sequence

import numpy as np

from .dtypes import HostArray, NumpyDType
from .geometry import Shape

# One view of the address space, whose slices cost a tenth of any other way to wrap an address. It
# skips the first page, since numpy takes a buffer at address 0 for none.
_FIRST = 4096
_SPACE = memoryview((ctypes.c_ubyte * (1 << 57)).from_address(_FIRST)).cast("B")
_WORDS = np.frombuffer(_SPACE, np.int64)
_MANY = 32


def addresses(arrays: Sequence[HostArray]) -> HostArray:
    """Return the address of each numpy array's first element."""
    if len(arrays) < _MANY:
        return np.array([array.ctypes.data for array in arrays], np.int64)
    # `ctypes.data` takes as long as reading a small tensor. numpy's C interface fixes the pointer
    # as the first field after the object's header, where every compiled extension looks for it.
    objects = np.fromiter(map(id, arrays), np.int64, len(arrays))
    pointers: HostArray = _WORDS[(objects + (object.__basicsize__ - _FIRST)) // 8]
    return pointers


def buffers(starts: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
    """Return writable runs of bytes."""
    return [_SPACE[start - _FIRST : start - _FIRST + size] for start, size in zip(starts, sizes)]


def write(address: int, data: bytes | memoryview) -> None:
    start = address - _FIRST
    _SPACE[start : start + len(data)] = data


def view(address: int, shape: Shape, dtype: NumpyDType, strides: Shape | None = None) -> HostArray:
    if not dtype.hasobject:
        return np.ndarray(shape, dtype, _SPACE, address - _FIRST, strides)
    # numpy makes no array of objects from a buffer.
    interface = {"version": 3, "typestr": "|O", "data": (address, False)}
    interface |= {"shape": shape, "strides": strides}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
