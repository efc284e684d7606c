"""Questions about many boxes at once, answered without comparing each with each."""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from .errors import CheckpointError
from .geometry import Box, Shape, describe, intersect, volume, whole


class Fault(NamedTuple):
    """A part of a region that is not covered exactly once."""

    box: Box
    covers: int  # the number of boxes on it


class Tiling:
    """The saved slices of a tensor."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self._shape, self._boxes, self._whole = shape, boxes, whole(shape)

    def touching(self, region: Box) -> list[int]:
        """Return the indices of the boxes that share an element with `region`."""
        if region == self._whole:
            return self._filled
        axis, order, starts, reaches = self._index
        start, stop = region[axis]
        near = order[bisect.bisect_right(reaches, start) : bisect.bisect_left(starts, stop)]
        return sorted(i for i in near if intersect(self._boxes[i], region) is not None)

    def covering(self, region: Box) -> list[int]:
        """Like `touching`, but raise unless those boxes cover the region exactly."""
        if not volume(region):
            return []
        found, fault = self.touching(region), self._fault
        if fault and not fault.covers:
            # One worker's shard holds only part of a tensor, and that part is sound.
            fault = find_fault(region, [self._boxes[index] for index in found])
        if not fault:
            return found
        where = f"{describe(fault.box)} of shape {list(self._shape)}"
        if fault.covers:
            raise CheckpointError(f"{fault.covers} slices overlap at {where}; are two saves mixed?")
        raise CheckpointError(f"no slice covers {where}; a shard is missing or was never saved")

    @cached_property
    def _fault(self) -> Fault | None:
        return find_fault(self._whole, self._boxes)

    @cached_property
    def _filled(self) -> list[int]:
        return [index for index, box in enumerate(self._boxes) if volume(box)]

    @cached_property
    def _index(self) -> tuple[int, list[int], list[int], list[int]]:
        """The most finely cut axis, and the boxes' order, starts and furthest stops along it."""
        boxes = self._boxes
        axis = max(range(len(self._shape)), key=lambda axis: len({box[axis] for box in boxes}))
        order = sorted(self._filled, key=lambda index: boxes[index][axis])
        starts = [boxes[index][axis][0] for index in order]
        reaches = itertools.accumulate((boxes[index][axis][1] for index in order), max)
        return axis, order, starts, list(reaches)


def find_fault(region: Box, boxes: Sequence[Box]) -> Fault | None:
    """Find a part of `region` that `boxes` do not cover exactly once."""
    inside = [shared for box in boxes if (shared := intersect(box, region)) is not None]
    if not volume(region) or _tiles(region, inside):
        return None
    for axis, (start, stop) in enumerate(region):
        edges = sorted({edge for box in inside for edge in box[axis]} - {start, stop})
        if edges:
            middle = edges[len(edges) // 2]
            low = (*region[:axis], (start, middle), *region[axis + 1 :])
            high = (*region[:axis], (middle, stop), *region[axis + 1 :])
            return find_fault(low, inside) or find_fault(high, inside)
    return Fault(region, len(inside))


def _tiles(region: Box, boxes: Sequence[Box]) -> bool:
    """Test for an exact cover in linear time, whatever the boxes' arrangement.

    Boxes tile a region exactly when their volumes add up to its volume however each axis is
    stretched. That is a polynomial identity in the edges' positions, so trying it with random
    96-bit positions accepts a faulty cover with a chance under 2**-90 (Schwartz-Zippel).
    """
    if len(boxes) < 2:
        return list(boxes) == [region]
    draw = partial(random.SystemRandom().getrandbits, 96)
    positions: list[dict[int, int]] = [defaultdict(draw) for _ in region]

    def stretched(box: Box) -> int:
        return math.prod(at[stop] - at[start] for at, (start, stop) in zip(positions, box))

    return sum(map(stretched, boxes)) == stretched(region)


def overlaps(boxes: Sequence[Box]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each two boxes that share an element, the lower index first.

    Boxes are parted wherever a plane passes between them, which leaves nothing to compare in rows,
    grids and brickwork.
    """
    crowds = [[index for index, box in enumerate(boxes) if volume(box)]]
    while crowds:
        crowd = crowds.pop()
        if len(crowd) < 2:
            continue
        for axis in range(len(boxes[crowd[0]])):
            parts = _parted(boxes, crowd, axis)
            if len(parts) > 1:
                crowds += reversed(parts)
                break
        else:
            for a, b in itertools.combinations(sorted(crowd), 2):
                if intersect(boxes[a], boxes[b]) is not None:
                    yield a, b


def _parted(boxes: Sequence[Box], crowd: list[int], axis: int) -> list[list[int]]:
    parts: list[list[int]] = []
    reach = -math.inf
    for index in sorted(crowd, key=lambda index: boxes[index][axis]):
        start, stop = boxes[index][axis]
        if start >= reach:
            parts.append([])
        parts[-1].append(index)
        reach = max(reach, stop)
    return parts
