"""Describes the caller's numpy and CuPy arrays as targets."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import devices
from ..core import geometry, memory
from ..core.columns import Column, column, numbered
from ..core.dtypes import Array, NumpyDType
from ..core.geometry import Shape
from .targets import Layout

_Key: TypeAlias = tuple[devices.Device, Shape, Shape, NumpyDType, bool]  # the last: is it writable?


class Described(NamedTuple):
    layouts: list[Layout]
    kind: Column
    addresses: Column


def describe(arrays: Mapping[str, Array]) -> Described:
    """Raise unless every element of every array is writable memory of its own."""
    values = list(arrays.values())
    keys: Iterable[_Key]
    if all(issubclass(each, np.ndarray) for each in set(map(type, values))):
        host = devices.HOST
        keys = ((host, a.shape, a.strides, a.dtype, a.flags.writeable) for a in values)
        addresses = memory.addresses(values)
    else:
        keys = [_key(name, array) for name, array in arrays.items()]
        addresses = column(
            a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr for a in values
        )
    kinds, kind = numbered(keys)
    layouts = []
    for number, (device, shape, strides, dtype, is_writable) in enumerate(kinds):
        layouts.append(Layout(device, shape, strides, dtype))
        if not is_writable or shares_elements(layouts[-1]):
            name = list(arrays)[int((kind == number).argmax())]
            raise ValueError(broadcast_message(name) if is_writable else f"{name!r} is read-only")
    return Described(layouts, kind, addresses)


def _key(name: str, array: Array) -> _Key:
    is_host = isinstance(array, np.ndarray)
    if not is_host and not devices.is_cupy(array):
        raise TypeError(f"{name!r} must be a numpy or CuPy array, not {type(array).__name__}")
    is_writable = not is_host or array.flags.writeable
    return devices.owner(array), array.shape, array.strides, array.dtype, is_writable


def shares_elements(layout: Layout) -> bool:
    return 0 not in layout.shape and geometry.self_overlapping(
        layout.shape, layout.strides, layout.dtype.itemsize
    )


def broadcast_message(name: str) -> str:
    return f"elements of {name!r} share memory, as in a broadcast view"
