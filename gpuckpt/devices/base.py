"""What the executor needs from a device."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from ..core.dtypes import Array, HostArray, NumpyDType
from ..core.geometry import Shape
from ..engine.plan import Copy, Segment

Spec: TypeAlias = tuple[Shape, NumpyDType]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_ALONE = 2 << 20
SLAB = 4 << 20


class Lane(ABC):
    """One worker's way to the device. The worker's thread enters it for as long as it works."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        return None

    @abstractmethod
    def buffers(self, segments: Sequence[Segment]) -> list[HostArray]:
        """Return a contiguous, aligned buffer for each segment of a chunk."""

    @abstractmethod
    def deliver(self, segments: Sequence[Segment], buffers: Sequence[HostArray]) -> None:
        """Make the segments' copies, now that the latest buffers are filled."""

    @abstractmethod
    def put(self, values: HostArray, copies: Sequence[Copy]) -> None:
        """Make copies out of decoded values, which are no larger than a chunk."""


class Backend(ABC):
    """A device. There is one object for each."""

    name: str
    chunk_bytes: int
    workers: int
    slots: int  # chunks of host memory that a lane holds
    alignment: int  # of results, in bytes

    @abstractmethod
    def allocate(self, specs: Sequence[Spec]) -> list[Array]:
        """Return uninitialised, contiguous arrays."""

    @abstractmethod
    def views(self, flat: Array, shapes: Sequence[Shape], starts: HostArray) -> list[Array]:
        """Return contiguous arrays that begin at the given elements of a flat one."""

    @abstractmethod
    def lanes(self, count: int, limit: int) -> AbstractContextManager[Sequence[Lane]]:
        """Provide lanes for chunks of up to `limit` bytes. Leaving waits for all their copies."""

    @abstractmethod
    def fetch(self, array: Array) -> HostArray:
        """Return an array of any strides as contiguous host memory, perhaps without a copy."""

    @abstractmethod
    def upload(self, array: HostArray) -> Array:
        """Return a flat host array, which is not empty, on the device."""


def nbytes(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def pack(specs: Sequence[Spec], alignment: int) -> tuple[list[int], list[tuple[int, int]]]:
    """Lay arrays out in blocks. Returns the blocks' sizes and each array's (block, offset).

    Allocations then follow bytes and not the number of tensors. A large array has a block to
    itself, so that dropping it frees its memory.
    """
    sizes: list[int] = []
    places = []
    slab = -1
    for spec in specs:
        size = nbytes(spec)
        if size >= _ALONE:
            places.append((len(sizes), 0))
            sizes.append(size)
            continue
        if slab < 0 or sizes[slab] >= SLAB:
            slab = len(sizes)
            sizes.append(0)
        places.append((slab, sizes[slab]))
        sizes[slab] += size + -size % alignment
    return sizes, places
