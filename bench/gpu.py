"""Time restores to a GPU beside the pinned-copy ceiling: python -m bench.gpu"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import gpuckpt
from gpuckpt import backends
from gpuckpt.backends import copy_table, cuda, nvml
from gpuckpt.backends.base import CORES

from .gpu_peers import PEERS
from .measure import digest, machine, print_header, print_row

_PEER_SECONDS = 30


def best_time(function: Callable[[], object], repeats: int) -> float:
    """Time a call until the device is idle. Each run pays for its own cudaMalloc."""
    times = []
    for _ in range(repeats):
        cupy.get_default_memory_pool().free_all_blocks()
        start = time.perf_counter()
        result = function()
        cupy.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def pinned_rate(size: int) -> float:
    host, device = cupy.cuda.PinnedMemory(size), cupy.cuda.alloc(size)
    return size / best_time(partial(device.copy_from_host_async, host.ptr, size), 5)


def through_numpy(path: str) -> dict[str, Any]:
    return {name: cupy.asarray(array) for name, array in gpuckpt.load(path, device="cpu").items()}


def time_loads(paths: dict[str, str], size: int, ceiling: float) -> None:
    print_header(
        "Checkpoint", "Loader", "Seconds", "GB/s", "Of the pinned rate", "Extra device MiB"
    )
    pool = cupy.get_default_memory_pool()
    for layout, path in paths.items():
        load = partial(gpuckpt.load, path, device="cuda")
        contenders = {
            "gpuckpt": load,
            "gpuckpt, verify=False": partial(load, verify=False),
            "gpuckpt, to bfloat16": partial(load, dtype="bfloat16"),
            "numpy, then cupy.asarray": partial(through_numpy, path),
        }
        pool.free_all_blocks()
        tensors = load()
        extra = pool.total_bytes() - size >> 20  # the pool still has the staging buffers
        with gpuckpt.open(path) as ckpt:
            for name in ckpt:
                if digest(tensors.pop(name)) != digest(ckpt.read(name, device="cpu")):
                    raise SystemExit(f"the GPU and the CPU disagree on {name}")
        for name, function in contenders.items():
            seconds = best_time(function, 3 if name.startswith("gpuckpt") else 1)
            rate = size / seconds
            cells = f"{seconds:.3f}", f"{rate / 1e9:.1f}", f"{rate / ceiling:.0%}"
            print_row(layout, name, *cells, extra if function is load else "")


def time_peers(tensors: dict[str, Any], folder: Path, size: int) -> None:
    """Time loads into torch tensors. A peer that is absent or fails says so in its row."""
    print_header("Format", "Loader", "GB/s", "gpuckpt's speed-up")
    try:
        import torch
        import torch.distributed.checkpoint as dcp
    except ImportError:
        print_row("", "all peers", "absent: they need torch", "")
        return
    gpuckpt.save(folder / "model.safetensors", tensors)
    with warnings.catch_warnings(action="ignore"):
        state = {name: torch.from_numpy(array) for name, array in tensors.items()}
        dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True)
    os.sync()
    for path, names in {"model.safetensors": PEERS, "dcp": ["dcp.load"]}.items():
        ours = _in_a_process("gpuckpt", folder / path)
        for name in ["gpuckpt", *names]:
            seconds = ours if name == "gpuckpt" else _in_a_process(name, folder / path)
            if isinstance(seconds, str):
                print_row(path, name, seconds, "")
            else:
                ratio = "" if isinstance(ours, str) else f"{seconds / ours:.2f}x"
                print_row(path, name, f"{size / seconds / 1e9:.1f}", ratio)


def _in_a_process(name: str, path: Path) -> float | str:
    command = [sys.executable, "-m", "bench.gpu_peers", name, str(path)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PEER_SECONDS)
    except subprocess.TimeoutExpired:
        return f"failed: no result in {_PEER_SECONDS} s"
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:100] or f"status {done.returncode}"
        return f"{'absent' if 'ModuleNotFoundError' in cause else 'failed'}: {cause}"
    return float(done.stdout.split()[-1])


def sweep(path: str, size: int) -> None:
    backend = backends.choose("cuda")
    counts = sorted({min(count, CORES) for count in (4, 8, 12, 16)})
    print_header("Chunk MiB", *(f"{count} workers, GB/s" for count in counts))
    for chunk in (1, 2, 4, 8, 16):
        rates = []
        for count in counts:
            backend.chunk_bytes, backend.workers = chunk << 20, count
            rates.append(size / best_time(partial(gpuckpt.load, path, device="cuda"), 2))
        print_row(chunk, *(f"{rate / 1e9:.1f}" for rate in rates))
    del backend.chunk_bytes, backend.workers


def time_kernel(side: int) -> None:
    """Compare the kernel with a device-to-device copy, in bytes read and written per second."""
    backend, stream = backends.choose("cuda"), cupy.cuda.get_current_stream()
    assert isinstance(backend, cuda.CudaBackend)
    source, room = cupy.empty((side, side), "f4"), cupy.cuda.alloc(4096)
    wide, half = cupy.empty((side, 2 * side), "f4"), cupy.empty((side, side), "f2")

    def rate(function: Callable[[], object], moved: int) -> float:
        return 10 * moved / best_time(lambda: [function() for _ in range(10)], 3)

    copy = partial(wide.data.copy_from_device_async, source.data, source.nbytes, stream)
    ceiling = rate(copy, 2 * source.nbytes)
    print_header("Kernel", "GB/s", f"Of a device copy ({ceiling / 1e9:.0f} GB/s)")
    targets = {
        "column slice": wide[:, :side],
        "column slice, odd offset": wide[:, 1 : side + 1],
        "transpose": wide[:, :side].T,
        "cast to float16": half,
    }
    for name, target in targets.items():
        transfer = copy_table.transfer(source.data.ptr, source.dtype, None, target)
        (table,) = copy_table.tables([transfer], 4096)
        room.copy_from_host(np.frombuffer(table.data, np.uint8).ctypes.data, len(table.data))
        speed = rate(
            partial(backend.launch, room.ptr, table, stream), source.nbytes + target.nbytes
        )
        print_row(name, f"{speed / 1e9:.0f}", f"{speed / ceiling:.0%}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096, help="of the 128 square float32 tensors")
    parser.add_argument(
        "--folder", help="where to write the checkpoints (default: a temporary one)"
    )
    arguments = parser.parse_args(argv)
    side = arguments.side
    noise = np.random.default_rng(0).random(side * side + 128, np.float32)
    tensors = {f"w{i}": noise[i : i + side * side].reshape(side, side) for i in range(128)}
    size = sum(array.nbytes for array in tensors.values())

    ceiling = pinned_rate(4 * noise.nbytes)
    cards = ", ".join(str(gpu.name) for gpu in nvml.gpus())
    print(f"{cards}; {machine()}; {size / 1e9:.1f} GB, page cache warm")
    print(f"Pinned host-to-device copy: {ceiling / 1e9:.1f} GB/s")
    time_kernel(2 * side)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        layouts = {"whole": (1, 1), "8 column slices": (1, 8)}
        paths = {layout: str(Path(folder, layout)) for layout in layouts}
        for layout, parts in layouts.items():
            partitions = dict(zip(tensors, itertools.repeat(parts)))
            gpuckpt.save(paths[layout], tensors, partitions=partitions, shards=4)
        os.sync()
        time_loads(paths, size, ceiling)
        sweep(paths["8 column slices"], size)
    cupy.get_default_memory_pool().free_all_blocks()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        time_peers(tensors, Path(folder), size)


if __name__ == "__main__":
    main()
