"""Loads into torch tensors on a GPU, beside other loaders.

Each loader has a process of its own, so one that is absent, crashes or hangs costs only its rows.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpuckpt

from . import isolated, measure, page_cache, peers, pretrained, ready
from .gpu_inputs import Input, as_torch
from .measure import print_header, print_row, verdict
from .rivals import RIVALS, Tensors

DEVICE = "cuda:0"
_SECONDS = 100  # enough to start torch and then load six times at 0.6 GB/s
_DCP_TARGET, _EXTRA_MIB = 2, 256
# The checkpoint, our way, the way that it is held against, and the target.
_READY = [
    ("dcp", "Reader", "dcp.load", ready.READER_TARGET),
    ("safetensors", "iterate", "gpuckpt", ready.ITERATE_TARGET),
    ("safetensors-experts", "iterate", "gpuckpt", ready.ITERATE_TARGET),
]


def race(keys: list[str], cold: bool, root: str, tiny: bool) -> None:
    for key in keys:
        source = Input(key, root, tiny)
        source.prepare()
        title = f"{source.title}, {'cold' if cold else 'warm'}"
        print_header(title, "Settings", "GB/s", "GB from disk", "Speed-up", "Target", "Met")
        with tempfile.TemporaryDirectory() as folder:
            _rows(source, cold, _with_cudart(Path(folder)))


def race_ready(root: str, tiny: bool) -> None:
    """Time `dcp.load` with our reader beside its own, and `iterate` beside `load`."""
    memory = "Extra device MiB", f"Under {_EXTRA_MIB}"
    print_header("Work, warm", "GB/s", "Beside", "GB/s", "Speed-up", "Target", "Met", *memory)
    for key, name, peer, target in _READY:
        source = Input(key, root, tiny)
        source.prepare()
        ((ours, theirs, extra),) = isolated.results(
            _time_pair, name, peer, source, DEVICE, seconds=_SECONDS, environment={}
        )
        size = source.workload.nbytes / 1e9
        print_row(
            f"{name}: {source.title}",
            f"{size / ours:.1f}",
            "load" if peer == "gpuckpt" else peer,
            f"{size / theirs:.1f}",
            f"{theirs / ours:.2f}x",
            f"{target:g}x",
            verdict(theirs / ours >= target),
            extra >> 20,
            verdict(extra >> 20 < _EXTRA_MIB),
        )


def race_pretrained(root: str, tiny: bool) -> None:
    """Time `from_pretrained` beside transformers' own."""
    print_header(*measure.COLUMNS)
    if absent := [name for name in ("transformers", "accelerate") if not find_spec(name)]:
        print_row("from_pretrained", f"{absent[0]} is not installed", *[""] * 6)
        return
    os.makedirs(root, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as folder:
        for contest in pretrained.contests(Path(folder), tiny, DEVICE):
            # The results are on the device, so all that the host's memory grows by is extra.
            measure.run(contest._replace(retains=False), 2)


def _time_pair(name: str, peer: str, fields: list[Any], device: str) -> Iterator[Any]:
    """Yield the best times of our way and of its peer, and the device memory that ours borrows."""
    import torch

    from .gpu_measure import peak_bytes

    ((_, ours, _),) = _time(name, fields, False, device)
    ((_, theirs, _),) = _time(peer, fields, False, device)
    source = Input(*fields)
    (load,) = _ways(name, source, False, device).values()
    torch.cuda.empty_cache()
    yield ours, theirs, max(0, peak_bytes(load) - source.workload.nbytes)


def _rows(source: Input, cold: bool, environment: dict[str, str]) -> None:
    def timings(name: str) -> Iterator[Any]:
        arguments = name, source, cold, DEVICE
        return isolated.results(_time, *arguments, seconds=_SECONDS, environment=environment)

    def cells(seconds: float, from_disk: int) -> tuple[str, str]:
        return f"{source.workload.nbytes / seconds / 1e9:.1f}", f"{from_disk / 1e9:.1f}"

    ((way, ours, from_disk),) = timings("gpuckpt")  # unlike a peer's, its failure fails the step
    print_row("gpuckpt", way, *cells(ours, from_disk), "", "", "")
    targets = {name: rival.target for name, rival in RIVALS.items()}
    for name, target in ({"dcp.load": _DCP_TARGET} if source.key == "dcp" else targets).items():
        if name in RIVALS and not find_spec(RIVALS[name].module):
            print_row(name, "not installed", *[""] * 5)
            continue
        try:
            for way, seconds, from_disk in timings(name):
                ratio = seconds / ours
                # A cold load waits for the disk, where the most to hope for is to be level.
                goal = 1 if cold else target
                judged = f"{ratio:.2f}x", f"{goal:g}x", verdict(ratio >= goal)
                print_row(name, way, *cells(seconds, from_disk), *judged)
        except isolated.ProcessError as error:
            print_row(name, f"failed: {error}", *[""] * 5)


def _with_cudart(folder: Path) -> dict[str, str]:
    """Return an environment in which `libcudart.so` is found.

    fastsafetensors opens the CUDA runtime by that name, and pip's copy has only a versioned one.
    """
    from cuda import pathfinder

    try:
        library = pathfinder.load_nvidia_dynamic_lib("cudart").abs_path
    except pathfinder.DynamicLibNotFoundError:
        return {}
    (folder / "libcudart.so").symlink_to(library)
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def _ways(name: str, source: Input, cold: bool, device: str) -> dict[str, Callable[[], Tensors]]:
    if name == "gpuckpt":
        return {"defaults": partial(gpuckpt.torch.load, source.folder, device=device)}
    if name == "iterate":
        return {"defaults": partial(ready.iterated, gpuckpt.torch, source.folder, device)}
    if name in ("dcp.load", "Reader"):
        shapes, dtype = source.workload.shapes, source.workload.dtype
        load = ready.with_reader if name == "Reader" else peers.dcp_load
        return {"defaults": partial(load, source.folder, shapes, device, dtype)}
    files = [str(file) for file in source.files() if file.suffix == ".safetensors"]
    ways = RIVALS[name].cold if cold else RIVALS[name].warm
    return {way: partial(load, files, device) for way, load in ways.items()}


def _time(name: str, fields: list[Any], cold: bool, device: str) -> Iterator[Any]:
    """Yield each way's best time, and what that run read from disk. Every run is checked."""
    import torch

    source = Input(*fields)
    expected = source.windows(as_torch(source.noise()).to(device))
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    for way, load in _ways(name, source, cold, device).items():
        runs = []
        for _ in range(2 if cold else 3):  # the first also pays for imports
            if cold:
                page_cache.forget(source.files())
            torch.cuda.empty_cache()
            wait()
            read, start = page_cache.bytes_from_disk(), time.perf_counter()
            tensors = load()
            wait()
            runs.append((time.perf_counter() - start, page_cache.bytes_from_disk() - read))
            _check(tensors, expected)
            # Else a loader that skips work could pass with what the last run left in memory.
            for tensor in tensors.values():
                tensor.zero_()
            del tensors, tensor
        yield way, *min(runs)


def _check(found: Tensors, expected: Tensors) -> None:
    import torch

    if found.keys() != expected.keys():
        raise ValueError("the tensors' names are wrong")
    for name, theirs in expected.items():
        ours = found[name]
        alike = (ours.device, ours.dtype) == (theirs.device, theirs.dtype)
        if not alike or not torch.equal(ours.view(torch.int16), theirs.view(torch.int16)):
            raise ValueError(f"{name} is wrong")
