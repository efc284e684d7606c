"""gpuckpt's own loads to a GPU: their rates, a process's first one, and the best tuning."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import cupy

import gpuckpt

from . import isolated
from .gpu_inputs import Input
from .gpu_measure import best_time, check, peak_bytes, pinned_rate, timed
from .measure import CORES, print_header, print_row, verdict

_OF_THE_LINK, _EXTRA_MIB, _FIRST_DELAY = 0.85, 256, 0.3
_RATES = [
    ("whole", {}),
    ("columns", {}),
    ("experts", {}),
    ("whole", {"verify": False}),
    ("whole", {"dtype": "float16"}),
]


def rates(root: str, tiny: bool) -> None:
    ceiling = pinned_rate(4096 if tiny else 1 << 30)
    print_header(
        "Checkpoint, warm",
        "GB",
        "GB/s",
        f"Of the pinned rate ({ceiling / 1e9:.1f} GB/s)",
        f"At least {_OF_THE_LINK:.0%}",
        "Extra device MiB",
        f"Under {_EXTRA_MIB}",
    )
    for key, options in _RATES:
        source = Input(key, root, tiny)
        source.prepare()
        load = partial(gpuckpt.load, source.folder, device="cuda", **options)
        noise, size = source.noise(), source.workload.nbytes
        check(load(), source.windows(noise.astype(options.get("dtype", noise.dtype), copy=False)))
        rate = size / best_time(load, 3)
        extra = (peak_bytes(load) - size) >> 20
        print_row(
            ", ".join([source.title, *(f"{name}={value}" for name, value in options.items())]),
            f"{size / 1e9:.1f}",
            f"{rate / 1e9:.1f}",
            f"{rate / ceiling:.0%}",
            verdict(rate >= _OF_THE_LINK * ceiling),
            extra,
            verdict(extra < _EXTRA_MIB),
        )


def first(root: str, tiny: bool) -> None:
    print_header(
        "New process, empty kernel cache",
        "Starting CUDA, s",
        "First load, s",
        "Second, s",
        f"Within {_FIRST_DELAY} s",
    )
    for key in ("whole", "columns"):  # only the second needs the kernel
        source = Input(key, root, tiny)
        source.prepare()
        with tempfile.TemporaryDirectory() as empty:
            caches = {"CUPY_CACHE_DIR": empty, "CUDA_CACHE_PATH": empty}
            (times,) = isolated.results(_two_loads, *source, seconds=60, environment=caches)
        cells = [f"{seconds:.3f}" for seconds in times]
        print_row(source.title, *cells, verdict(times[1] - times[2] <= _FIRST_DELAY))


def _two_loads(key: str, root: str, tiny: bool) -> Iterator[list[float]]:
    source, start = Input(key, root, tiny), time.perf_counter()
    cupy.cuda.runtime.memGetInfo()  # makes the context, which any program on a GPU waits for
    times = [time.perf_counter() - start]
    for _ in range(2):
        seconds, tensors = timed(partial(gpuckpt.load, source.folder, device="cuda"))
        check(tensors, source.windows(source.noise()))
        times.append(seconds)
        del tensors
    yield times


def sweep(root: str, tiny: bool) -> None:
    source = Input("columns", root, tiny)
    source.prepare()
    load = partial(gpuckpt.load, source.folder, device="cuda")
    # Fetching every tensor for each setting would take ten times as long as the sweep itself.
    sample = dict(list(source.windows(source.noise()).items())[3::20])
    counts = sorted({min(count, CORES) for count in (4, 8, 12, 16)})
    print_header(f"Chunk MiB: {source.title}", *(f"{count} workers, GB/s" for count in counts))
    for chunk in (1, 2, 4, 8, 16):
        cells = []
        for count in counts:
            with _tuned(chunk << 20, count):
                check(load(), sample)
                cells.append(f"{source.workload.nbytes / best_time(load, 2) / 1e9:.1f}")
        print_row(chunk, *cells)


@contextlib.contextmanager
def _tuned(chunk_bytes: int, workers: int) -> Iterator[None]:
    """Override the tuning values, for which there is no public option."""
    from unittest import mock

    from gpuckpt import devices

    device = devices.choose("cuda")
    limits = device.limits._replace(chunk=chunk_bytes, workers=workers)
    with mock.patch.object(device, "limits", limits):
        yield
