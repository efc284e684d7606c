"""Dequantising: a copy that multiplies each element by the scale of its block.

A block's index and the place within it become two axes. The scales are then one more strided
array, and no device has to divide.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core import geometry, lattices
from ..core.columns import Column, filled
from ..core.dtypes import HostArray
from ..core.geometry import Shape
from ..core.lattices import Lattice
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


def in_blocks(
    axes: Sequence[Axis], taken: Lattice, shape: Shape, block: Shape
) -> Iterator[Blocked]:
    """Cut the copy of some elements of a tensor where it starts or stops within a block."""
    steps = geometry.row_major(grid_of(shape, block), 1)
    for runs in itertools.product(*map(_runs, axes, taken, block, steps)):
        yield Blocked(
            sum(run.source for run in runs),
            sum(run.target for run in runs),
            sum(run.scale for run in runs),
            tuple(axis for run in runs for axis in run.axes),
        )


def _runs(axis: Axis, indices: range, side: int, step: int) -> Iterator[Blocked]:
    """Yield the rest of a block, the whole blocks, and the start of one more.

    A step that does not divide the block meets several blocks in different places before it
    repeats itself. Each of those is a run.
    """
    period = side // math.gcd(side, indices.step)  # in elements
    scale_stride = period * indices.step // side * step
    at = 0
    while at < len(indices):
        begins_block = indices[at] % side < indices.step
        count = (len(indices) - at) // period if begins_block else 0
        periods = Axis(count or 1, period * axis.source, period * axis.target, scale=scale_stride)
        stop = at + (period if count else 1)
        while at < stop:
            block = indices[at] // side
            length = len(lattices.between(indices, indices[at], (block + 1) * side))
            axes = periods, Axis(length, axis.source, axis.target)
            yield Blocked(at * axis.source, at * axis.target, block * step, axes)
            at += length
        at += (periods.size - 1) * period
