"""Time the host's share of a GPU load, on any machine: python -m bench.host_cost

The real CUDA backend runs on real CuPy, over a runtime whose copies, launches and events do
nothing. Reads and checksums release the GIL, so their time is taken out. What is left is the time
that the workers cannot share. The stand-in runtime is Python, where CUDA's calls release the GIL,
so its time has a column of its own. None of this is a GPU figure.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import gpuckpt
from gpuckpt import devices
from gpuckpt.core.crc import Crc
from tests import fake_cuda

from .measure import machine, print_header, print_row
from .workloads import EXPERTS, Workload, many_small, transformer

_DUE = 175e-6  # seconds between 8 MiB chunks at 48 GB/s
_LARGE = Workload(transformer(19))
_CASES = {
    "whole tensors": (_LARGE, None),
    "8 column slices": (_LARGE._replace(parts=(1, 8)), None),
    "whole tensors, to bfloat16": (_LARGE, "bfloat16"),
    "9,000 experts' tensors": (EXPERTS, None),
    "40,000 small tensors": (Workload(many_small(40_000)), None),
}


class _Idle(fake_cuda.Runtime):
    poison = False

    def memcpyAsync(self, *arguments):  # noqa: N802
        pass

    def launchKernel(self, *arguments):  # noqa: N802
        pass

    def eventRecord(self, *arguments):  # noqa: N802
        pass

    def eventSynchronize(self, *arguments):  # noqa: N802
        pass


class _Stopwatch:
    """Takes the place of the runtime's lock, which every call holds."""

    seconds = 0.0

    def __enter__(self):
        self._start = time.perf_counter()

    def __exit__(self, *exception):
        self.seconds += time.perf_counter() - self._start


def _holding_the_gil(function, runtime) -> tuple[float, float]:
    """Return the seconds outside the stand-in runtime, and those within it."""
    released, stopwatch = 0.0, _Stopwatch()

    def timed(call, *arguments):
        nonlocal released
        start = time.perf_counter()
        result = call(*arguments)
        released += time.perf_counter() - start
        return result

    with (
        mock.patch.object(runtime, "lock", stopwatch),
        mock.patch.object(os, "preadv", partial(timed, os.preadv)),
        mock.patch.object(Crc, "update", property(lambda crc: partial(timed, crc[0]))),
    ):
        start = time.perf_counter()
        function()
        return time.perf_counter() - start - released - stopwatch.seconds, stopwatch.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as folder:
        runtime = _Idle(fake_cuda.build_emulator(folder))
        fake_cuda.install(runtime)
        import cupy

        device = devices.choose("cuda")
        device.limits = device.limits._replace(workers=1)
        print(f"{machine()}; {_DUE * 1e6:.0f} µs a chunk would be the limit at 48 GB/s; best of 5")
        counted = {"malloc": "Allocations", "memcpyAsync": "Copies", "launchKernel": "Launches"}
        print_header(
            "Checkpoint",
            "Tensors",
            "MiB",
            "µs per 8 MiB",
            "And in the stand-in",
            "µs a tensor",
            *counted.values(),
        )
        for title, (workload, dtype) in _CASES.items():
            workload, path = workload.sized(tiny), Path(folder, workload.format)
            matrices = [name for name, shape in workload.shapes.items() if len(shape) == 2]
            cuts = dict.fromkeys(matrices if workload.parts != (1, 1) else (), workload.parts)
            gpuckpt.save(path, workload.tensors(), workload.format, partitions=cuts, overwrite=True)
            load = partial(gpuckpt.load, path, device="cuda", dtype=dtype)
            cupy.get_default_memory_pool().free_all_blocks()
            runtime.calls.clear()
            load()
            counts = [runtime.calls[name] for name in counted]
            seconds, faked = min(_holding_the_gil(load, runtime) for _ in range(5))
            scale, tensors = 1e6 * device.limits.chunk / workload.nbytes, len(workload.shapes)
            times = (
                f"{seconds * scale:,.0f}",
                f"{faked * scale:,.0f}",
                f"{seconds * 1e6 / tensors:.1f}",
            )
            print_row(title, tensors, workload.nbytes >> 20, *times, *counts)


if __name__ == "__main__":
    main()
