"""Times contenders side by side, after checking that they agree."""

import ctypes
import gc
import platform
import re
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import gpuckpt
from gpuckpt.core.limits import CORES

Contenders = Mapping[str, Callable[[], Any]]

_NEAR_THE_FLOOR = 1.2
_SHORT = 0.05  # seconds; a contest that is quicker than this gets more runs


class Contest(NamedTuple):
    """One row of the table. Contenders return tensors, a checkpoint's Path, or a plain value."""

    title: str
    ours: Callable[[], Any]
    peers: Contenders
    nbytes: int  # of the result
    target: float = 1  # times the speed of the fastest peer
    floor: Callable[[], Any] | None = None
    before: Callable[[], object] = lambda: None  # runs off the clock
    agree: bool = True  # false where the peer does less, such as only reading the files
    retains: bool = True  # whether the result stays in memory, and so is not "extra"


class Timing(NamedTuple):
    seconds: float  # the median, so that no row passes by one lucky run
    peak_bytes: int  # the most that resident memory grew in any run, the result included


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def machine() -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[0] if model else platform.machine()}, {CORES} cores"


def timed(function: Callable[[], Any]) -> tuple[Timing, Any]:
    """Call a function once, and also return its result."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    resident, start = _status("VmRSS"), time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    return Timing(seconds, _status("VmHWM") - resident), result


def compare(
    contenders: Contenders, nbytes: int, repeats: int, before: Callable[[], object] = lambda: None
) -> dict[str, Timing]:
    """Run the contenders in turn, `repeats` times over."""
    runs: dict[str, list[Timing]] = {name: [] for name in contenders}
    gc.collect()
    gc.freeze()  # else a contender may be charged for a walk over the frameworks' modules
    for turn in range(8 * repeats):
        if turn >= repeats and sum(min(each).seconds for each in runs.values()) > _SHORT:
            break
        for name, function in contenders.items():
            before()
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            # A virtual machine gives idle pages back to its host, and they are slow to return.
            np.ones(nbytes + nbytes // 4, np.uint8)
            runs[name].append(timed(function)[0])
    gc.unfreeze()
    return {
        name: Timing(median(t.seconds for t in timings), max(t.peak_bytes for t in timings))
        for name, timings in runs.items()
    }


def digest(result: Any) -> Any:
    """Return a small value that is equal for two results with the same names, shapes and bits."""
    if isinstance(result, Path):
        result = gpuckpt.load(result, device="cpu")
    if isinstance(result, Mapping):
        return {name: digest(value) for name, value in result.items()}
    if not hasattr(result, "shape"):
        return result
    if hasattr(result, "is_cuda"):
        import torch

        data = result.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return tuple(result.shape), str(result.dtype).removeprefix("torch."), zlib.crc32(data)
    array = np.asarray(result.get() if hasattr(result, "get") else result, order="C")
    flat = array.reshape(-1)
    data = b"\0".join(flat.tolist()) if array.dtype.hasobject else flat.view(np.uint8)
    return array.shape, array.dtype.name, zlib.crc32(data)


def run(contest: Contest, repeats: int) -> tuple[float, str]:
    """Print a contest's row. Returns the speed-up, and the peer that it is over."""
    digests = {}
    for name, function in {"gpuckpt": contest.ours, **contest.peers}.items():
        contest.before()
        digests[name] = digest(function())
        if contest.agree and digests[name] != digests["gpuckpt"]:
            raise SystemExit(f"{contest.title}: gpuckpt and {name} disagree")
    floor = {"floor": contest.floor} if contest.floor else {}
    contenders = {**floor, "gpuckpt": contest.ours, **contest.peers}
    times = compare(contenders, contest.nbytes, repeats, contest.before)
    best = min(contest.peers, key=lambda name: times[name].seconds)
    own, peer = times["gpuckpt"].seconds, times[best].seconds
    least = times["floor"].seconds if floor else 0
    extra = max(0, times["gpuckpt"].peak_bytes - contest.nbytes * contest.retains)
    print_row(
        contest.title,
        duration(own),
        f"{duration(peer)}, {best}",
        duration(least) if floor else "",
        f"{peer / own:.2f}x",
        f"{contest.target:g}x",
        "yes"
        if peer / own >= contest.target
        else "floor" * (own <= _NEAR_THE_FLOOR * least) or "no",
        extra >> 20,
    )
    return peer / own, best


COLUMNS = "Work", "gpuckpt", "Fastest peer", "Floor", "Speed-up", "Target", "Met", "Extra MiB"


def verdict(met: bool) -> str:
    return "yes" if met else "no"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
