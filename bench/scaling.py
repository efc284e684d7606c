"""Time and memory at a size and at ten times it."""

import contextlib
import resource
from functools import partial
from pathlib import Path

import numpy as np

import gpuckpt
from gpuckpt import Rule

from .measure import compare, duration, print_header, print_row


def _tensors(path: Path, count: int) -> None:
    gpuckpt.save(path, {f"block_{i // 10}/w{i % 10}": np.full(8, i, "f4") for i in range(count)})


def _slices(path: Path, count: int) -> None:
    table = np.ones((count // 10, 80), "f4")
    gpuckpt.save(path, {"t": table}, partitions={"t": (len(table), 10)})


def _shards(path: Path, count: int) -> None:
    table = np.ones((count, 64), "f4")
    gpuckpt.save(path, {"t": table}, "tf-v1", partitions={"t": (count, 1)}, shards=count)


def _rows(path: Path, count: int) -> list[str]:
    names = [f"layers.{i}.weight" for i in range(count)]
    gpuckpt.save(path, dict.fromkeys(names, np.ones(8, "f4")))
    return names


def _a_rule_each(path: Path, count: int):
    rules = [Rule(name, f"new.{name}") for name in _rows(path, count)]
    return partial(gpuckpt.restore, {rule.target: np.zeros(8, "f4") for rule in rules}, path, rules)


def _stacked(path: Path, count: int):
    rules = [Rule(name, "all", into=i) for i, name in enumerate(_rows(path, count))]
    return partial(gpuckpt.restore, {"all": np.zeros((count, 8), "f4")}, path, rules)


def _unstacked(path: Path, count: int):
    gpuckpt.save(path, {"all": np.ones((count, 8), "f4")}, partitions={"all": (count, 1)})
    rules = [Rule("all", f"e{i}", region=i) for i in range(count)]
    return partial(gpuckpt.restore, {rule.target: np.zeros(8, "f4") for rule in rules}, path, rules)


def _columns(path: Path, count: int):
    return partial(
        gpuckpt.restore, dict(zip(_rows(path, count), np.zeros((8, count), "f4").T)), path
    )


def _idle(path: Path, count: int):
    arrays = {name: np.zeros(8, "f4") for name in _rows(path, count)}
    rules = [Rule(f"layers.{i}.bias", drop=True) for i in range(count)]

    def refused():
        with contextlib.suppress(gpuckpt.CheckpointError):
            gpuckpt.restore(arrays, path, rules)
            raise SystemExit("rules that match nothing were accepted")

    return refused


def rules(folder: Path, tiny: bool, repeats: int) -> None:
    print_header("Restore", "Time", "At a tenth", "Growth")
    cases = [
        ("rules, one for each tensor", _a_rule_each, 10_000),
        ("sources into one target", _stacked, 10_000),
        ("regions of one sliced source", _unstacked, 2560),
        ("column views of one buffer", _columns, 10_000),
        ("rules that match nothing", _idle, 10_000),
    ]
    for number, (noun, prepare, count) in enumerate(cases):
        count = 100 if tiny else count
        runs = {
            str(n): prepare(folder / f"{number}-{n}" / "model", n) for n in (count, count // 10)
        }
        full, tenth = (timing.seconds for timing in compare(runs, 0, repeats).values())
        print_row(f"{count:,} {noun}", duration(full), duration(tenth), f"{full / tenth:.1f}x")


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
