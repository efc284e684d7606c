"""Time and memory at a size and at ten times it."""

import resource
from functools import partial
from pathlib import Path

import numpy as np

import gpuckpt

from .measure import compare, duration, print_header, print_row


def _tensors(path: Path, count: int) -> None:
    gpuckpt.save(path, {f"block_{i // 10}/w{i % 10}": np.full(8, i, "f4") for i in range(count)})


def _slices(path: Path, count: int) -> None:
    table = np.ones((count // 10, 80), "f4")
    gpuckpt.save(path, {"t": table}, partitions={"t": (len(table), 10)})


def _shards(path: Path, count: int) -> None:
    table = np.ones((count, 64), "f4")
    gpuckpt.save(path, {"t": table}, "tf-v1", partitions={"t": (count, 1)}, shards=count)


def report(folder: Path, tiny: bool, repeats: int) -> None:
    print_header("Load, with 256 open files at most", "Time", "MiB", "At a tenth", "MiB", "Growth")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    cases = [
        ("tensors", _tensors, 400_000),
        ("slices", _slices, 100_000),
        ("shards", _shards, 5000),
    ]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        for noun, write, count in cases:
            count, loads = 100 if tiny else count, {}
            for size in (count, count // 10):
                write(path := folder / f"{noun}{size}" / "model", size)
                loads[str(size)] = partial(gpuckpt.load, path, device="cpu")
            full, tenth = compare(loads, 0, repeats).values()
            cells = [
                cell for t in (full, tenth) for cell in (duration(t.seconds), t.peak_bytes >> 20)
            ]
            print_row(f"{count:,} {noun}", *cells, f"{full.seconds / tenth.seconds:.1f}x")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
