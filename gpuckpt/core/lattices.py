"""Arithmetic on boxes with steps. A lattice is a range of indices for each axis, of either sign."""

import math
from typing import TypeAlias

from .geometry import Box, Shape

Lattice: TypeAlias = tuple[range, ...]


def whole(shape: Shape) -> Lattice:
    return tuple(map(range, shape))


def shape_of(lattice: Lattice) -> Shape:
    return tuple(map(len, lattice))


def volume(lattice: Lattice) -> int:
    return math.prod(map(len, lattice))


def ascending(indices: range) -> range:
    """Return the same indices in rising order, with the least stop and step that give them."""
    if not indices:
        return range(0)
    if indices.step == 1:
        return indices
    first, last = sorted((indices[0], indices[-1]))
    return range(first, last + 1, abs(indices.step) if last > first else 1)


def bounds(lattice: Lattice) -> Box:
    return tuple([(indices.start, indices.stop) for indices in map(ascending, lattice)])


def describe(lattice: Lattice) -> str:
    steps = (f":{indices.step}" if indices.step > 1 else "" for indices in map(ascending, lattice))
    axes = (f"{start}:{stop}{step}" for (start, stop), step in zip(bounds(lattice), steps))
    return f"[{', '.join(axes)}]"


def between(indices: range, start: int, stop: int) -> range:
    """Return the positions in `indices` of those from `start` to `stop`."""
    near, far = (start, stop) if indices.step > 0 else (stop - 1, start - 1)
    before = len(range(indices.start, near, indices.step))
    return range(before, min(len(indices), len(range(indices.start, far, indices.step))))


def common(a: range, b: range) -> range:
    """Return the indices that two ranges share, in rising order."""
    a, b = ascending(a), ascending(b)
    divisor = math.gcd(a.step, b.step)
    distance, rest = divmod(b.start - a.start, divisor)
    if rest:
        return range(0)
    # The Chinese remainder theorem gives the first index of `a` that is in step with `b`.
    period = b.step // divisor
    in_step = a[distance * pow(a.step // divisor, -1, period) % period :: period]
    inside = between(in_step, b.start, b.stop)
    return ascending(in_step[inside.start : inside.stop])


def intersect(a: Lattice, b: Lattice) -> Lattice | None:
    """Return the elements that `a` and `b` share, or None if there are none."""
    shared = tuple(map(common, a, b))
    return shared if all(shared) else None


def offset_of(lattice: Lattice, strides: Shape) -> int:
    return sum(indices.start * stride for indices, stride in zip(lattice, strides))
