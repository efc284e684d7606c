"""The CUDA backend.

    file --read, CRC--> pinned slot --one copy--> device staging --one launch--> results

Each lane has a stream and two pinned slots, so that it fills one while the other is on its way.
The kernel's table travels in the slot, behind the data. One staging buffer is enough for a lane,
because its stream runs each launch before the next copy.

CuPy's own kernels are not used, only its memory, streams and launches.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import cupy
import numpy as np

from ..core.dtypes import Array, HostArray, NumpyDType
from ..core.errors import DeviceError
from ..core.geometry import Shape, span
from ..engine.plan import SEGMENT_ALIGNMENT, Copy, Segment, room_for
from . import copy_table
from .base import CORES, Backend, Lane, Spec, pack
from .copy_table import Table, Transfer

SOURCE = (resources.files("gpuckpt") / "kernels" / "scatter.cu").read_text("utf-8")
OPTIONS = ("--std=c++17",)

_TABLE_ROOM = 1 << 18
_MOST_PENDING = 4096  # copies for one launch; their table then seldom outgrows its room
_DIRECT = 1 << 20  # a flat copy of this size is worth a call of its own
_KEPT_PINNED = 224 << 20
_JAX_HINT = "; JAX reserves most of a GPU unless XLA_PYTHON_CLIENT_PREALLOCATE=false is set"


class _PinnedPool:
    """Keeps slots between loads, because pinning a slot takes longer than filling it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[HostArray] = []

    def take(self, size: int) -> HostArray:
        with self._lock:
            for index, slot in enumerate(self._idle):
                if slot.size >= size:
                    return self._idle.pop(index)
        # CuPy's own pinned pool would round the size up to a power of two.
        try:
            memory = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocPortable)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {size:,} bytes of host memory: {error}") from None
        return np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    def give(self, slots: Sequence[HostArray]) -> None:
        with self._lock:
            self._idle = sorted([*self._idle, *slots], key=len)
            while sum(map(len, self._idle)) > _KEPT_PINNED:
                del self._idle[0]


_PINNED = _PinnedPool()


class _CudaLane(Lane):
    def __init__(self, backend: "CudaBackend", staging: Any, capacity: int) -> None:
        self._backend, self._staging, self._capacity = backend, staging, capacity
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.slots: list[HostArray] = []
        # An event tells when a slot has been sent. These sleep while they wait, and do not spin.
        self._sent = [cupy.cuda.Event(block=True, disable_timing=True) for _ in range(2)]
        self._turn = self._used = 0
        self._offsets: list[int] = []
        self._pending: list[Transfer] = []

    def __enter__(self) -> None:
        cupy.cuda.runtime.setDevice(self._backend.index)  # each thread has its own current device

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            self._flush()

    def buffers(self, segments: Sequence[Segment]) -> list[HostArray]:
        slot = self._reserve([segment.size for segment in segments])
        return [slot[at : at + segment.size] for segment, at in zip(segments, self._offsets)]

    def deliver(self, segments: Sequence[Segment], buffers: Sequence[HostArray]) -> None:
        for segment, offset in zip(segments, self._offsets):
            self._queue(segment.copies, offset, segment.size)

    def put(self, values: HostArray, copies: Sequence[Copy]) -> None:
        slot, (offset,) = self._reserve([values.nbytes]), self._offsets
        slot[offset : offset + values.nbytes] = values.view(np.uint8)
        self._queue(copies, offset, values.nbytes)

    def _reserve(self, sizes: Sequence[int]) -> HostArray:
        """Return a slot that has room for `sizes` at `self._offsets`."""
        padded = [size + -size % SEGMENT_ALIGNMENT for size in sizes]
        if self._used + sum(padded) > self._capacity or len(self._pending) >= _MOST_PENDING:
            self._flush()
        if self._turn == len(self.slots):
            self.slots.append(_PINNED.take(self._capacity + _TABLE_ROOM))
        elif not self._used:
            self._sent[self._turn].synchronize()
        self._offsets, offset = [], self._used
        for size in padded:
            self._offsets.append(offset)
            offset += size
        return self.slots[self._turn]

    def _queue(self, copies: Sequence[Copy], offset: int, size: int) -> None:
        base = self._staging.ptr + offset
        for target, dtype, start, strides in copies:
            self._pending.append(copy_table.transfer(base + start, dtype, strides, target))
            self._used = offset + size + -size % SEGMENT_ALIGNMENT

    def _flush(self) -> None:
        if not self._pending:
            return
        slot, sent, staging = self.slots[self._turn], self._sent[self._turn], self._staging.ptr
        pinned = slot.ctypes.data
        if all(layout.flat_bytes >= _DIRECT for *_, layout in self._pending):
            for source, target, _, layout in self._pending:
                self._send(target, pinned + source - staging, layout.flat_bytes)
            sent.record(self.stream)
        else:
            start = 0
            for table in copy_table.tables(self._pending, _TABLE_ROOM):
                if start:  # the data has gone with an earlier table, whose place this one takes
                    sent.synchronize()
                end = self._used + len(table.data)
                slot[self._used : end] = np.frombuffer(table.data, np.uint8)
                self._send(staging + start, pinned + start, end - start)
                sent.record(self.stream)
                self._backend.launch(staging + self._used, table, self.stream)
                start = self._used
        self._turn, self._used, self._pending = 1 - self._turn, 0, []

    def _send(self, target: int, source: int, size: int) -> None:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyHostToDevice, self.stream.ptr)


class CudaBackend(Backend):
    chunk_bytes = 8 << 20
    workers = min(CORES, 12)
    slots = 2
    alignment = 256  # what cudaMalloc gives, and so what other libraries expect

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self._kernel = cupy.RawKernel(SOURCE, "scatter", OPTIONS)
        try:
            with cupy.cuda.Device(index):
                self._kernel.compile()
        except Exception as error:
            raise DeviceError(f"the kernel does not build for {self.name}: {error}") from error

    def allocate(self, specs: Sequence[Spec]) -> list[Array]:
        sizes, places = pack(specs, self.alignment)
        with cupy.cuda.Device(self.index):
            blocks = self._allocate(sizes)
            return [as_array(blocks[i] + at, *spec) for spec, (i, at) in zip(specs, places)]

    def views(self, flat: Array, shapes: Sequence[Shape], starts: HostArray) -> list[Array]:
        memory, dtype, offsets = flat.data, flat.dtype, (starts * flat.itemsize).tolist()
        with cupy.cuda.Device(self.index):
            return [as_array(memory + at, shape, dtype) for shape, at in zip(shapes, offsets)]

    @contextlib.contextmanager
    def lanes(self, count: int, limit: int) -> Iterator[Sequence[Lane]]:
        capacity = room_for(limit)
        with cupy.cuda.Device(self.index):
            staging = self._allocate([capacity + _TABLE_ROOM] * count)
            lanes = [_CudaLane(self, memory, capacity) for memory in staging]
            # Earlier work may still write the targets, or use memory that the pool just gave us.
            earlier = cupy.cuda.Event(disable_timing=True)
            earlier.record(cupy.cuda.get_current_stream())
            for lane in lanes:
                lane.stream.wait_event(earlier)
            try:
                yield lanes
            finally:
                _drain(lanes)

    def fetch(self, array: Array) -> HostArray:
        host = np.empty(array.shape, array.dtype)
        if not host.size:
            return host
        with cupy.cuda.Device(self.index):
            stream, source = cupy.cuda.get_current_stream(), array.data
            if not array.flags.c_contiguous:
                source, room = self._allocate([host.nbytes, _TABLE_ROOM])
                dense = as_array(source, array.shape, array.dtype)
                gather = copy_table.transfer(array.data.ptr, array.dtype, array.strides, dense)
                (table,) = copy_table.tables([gather], _TABLE_ROOM)
                records = np.frombuffer(table.data, np.uint8)
                room.copy_from_host_async(records.ctypes.data, records.size, stream)
                self.launch(room.ptr, table, stream)
            source.copy_to_host_async(host.ctypes.data, host.nbytes, stream)
            stream.synchronize()
        return host

    def upload(self, array: HostArray) -> Array:
        (copy,) = self.allocate([(array.shape, array.dtype)])
        with self.lanes(1, array.nbytes) as (lane,), lane:
            lane.put(array, [Copy(copy, array.dtype, 0, None)])
        return copy

    def launch(self, address: int, table: Table, stream: Any) -> None:
        arguments = np.uint64(address), np.uint64(table.copies)
        self._kernel((table.blocks,), (copy_table.THREADS,), arguments, stream=stream)

    def _allocate(self, sizes: Sequence[int]) -> list[Any]:
        blocks = []
        with contextlib.suppress(MemoryError):
            for size in sizes:
                blocks.append(cupy.cuda.alloc(size))
            return blocks
        blocks.clear()
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        free, total = cupy.cuda.runtime.memGetInfo()
        if limit := pool.get_limit():
            free = min(free, limit - pool.total_bytes())
        raise MemoryError(
            f"{self.name} is out of memory: {sum(sizes):,} bytes are needed, and "
            f"{free + pool.free_bytes():,} of {total:,} are free; load fewer tensors, a narrower "
            f"dtype, or to device='cpu'{_JAX_HINT if 'jax' in sys.modules else ''}"
        )


def _drain(lanes: list[_CudaLane]) -> None:
    """Wait for every lane, even through Ctrl-C: their memory is about to be reused."""
    failure: BaseException | None = None
    waiting = list(lanes)
    while waiting:
        try:
            waiting[-1].stream.synchronize()
            _PINNED.give(waiting.pop().slots)
        except KeyboardInterrupt as interrupt:
            failure = interrupt
        except cupy.cuda.runtime.CUDARuntimeError as error:
            failure = DeviceError(f"the GPU failed during the restore: {error}")
            waiting.pop()
    if failure:
        raise failure


def as_array(memory: Any, shape: Sequence[int], dtype: Any, strides: Any = None) -> Array:
    """Return a CuPy array over device memory, also for the types that CuPy cannot compute in."""
    if dtype.itemsize > 1:
        return cupy.ndarray(shape, dtype, memory, strides)
    return cupy.ndarray(shape, np.uint8, memory, strides).view(dtype)


def borrow(
    owner: object, device: int, address: int, shape: Shape, dtype: NumpyDType, strides: Shape
) -> Array:
    """Return a CuPy array over another library's memory, which keeps `owner` alive."""
    with cupy.cuda.Device(device):
        if 0 in shape:
            return as_array(cupy.cuda.alloc(0), shape, dtype)
        size = span(shape, strides, dtype.itemsize)
        memory = cupy.cuda.UnownedMemory(address, size, owner, device)
        return as_array(cupy.cuda.MemoryPointer(memory, 0), shape, dtype, strides)
