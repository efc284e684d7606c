"""One GPU: its memory, and how work gets onto it without touching any other."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import cupy
import numpy as np

from ...core import geometry
from ...core.columns import Column, column
from ...core.dtypes import Array, HostArray, NumpyDType
from ...core.limits import CORES, Limits
from ..base import Device, Session, Spec, Work
from ..patterns import Axis, pattern_of
from . import copy_table
from .kernel import Kernels
from .lanes import Channels, CudaSession
from .pinned import PINNED

_T = TypeVar("_T")
_BYTE = np.dtype(np.uint8)
_JAX_HINT = "; JAX reserves most of a GPU, and only gpuckpt.jax puts its results in that reserve"


class CudaDevice(Device):
    # The alignment is what cudaMalloc gives, and so what other libraries expect.
    limits = Limits(chunk=8 << 20, workers=min(CORES, 12), alignment=256)
    slots = 2

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.kernels, self._channels = Kernels(index), Channels()

    def is_current(self) -> bool:
        return bool(cupy.cuda.runtime.getDevice() == self.index)

    def call(self, function: Callable[[], _T]) -> _T:
        """Call a function with this device current, and the caller's stream and allocator.

        Setting a device starts a context on it, which takes about 500 MiB. Switching back would
        do that to GPU 0 in a process that never uses it, so another thread makes the call.
        """
        if self.is_current():
            return function()
        stream, allocator = cupy.cuda.get_current_stream(self.index), cupy.cuda.get_allocator()
        if stream.ptr == cupy.cuda.runtime.streamPerThread:
            stream = cupy.cuda.Stream.null  # this one waits for every thread's own

        def elsewhere() -> _T:
            cupy.cuda.runtime.setDevice(self.index)
            with stream, cupy.cuda.using_allocator(allocator):
                return function()

        with ThreadPoolExecutor(1, "gpuckpt") as thread:
            return thread.submit(elsewhere).result()

    def empty(self, specs: Sequence[Spec]) -> tuple[list[Any], Column]:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        blocks = self.call(lambda: list(map(cupy.cuda.alloc, sizes)))
        arrays = [as_array(block, *spec) for block, spec in zip(blocks, specs)]
        return arrays, column(block.ptr for block in blocks)

    def views(self, block: Any, specs: Sequence[Spec], offsets: Sequence[int]) -> list[Any]:
        memory = block.data
        return [as_array(memory + at, shape, dtype) for (shape, dtype), at in zip(specs, offsets)]

    def stream(self) -> tuple[int, object]:
        stream = cupy.cuda.get_current_stream(self.index)
        return stream.ptr, stream

    def prepare(self, work: Work) -> Session:
        return CudaSession(self, self.index, self.kernels, self._channels, work)

    def take_slot(self, size: int) -> HostArray:
        return PINNED.take(size)

    def return_slots(self, slots: Sequence[HostArray]) -> None:
        PINNED.give(slots)

    def fetch(self, array: Array) -> HostArray:
        host = np.empty(array.shape, array.dtype)

        def download() -> None:
            stream, source = cupy.cuda.get_current_stream(), array.data
            if not array.flags.c_contiguous:
                source, _table = self._gathered(array, stream)
            source.copy_to_host_async(host.ctypes.data, host.nbytes, stream)
            stream.synchronize()

        if host.size:
            self.call(download)
        return host

    def _gathered(self, array: Array, stream: Any) -> tuple[Any, Any]:
        """Start a contiguous copy. Returns its memory and the table's, which must outlive it."""
        dense = cupy.cuda.alloc(array.nbytes)
        strides = geometry.row_major(array.shape, array.itemsize)
        axes = tuple(map(Axis, array.shape, array.strides, strides))
        move = pattern_of(axes, array.dtype, array.dtype), array.data.ptr, dense.ptr, 0, 0
        (table,) = copy_table.tables([move], 0, copy_table.Constants(), self.limits.table)
        room, records = cupy.cuda.alloc(len(table.data)), np.frombuffer(table.data, np.uint8)
        room.copy_from_host_async(records.ctypes.data, records.size, stream)
        self.kernels.building(0).launch(room.ptr, table, 0, stream)
        return dense, room

    def shortage(self, needed: int) -> MemoryError:
        def measure() -> tuple[int, int]:
            pool = cupy.get_default_memory_pool()
            pool.free_all_blocks()
            free, total = cupy.cuda.runtime.memGetInfo()
            if limit := pool.get_limit():
                free = min(free, limit - pool.total_bytes())
            return free + pool.free_bytes(), total

        free, total = self.call(measure)
        return MemoryError(
            f"{self.name} is out of memory: {needed:,} bytes are needed, and {free:,} of "
            f"{total:,} are free; load fewer tensors, a narrower dtype, or to "
            f"device='cpu'{_JAX_HINT if 'jax' in sys.modules else ''}"
        )


def as_array(memory: Any, shape: Sequence[int], dtype: NumpyDType) -> Array:
    """Return a CuPy array over device memory, also for the types that CuPy cannot compute in."""
    if dtype.itemsize > 1 or dtype.isbuiltin == 1:
        return cupy.ndarray(shape, dtype, memory)
    return cupy.ndarray(shape, _BYTE, memory).view(dtype)
