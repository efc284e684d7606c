"""Pinned host memory, which every GPU can copy from."""

import threading
from collections.abc import Sequence

import cupy
import numpy as np

from ...core.dtypes import HostArray

_KEPT = 224 << 20


def pin(size: int) -> HostArray:
    # CuPy's own pinned pool would round the size up to a power of two.
    try:
        memory = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise MemoryError(f"cannot pin {size:,} bytes of host memory: {error}") from None
    return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


class _Pool:
    """Keeps slots between loads, because pinning a slot takes longer than filling it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[HostArray] = []

    def take(self, size: int) -> HostArray:
        with self._lock:
            for index, slot in enumerate(self._idle):
                if slot.size >= size:
                    return self._idle.pop(index)
        # Loads differ a little in the room that they need, and should still share their slots.
        step = 1 << max(size.bit_length() - 5, 12)
        return pin(size + step - size % step)

    def give(self, slots: Sequence[HostArray]) -> None:
        with self._lock:
            self._idle = sorted([*self._idle, *slots], key=len)
            while sum(map(len, self._idle)) > _KEPT:
                del self._idle[0]


PINNED = _Pool()
