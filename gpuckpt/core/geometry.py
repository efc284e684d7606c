"""Arithmetic on boxes. A box is a (start, stop) pair for each axis, and a scalar's box is ()."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


@lru_cache(maxsize=4096)
def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


@lru_cache(maxsize=4096)
def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


def intersect(a: Box, b: Box) -> Box | None:
    """Return the box that `a` and `b` share, or None if they share no element."""
    shared = []
    for (a0, a1), (b0, b1) in zip(a, b):
        start, stop = a0 if a0 > b0 else b0, a1 if a1 < b1 else b1  # max and min are slower
        if start >= stop:
            return None
        shared.append((start, stop))
    return tuple(shared)


def bounding(boxes: Sequence[Box]) -> Box:
    return tuple((min(s for s, _ in axis), max(e for _, e in axis)) for axis in zip(*boxes))


def relative(box: Box, outer: Box) -> Box:
    """Return `box` as seen from the first corner of `outer`."""
    return tuple((start - base, stop - base) for (start, stop), (base, _) in zip(box, outer))


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


@lru_cache(maxsize=4096)
def row_major(shape: Shape, itemsize: int) -> Shape:
    """Return the byte strides of a contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def offset_of(box: Box, strides: Shape) -> int:
    return sum(start * stride for (start, _), stride in zip(box, strides))


def span(shape: Shape, strides: Shape, itemsize: int) -> int:
    """Return the bytes from the first element to the end of the last."""
    return itemsize + sum((size - 1) * stride for size, stride in zip(shape, strides))


def blocks(box: Box, itemsize: int, limit: int) -> Iterable[Box]:
    """Cut a box into parts that hold at most `limit` bytes, in row-major order."""
    shape = shape_of(box)
    size = math.prod(shape) * itemsize
    if size <= limit or not box:
        return (box,) if size else ()
    strides = row_major(shape, itemsize)
    axis = next((axis for axis, stride in enumerate(strides) if stride <= limit), len(box) - 1)
    (start, stop), step = box[axis], max(1, limit // strides[axis])
    if step >= 64:
        step -= step % 16  # keeps every part as well aligned as the first
    return (
        (
            *((index, index + 1) for index in outer),
            (first, min(first + step, stop)),
            *box[axis + 1 :],
        )
        for outer in itertools.product(*itertools.starmap(range, box[:axis]))
        for first in range(start, stop, step)
    )


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """Return the order of axes that undoes `order`."""
    return tuple(map(order.index, range(len(order))))


def self_overlapping(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Say whether the axes fail to nest, so that two elements may share bytes."""
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def boxes_between(shape: Shape, first: int, stop: int) -> Iterator[Box]:
    """Yield the boxes that hold elements `first` to `stop` of a row-major array."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while first < stop:
        index, within = divmod(first, row)
        rows = 0 if within else (stop - first) // row
        if rows:
            yield ((index, index + rows), *whole(shape[1:]))
            first += rows * row
        else:
            end = min(row, within + stop - first)
            for rest in boxes_between(shape[1:], within, end):
                yield ((index, index + 1), *rest)
            first += end - within


def grid(shape: Shape, parts: Shape) -> Iterator[Box]:
    """Cut each axis into near-equal parts, the longer ones first, as TensorFlow does."""
    axes = []
    for size, count in zip(shape, parts):
        edges = [i * (size // count) + min(i, size % count) for i in range(count + 1)]
        axes.append(list(itertools.pairwise(edges)))
    return itertools.product(*axes)
