"""The numpy backend, which is also the specification of the CUDA one."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np

from ..core.dtypes import Array, HostArray
from ..core.geometry import Shape
from ..engine.plan import SEGMENT_ALIGNMENT, Copy, Remapped, Segment, room_for
from .base import CORES, Backend, Lane, Spec, pack
from .host_copy import assign

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64
_FEW = 1 << 16
_BYTE = np.dtype(np.uint8)


def _memory(size: int) -> HostArray:
    """Return aligned bytes, on huge pages where they fit.

    Page faults, not the disk cache, limit a warm load. numpy asks for huge pages too, but its
    arrays start off a page boundary, and the small pages at both ends triple the time.
    """
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _ALIGNMENT
    if alignment == _ALIGNMENT or not hasattr(mmap, "MADV_HUGEPAGE"):
        block = np.empty(size + alignment, np.uint8)
        return block[-block.ctypes.data % alignment :]
    try:
        pages = mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"cannot allocate {size:,} bytes of host memory") from None
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % alignment
    with contextlib.suppress(OSError):  # a kernel may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % alignment)
    return block[start:]


def _assign(buffer: HostArray, copies: Sequence[Copy]) -> None:
    for target, dtype, offset, strides in copies:
        source = np.ndarray(target.shape, dtype, buffer, offset, strides)
        if isinstance(target, Remapped):
            (kept,) = np.nonzero(target.rows >= 0)
            moved, lead = source.take(kept, target.axis), (slice(None),) * target.axis
            if dtype != target.dtype:
                moved, stored = np.empty(moved.shape, target.dtype), moved
                assign(moved, stored)
            target.array[(*lead, target.rows[kept])] = moved
        else:
            assign(target, source)


class _HostLane(Lane):
    def __init__(self, limit: int) -> None:
        self._size = room_for(limit)
        self._staging = np.empty(0, np.uint8)

    def buffers(self, segments: Sequence[Segment]) -> list[HostArray]:
        buffers = []
        used = 0
        for _, size, _, _, copies in segments:
            if copies and copies[0].strides is None:
                target, dtype, _, _ = copies[0]
                if (
                    dtype == target.dtype
                    and not isinstance(target, Remapped)
                    and target.flags.c_contiguous
                ):
                    buffers.append(target)  # read straight into the result
                    continue
            if used + size > len(self._staging):
                # Often only a header is staged, which is not worth clearing a huge page for.
                few = used + size <= _FEW
                self._staging, used = _memory(_FEW if few else self._size), 0
            buffers.append(self._staging[used : used + size])
            used += size + -size % SEGMENT_ALIGNMENT
        return buffers

    def deliver(self, segments: Sequence[Segment], buffers: Sequence[HostArray]) -> None:
        for segment, buffer in zip(segments, buffers):
            if segment.copies and buffer is not segment.copies[0].target:
                _assign(buffer, segment.copies)

    def put(self, values: HostArray, copies: Sequence[Copy]) -> None:
        _assign(values, copies)


class HostBackend(Backend):
    name = "cpu"
    # Two huge pages: smaller chunks make threads fault on the same page, and larger ones leave
    # the cache before they are hashed.
    chunk_bytes = 4 << 20
    workers = min(CORES, 16)
    slots = 1
    alignment = _ALIGNMENT

    def allocate(self, specs: Sequence[Spec]) -> list[Array]:
        sizes, places = pack([((), _BYTE) if s[1].hasobject else s for s in specs], _ALIGNMENT)
        blocks = [_memory(size) for size in sizes]
        return [
            np.empty(shape, dtype) if dtype.hasobject else np.ndarray(shape, dtype, blocks[i], at)
            for (shape, dtype), (i, at) in zip(specs, places)
        ]

    def views(self, flat: Array, shapes: Sequence[Shape], starts: HostArray) -> list[Array]:
        dtype, memory = flat.dtype, flat.view(np.uint8)
        offsets = (starts * flat.itemsize).tolist()
        return [np.ndarray(shape, dtype, memory, at) for shape, at in zip(shapes, offsets)]

    def lanes(self, count: int, limit: int) -> contextlib.nullcontext[Sequence[Lane]]:
        return contextlib.nullcontext([_HostLane(limit) for _ in range(count)])

    def fetch(self, array: Array) -> HostArray:
        return np.asarray(array, order="C")

    def upload(self, array: HostArray) -> Array:
        return array


HOST = HostBackend()
