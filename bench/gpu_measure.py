"""Times work on a GPU through CuPy, and checks what it leaves there."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cupy
import numpy as np


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """Time a call until the device is idle. Each call pays for its own cudaMalloc."""
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    result = function()
    cupy.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - start, result


def best_time(function: Callable[[], object], repeats: int) -> float:
    return min(timed(function)[0] for _ in range(repeats))


def pinned_rate(size: int) -> float:
    """Return the bytes a second of one large copy from pinned memory to the device."""
    host, device = cupy.cuda.PinnedMemory(size), cupy.cuda.alloc(size)
    return size / best_time(partial(device.copy_from_host_async, host.ptr, size), 5)


def peak_bytes(function: Callable[[], object]) -> int:
    """Return the most that the device's free memory fell during a call, whoever took it."""
    cupy.get_default_memory_pool().free_all_blocks()
    free, done = [cupy.cuda.runtime.memGetInfo()[0]], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            free.append(cupy.cuda.runtime.memGetInfo()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = function()
        free.append(cupy.cuda.runtime.memGetInfo()[0])
        del result
    finally:
        done.set()
        watcher.join()
    return free[0] - min(free)


def check(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Stop the benchmark unless each expected tensor is on the device, bit for bit."""

    def is_right(name: str) -> bool:
        if name not in found:
            return False
        ours, theirs = found[name].get(), expected[name]
        bits = f"u{theirs.itemsize}"
        return ours.dtype == theirs.dtype and np.array_equal(ours.view(bits), theirs.view(bits))

    with ThreadPoolExecutor(8) as pool:
        wrong = [name for name, right in zip(expected, pool.map(is_right, expected)) if not right]
    if wrong:
        raise SystemExit(f"the GPU holds wrong values for {wrong[0]}, and {len(wrong) - 1} more")
