"""Which arrays, on the host or on a device, share memory."""

import types
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from .dtypes import Array, HostArray
from .geometry import Shape


def _address(array: Array) -> tuple[int, int]:
    """Return the device (-1 for the host) and the address of the first element."""
    if isinstance(array, np.ndarray):
        return -1, array.ctypes.data
    return array.device.id, array.data.ptr


def identity(array: Array) -> Hashable:
    """Return what is equal for two arrays exactly when they are the same elements."""
    return (_address(array), array.shape, array.strides, array.dtype) if array.size else id(array)


def overlapping(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two arrays that share a byte."""
    spans = []
    for index, array in enumerate(arrays):
        if array.size:
            device, address = _address(array)
            low, high = _reach(array.shape, array.strides, array.itemsize)
            spans.append(((device, address + low), (device, address + high), index))
    active: list[tuple[tuple[int, int], int]] = []
    for start, stop, index in sorted(spans):
        active = [(end, other) for end, other in active if end > start]
        for _, other in active:
            if np.shares_memory(_outline(arrays[other]), _outline(arrays[index])):
                yield other, index
        active.append((stop, index))


@lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Return where an array's bytes start and stop, counted from its first element."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + itemsize


def _outline(array: Array) -> HostArray:
    """Return a host array with the same addresses, for numpy to reason about and never read."""
    return over(_address(array)[1], array.shape, array.strides, array.itemsize, array)


def over(address: int, shape: Shape, strides: Shape, itemsize: int, owner: object) -> HostArray:
    """Return an array of untyped items at an address, which keeps `owner` alive."""
    interface = {"version": 3, "shape": shape, "strides": strides}
    interface |= {"typestr": f"|V{itemsize}", "data": (address, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))
