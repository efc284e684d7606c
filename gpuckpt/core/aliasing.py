"""Which arrays share memory. CUDA gives the host and every GPU addresses of their own."""

import collections
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from . import tiling
from .columns import Column, column, ranked
from .geometry import Box, Shape

_PERIODS = 4  # strides that are tried, to tell interleaved arrays apart


class Outline(NamedTuple):
    shape: Shape
    strides: Shape
    itemsize: int

    def reach(self, period: int = 0) -> tuple[int, int]:
        """Return where the bytes start and stop, counted from the first element.

        Axes whose strides are multiples of `period` are left out.
        """
        axes = zip(self.shape, self.strides)
        steps = [(size - 1) * stride for size, stride in axes if not period or stride % period]
        return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + self.itemsize


def first_alike(*identity: Column) -> Column:
    """Return, for each row, the first row that has the same values."""
    firsts, rank = ranked(*identity)
    alike: Column = firsts[rank]
    return alike


def overlapping(
    addresses: Column, kind: Column, outlines: Sequence[Outline]
) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two arrays that share a byte."""
    filled = np.array([0 not in outline.shape for outline in outlines], bool)[kind].nonzero()[0]
    reach = column(end for outline in outlines for end in outline.reach()).reshape(-1, 2)
    start, stop = (reach[kind[filled]] + addresses[filled, None]).T
    order = start.argsort()
    is_apart = start[order][1:] >= np.maximum.accumulate(stop[order])[:-1]
    if is_apart.all():
        return
    edges = [0, *(is_apart.nonzero()[0] + 1).tolist(), len(order)]
    for first, last in itertools.pairwise(edges):
        if last - first > 1:
            members = np.sort(filled[order[first:last]]).tolist()
            arrays = [(addresses.item(index), outlines[kind[index]]) for index in members]
            yield from ((members[a], members[b]) for a, b in _sharing(arrays))


def _sharing(arrays: list[tuple[int, Outline]]) -> Iterator[tuple[int, int]]:
    """Search arrays whose ranges of addresses overlap, as those of a buffer's columns all do.

    Two arrays can share a byte only if their addresses also overlap modulo every number. Modulo a
    row's stride, columns are apart.
    """
    origin = min(address + outline.reach()[0] for address, outline in arrays)
    strides = collections.Counter(abs(s) for _, outline in arrays for s in outline.strides if s)
    periods = [0, *(stride for stride, _ in strides.most_common(_PERIODS))]

    def footprint(address: int, outline: Outline) -> Box:
        sides = []
        for period in periods:
            low, high = outline.reach(period)
            start = (address - origin + low) % period if period else address + low
            wraps = period and start + high - low > period
            sides.append((0, period) if wraps else (start, start + high - low))
        return tuple(sides)

    for a, b in tiling.overlaps(list(itertools.starmap(footprint, arrays))):
        if np.shares_memory(_ghost(*arrays[a]), _ghost(*arrays[b])):
            yield a, b


def _ghost(address: int, outline: Outline) -> object:
    """Return what has these addresses, for numpy to reason about and never read."""
    interface = {"version": 3, "typestr": f"|V{outline.itemsize}", "data": (address, False)}
    interface |= {"shape": outline.shape, "strides": outline.strides}
    return types.SimpleNamespace(__array_interface__=interface)
