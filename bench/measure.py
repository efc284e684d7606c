"""Times contenders side by side."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuckpt.backends.base import CORES


class Timing(NamedTuple):
    seconds: float  # the best run
    peak_bytes: int  # the most that resident memory grew in any run, the result included


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def machine() -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[0] if model else platform.machine()}, {CORES} cores"


def compare(
    contenders: Mapping[str, Callable[[], Any]],
    result_bytes: int,
    repeats: int,
    before: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Run the contenders in turn, `repeats` times over. `before` runs off the clock."""
    runs: dict[str, list[Timing]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, function in contenders.items():
            before()
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            # A virtual machine gives idle pages back to its host, and they are slow to return.
            np.ones(result_bytes + result_bytes // 4, np.uint8)
            Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
            resident, start = _status("VmRSS"), time.perf_counter()
            result = function()
            seconds = time.perf_counter() - start
            runs[name].append(Timing(seconds, _status("VmHWM") - resident))
            del result
    return {
        name: Timing(min(t.seconds for t in timings), max(t.peak_bytes for t in timings))
        for name, timings in runs.items()
    }


def check_agree(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if ours.keys() != theirs.keys():
        raise SystemExit("the contenders give different names")
    for name, array in ours.items():
        a, b = np.asarray(array), np.asarray(theirs[name])
        same = a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()
        if not same or (a.shape, a.dtype) != (b.shape, b.dtype):
            raise SystemExit(f"the contenders disagree on {name}")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
