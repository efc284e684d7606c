"""Turns a user's region, a numpy index or TensorFlow's slice text, into a box."""

import operator
import re
from typing import Any

from .geometry import Box, Shape, whole

Region = Any  # None, an int, a slice, an ellipsis, a tuple of those, a str or a TensorSlice

_NUMBER = re.compile(r"\s*[+-]?[0-9]+\s*", re.ASCII)


def parse_extents(text: str) -> tuple[tuple[int, int], ...]:
    """Parse "start,length:-" into (start, length) for each axis. The whole axis is (0, -1)."""
    extents = []
    for piece in filter(None, text.split(":")):
        numbers = [number for number in piece.split(",") if number]
        if piece == "-":
            extents.append((0, -1))
            continue
        if len(numbers) != 2 or not all(
            _NUMBER.fullmatch(n) and -(1 << 63) <= int(n) < 1 << 63 for n in numbers
        ):
            raise ValueError(
                f"Expected a pair of numbers or '-' but got '{piece}': string = {text}"
            )
        start, length = map(int, numbers)
        if start < 0 or length <= 0:
            raise ValueError(
                "Expected non-negative start and positive length but got "
                f"start = {start}, length = {length}: string = {text}"
            )
        extents.append((start, length))
    return tuple(extents)


def resolve(region: Region, shape: Shape) -> tuple[Box, Shape]:
    """Return the box that a region selects, and the result's shape, in which an int has no axis."""
    if region is None:
        return whole(shape), shape
    if hasattr(region, "debug_string"):
        region = region.debug_string()
    if isinstance(region, str):
        region = _as_index(region, shape)
    items = list(region) if isinstance(region, tuple) else [region]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1 or len(items) - len(dots) > len(shape):
        raise ValueError(f"the region {region} has too many axes for shape {list(shape)}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - len(items) + len(dots))
    box = tuple(_bounds(item, size) for item, size in zip(items, shape))
    return box, tuple(b - a for (a, b), item in zip(box, items) if isinstance(item, slice))


def _as_index(text: str, shape: Shape) -> tuple[slice, ...]:
    extents = parse_extents(text)
    if len(extents) != len(shape) or any(a + n > size for (a, n), size in zip(extents, shape)):
        raise ValueError(f"the slice '{text}' does not fit shape {list(shape)}")
    return tuple(slice(start, None if length < 0 else start + length) for start, length in extents)


def _bounds(item: Any, size: int) -> tuple[int, int]:
    if isinstance(item, slice):
        start, stop, step = item.indices(size)
        if step != 1:
            raise ValueError(f"a region is a box, so its slices take no step (got {step})")
        return start, max(start, stop)
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"a region is made of slices and integers, not {type(item).__name__}")
    index = operator.index(item)
    if not -size <= index < size:
        raise ValueError(f"index {index} is outside an axis of size {size}")
    return index % size, index % size + 1
