"""Undoes a reshape on part of its result, without a copy: one strided box becomes a few."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..core import geometry
from ..core.geometry import Box, Shape
from ..engine import View


class Group(NamedTuple):
    """Runs of axes that hold the same elements before and after a reshape."""

    source: range
    target: range


@lru_cache(maxsize=256)  # each of many experts has a route of its own
def groups_of(source: Shape, target: Shape) -> Sequence[Group]:
    """Return the shortest such runs. An axis of size 1 that only one side has is a group alone."""
    groups, i, j = [], 0, 0
    while i < len(source) or j < len(target):
        ours, theirs = source[i : i + 1], target[j : j + 1]
        if ours != theirs and theirs == (1,):
            stop_i, stop_j = i, j + 1
        elif ours != theirs and ours == (1,):
            stop_i, stop_j = i + 1, j
        else:
            stop_i, stop_j = i + 1, j + 1
        while (left := math.prod(source[i:stop_i])) != (right := math.prod(target[j:stop_j])):
            if left < right:
                stop_i += 1
            else:
                stop_j += 1
        groups.append(Group(range(i, stop_i), range(j, stop_j)))
        i, j = stop_i, stop_j
    return groups


class Reshape(NamedTuple):
    """A reshape, a box of its result, and the strides of the memory that is to hold that box."""

    source: Shape
    target: Shape
    box: Box
    strides: Shape

    def undone(self, offset: int) -> Iterable[View]:
        """Return views with the source's axes, given the offset of the box in the memory."""
        if self.source == self.target:
            return [View(self.box, offset, self.strides)]
        return self._extended(groups_of(self.source, self.target), View((), offset, ()))

    def _extended(self, groups: Sequence[Group], view: View) -> Iterator[View]:
        """Extend a view, which has the source's axes so far, by those of the other groups."""
        if not groups:
            yield view
            return
        for box, offset, strides in self._parts(groups[0]):
            longer = View(view.region + box, view.offset + offset, view.strides + strides)
            yield from self._extended(groups[1:], longer)

    def _parts(self, group: Group) -> Iterator[tuple[Box, int, Shape]]:
        """Yield boxes along the group's source axes, each with its offset and strides."""
        axes = slice(group.target.start, group.target.stop)
        box, sizes, strides = self.box[axes], self.target[axes], self.strides[axes]
        if len(group.source) == len(group.target) == 1:
            yield box, 0, strides
            return
        lengths, steps = geometry.shape_of(box), geometry.row_major(sizes, 1)
        outer, length, stride = _inner_run(lengths, sizes, strides)
        shape = self.source[group.source.start : group.source.stop]
        for index in itertools.product(*map(range, lengths[:outer])):
            offset = sum(i * step for i, step in zip(index, strides))
            start = geometry.offset_of(box, steps) + sum(i * step for i, step in zip(index, steps))
            for found in geometry.boxes_between(shape, start, start + length):
                yield found, offset, geometry.row_major(geometry.shape_of(found), stride)
                offset += geometry.volume(found) * stride


def _inner_run(lengths: Shape, sizes: Shape, strides: Shape) -> tuple[int, int, int]:
    """Join the last axes as far as they are evenly spaced in memory and unbroken in the source.

    Returns how many axes are left outside, and the run's length and stride.
    """
    outer, length, stride = len(lengths), 1, 0
    while outer and length == math.prod(sizes[outer:]):
        axis = outer - 1
        if length > 1 and lengths[axis] > 1 and strides[axis] != stride * length:
            break
        if length == 1:
            stride = strides[axis]
        outer, length = axis, length * lengths[axis]
    return outer, length, stride
