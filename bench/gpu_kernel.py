"""The kernel alone beside a device-to-device copy, in bytes read and written a second."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from .gpu_measure import best_time, check
from .measure import print_header, print_row, verdict

_OF_A_COPY = 0.7
_LAUNCHES = 20  # for each wait, whose own cost would else show


def kernel(root: str, tiny: bool) -> None:
    side = 32 if tiny else 8192  # far more than a GPU's cache holds
    values = np.random.default_rng(0).random((side, side), np.float32)
    source, spare = cupy.asarray(values), cupy.empty(values.shape, values.dtype)
    copy = partial(spare.data.copy_from_device_async, source.data, source.nbytes)
    ceiling = _rate(copy, 2 * source.nbytes)
    print_header(
        "Kernel",
        "GB/s",
        f"Of a device copy ({ceiling / 1e9:.0f} GB/s)",
        f"At least {_OF_A_COPY:.0%}",
    )
    cases = {
        "column slice": ("float32", 2 * side, lambda canvas: canvas[:, :side]),
        "column slice, odd offset": ("float32", 2 * side, lambda canvas: canvas[:, 1 : side + 1]),
        "transpose": ("float32", side, lambda canvas: canvas.T),
        "cast to float16": ("float16", side, lambda canvas: canvas),
    }
    for name, (dtype, width, part_of) in cases.items():
        expected = np.zeros((side, width), dtype)
        canvas = cupy.asarray(expected)
        part_of(expected)[...] = values
        launch = _launcher(source, part_of(canvas))
        launch()
        check({name: canvas}, {name: expected})
        rate = _rate(launch, source.nbytes + part_of(canvas).nbytes)
        share = rate / ceiling
        print_row(name, f"{rate / 1e9:.0f}", f"{share:.0%}", verdict(share >= _OF_A_COPY))


def _rate(function: Callable[[], object], moved: int) -> float:
    def repeat() -> None:
        for _ in range(_LAUNCHES):
            function()

    return _LAUNCHES * moved / best_time(repeat, 3)


def _launcher(source: Any, target: Any) -> Callable[[], None]:
    """Return what queues one copy by the kernel on the current stream. No public call does."""
    from gpuckpt import devices
    from gpuckpt.devices.cuda import copy_table
    from gpuckpt.devices.patterns import Axis, pattern_of

    axes = tuple(map(Axis, source.shape, source.strides, target.strides))
    pattern = pattern_of(axes, source.dtype, target.dtype)
    (table,) = copy_table.tables(
        [(pattern, source.data.ptr, target.data.ptr, 0, 0)], 0, copy_table.Constants(), 4096
    )
    records, overflow = cupy.asarray(np.frombuffer(table.data, np.uint8)), cupy.empty(1, np.int64)
    built = devices.choose("cuda").kernels.building(copy_table.casts_of([pattern]))
    stream = cupy.cuda.get_current_stream()
    return lambda: built.launch(records.data.ptr, table, overflow.data.ptr, stream)
