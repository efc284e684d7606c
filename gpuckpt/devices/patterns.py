"""The shape of a strided copy, without its addresses, and the ways to cut one."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ..core import geometry
from ..core.dtypes import NumpyDType
from ..core.geometry import Shape

_MOST_BYTES = 1 << 30  # of one copy, as the kernel counts a copy's units in 31 bits


class Axis(NamedTuple):
    size: int
    source: int  # strides in bytes; the source's are never negative
    target: int
    # For a remapped axis: index i goes to the target's index rows[first_row + i], or nowhere if
    # that is negative, where `rows` is the plan's.
    first_row: int | None = None
    scale: int = 0  # the stride among the scales, if the copy dequantises


class Pattern(NamedTuple):
    """Axes are in the order of the source, from the outermost. Make one with `pattern_of`."""

    shape: Shape
    source_strides: Shape
    target_strides: Shape
    source_type: NumpyDType
    target_type: NumpyDType
    remap: tuple[int, int] | None  # the remapped axis, and its first row
    span: int  # the source's bytes, from the first element to the end of the last
    flat: bool  # whether it is a plain copy of `span` bytes
    first_scale: int | None  # among the tensor's scales, if the copy dequantises
    scale_strides: Shape
    # If the target is one of a slab: the bytes up to the next, which may be overwritten.
    slack: int | None = None

    def axes(self) -> list[Axis]:
        strides = self.source_strides, self.target_strides, self.scale_strides
        axes = [
            Axis(n, source, target, None, scale)
            for n, source, target, scale in zip(self.shape, *strides)
        ]
        if self.remap:
            index, first_row = self.remap
            axes[index] = axes[index]._replace(first_row=first_row)
        return axes


class Part(NamedTuple):
    """A pattern, and how far its first element lies from the bases of the source and target."""

    source: int
    target: int
    pattern: Pattern


@lru_cache(maxsize=4096)
def pattern_of(
    axes: tuple[Axis, ...],
    source_type: NumpyDType,
    target_type: NumpyDType,
    first_scale: int | None = None,
) -> Pattern:
    """Return the simplest pattern: without axes of one index, and with dense neighbours joined."""
    varying = (axis for axis in axes if axis.size != 1 or axis.first_row is not None)
    kept = joined(sorted(varying, key=lambda axis: -axis.source))
    shape, sources, targets, rows, scales = zip(*kept) if kept else ((),) * 5
    remap = next(((index, row) for index, row in enumerate(rows) if row is not None), None)
    item = source_type.itemsize
    is_dense = not remap and sources == targets and sources in ((), (item,))
    flat = is_dense and source_type == target_type and not source_type.hasobject
    span = geometry.span(shape, sources, item)
    return Pattern(
        shape, sources, targets, source_type, target_type, remap, span, flat, first_scale, scales
    )


def joined(axes: Iterable[Axis]) -> list[Axis]:
    """Join the neighbours that are dense on both sides, given axes from the outermost."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and continues(kept[-1], axis):
            axis = axis._replace(size=kept.pop().size * axis.size)
        kept.append(axis)
    return kept


def continues(outer: Axis, inner: Axis) -> bool:
    return (
        outer.source == inner.size * inner.source
        and outer.target == inner.size * inner.target
        and outer.scale == inner.size * inner.scale
        and outer.first_row is None
        and inner.first_row is None
    )


def within(part: Part, start: int, stop: int) -> Iterator[Part]:
    """Yield what a part takes from a range of the source. No element may straddle its ends."""
    pattern = part.pattern
    low, high = start - part.source, stop - part.source
    if high <= 0 or low >= pattern.span:
        return
    if low <= 0 and pattern.span <= high:
        yield part
        return
    index = next(index for index, size in enumerate(pattern.shape) if size > 1)
    size, stride = pattern.shape[index], pattern.source_strides[index]
    inner = pattern.span - (size - 1) * stride  # the span of one index
    touching = range(max(0, (low - inner) // stride + 1), min(size, -(-high // stride)))
    first = min(max(touching.start, -(-low // stride)), touching.stop)
    inside = range(first, max(first, min(touching.stop, (high - inner) // stride + 1)))
    if inside:
        yield _along(part, index, inside.start, len(inside))
    for at in itertools.chain(range(touching.start, first), range(inside.stop, touching.stop)):
        yield from within(_along(part, index, at, 1), start, stop)


def windowed(part: Part, size: int, phase: int = 0) -> Iterator[Part]:
    """Cut a part at each source offset that is `phase` short of a multiple of `size`."""
    first = part.source - (part.source + phase) % size
    for start in range(first, part.source + part.pattern.span, size):
        yield from within(part, start, start + size)


def apart(part: Part, gap: float) -> Iterator[Part]:
    """Cut a part so that none skips more than `gap` bytes of the source, or is too large to copy.

    Only a source that repeats its elements can be too large once it is `windowed`.
    """
    pattern = part.pattern
    inner, widest = pattern.source_type.itemsize, 0
    for size, stride in zip(pattern.shape[::-1], pattern.source_strides[::-1]):
        widest = max(widest, stride - inner if size > 1 else 0)
        inner += (size - 1) * stride
    size = math.prod(pattern.shape) * pattern.source_type.itemsize
    if widest <= gap and size <= max(_MOST_BYTES, pattern.span):
        yield part
        return
    index = next(index for index, size in enumerate(pattern.shape) if size > 1)
    count = pattern.shape[index]
    step = 1 if widest > gap else max(1, count * _MOST_BYTES // size)
    for at in range(0, count, step):
        yield from apart(_along(part, index, at, min(step, count - at)), gap)


def _along(part: Part, index: int, first: int, count: int) -> Part:
    """Keep a run of indices along one axis."""
    pattern, axes = part.pattern, part.pattern.axes()
    axis = axes[index]
    if axis.first_row is None:
        axes[index] = axis._replace(size=count)
        target = part.target + first * axis.target
    else:
        axes[index] = axis._replace(size=count, first_row=axis.first_row + first)
        target = part.target
    scale = None if pattern.first_scale is None else pattern.first_scale + first * axis.scale
    narrowed = pattern_of(tuple(axes), pattern.source_type, pattern.target_type, scale)
    return Part(part.source + first * axis.source, target, narrowed)
