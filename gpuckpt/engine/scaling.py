"""Dequantising: a copy that multiplies each element by the scale of its block.

A block's index and the place within it become two axes. The scales are then one more strided
array, and no device has to divide.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core import geometry
from ..core.columns import Column, filled
from ..core.dtypes import HostArray
from ..core.geometry import Box, Shape
from ..devices.patterns import Axis


class Scales(NamedTuple):
    values: HostArray  # float32: every scale tensor that is used, end to end
    start: Column  # in `values`, for each request

    @classmethod
    def none(cls, requests: int) -> "Scales":
        return cls(np.empty(0, np.float32), filled(requests))


class Blocked(NamedTuple):
    """Part of a copy, with how far its first element lies from the whole copy's."""

    source: int
    target: int
    scale: int  # counted in the tensor's own scales
    axes: tuple[Axis, ...]


def grid_of(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis. The last may be partial."""
    return tuple(-(-size // side) for size, side in zip(shape, block))


def in_blocks(axes: Sequence[Axis], box: Box, shape: Shape, block: Shape) -> Iterator[Blocked]:
    """Cut the copy of a box of a tensor where it starts or stops within a block."""
    steps = geometry.row_major(grid_of(shape, block), 1)
    for runs in itertools.product(*map(_runs, axes, box, block, steps)):
        yield Blocked(
            sum(run.source for run in runs),
            sum(run.target for run in runs),
            sum(run.scale for run in runs),
            tuple(axis for run in runs for axis in run.axes),
        )


def _runs(axis: Axis, bounds: tuple[int, int], side: int, step: int) -> Iterator[Blocked]:
    """Yield the rest of a block, the whole blocks, and the start of one more."""
    start, stop = bounds
    at = start
    while at < stop:
        length = min(side - at % side, stop - at)
        count = (stop - at) // side if length == side else 1
        blocks = Axis(count, side * axis.source, side * axis.target, scale=step)
        axes = blocks, Axis(length, axis.source, axis.target)
        yield Blocked(
            (at - start) * axis.source, (at - start) * axis.target, at // side * step, axes
        )
        at += count * length
