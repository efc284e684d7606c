"""Turns a user's region into the indices that it selects.

A region is a numpy index of slices and integers, or the same as text ("[0:8, :]"); TensorFlow's
slice text ("0,8:-") or a TensorSlice; or an equal part ("part 0 of 3 along axis 1").
"""

import operator
import re
from typing import Any, NamedTuple

from . import lattices
from .geometry import Box, Shape
from .lattices import Lattice

Region = Any

_NUMBER = re.compile(r"\s*[+-]?[0-9]+\s*", re.ASCII)
_PART = re.compile(r"part (\d+) of (\d+)(?: along(?: axis)? (-?\d+))?", re.ASCII | re.IGNORECASE)


class _Part(NamedTuple):
    number: int
    of: int
    axis: int


class _Extents(NamedTuple):
    text: str
    extents: tuple[tuple[int, int], ...]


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


def parse(region: Region) -> _Part | _Extents | list[Any]:
    """Check all that can be checked of a region without a shape."""
    if hasattr(region, "debug_string"):
        region = region.debug_string()
    if isinstance(region, str):
        return _parse_text(region.strip())
    items = [] if region is None else list(region) if isinstance(region, tuple) else [region]
    for item in items:
        if isinstance(item, slice):
            if item.step is not None and operator.index(item.step) == 0:
                raise ValueError("the step of a region's slice cannot be 0")
        elif item is not Ellipsis and (isinstance(item, bool) or not hasattr(item, "__index__")):
            raise TypeError(f"a region is text, or slices and integers, not {type(item).__name__}")
    return items


def _parse_text(text: str) -> _Part | _Extents | list[Any]:
    if match := _PART.fullmatch(" ".join(text.split())):
        part = _Part(int(match[1]), int(match[2]), int(match[3] or 0))
        if part.number >= part.of:
            raise ValueError(f"there is no '{text}': parts are numbered from 0")
        return part
    try:
        if not (text.startswith("[") and text.endswith("]")):
            return _Extents(text, parse_extents(text))
        items = tuple(map(_parse_item, text[1:-1].split(",")))
    except (TypeError, ValueError):
        forms = "'[0:8, :]', 'part 0 of 3 along axis 1' or TensorFlow's '0,8:-'"
        raise ValueError(f"'{text}' is not a region; write it like {forms}") from None
    return parse(items)


def _parse_item(text: str) -> Any:
    if ":" in text:
        return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
    return Ellipsis if text.strip() == "..." else int(text)


def resolve(region: Region, shape: Shape) -> tuple[Lattice, Shape]:
    """Return what a region selects, and the result's shape, in which an int has no axis."""
    if region is None:
        return lattices.whole(shape), shape
    items = _items(region, shape)
    lattice = tuple(map(_indices, items, shape))
    return lattice, tuple(len(own) for own, item in zip(lattice, items) if isinstance(item, slice))


def kept_axes(region: Region, shape: Shape) -> list[int]:
    """Return the axes that a region does not index with an integer."""
    return [axis for axis, item in enumerate(_items(region, shape)) if isinstance(item, slice)]


def _items(region: Region, shape: Shape) -> list[Any]:
    items = _as_index(parse(region), shape)
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1 or len(items) - len(dots) > len(shape):
        raise ValueError(f"the region {region} has too many axes for shape {list(shape)}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [slice(None)] * (len(shape) - len(items) + len(dots))
    return items


def _as_index(parsed: _Part | _Extents | list[Any], shape: Shape) -> list[Any]:
    if isinstance(parsed, _Part):
        number, count, axis = parsed
        # TensorFlow and PyTorch share out a remainder differently, so neither way is assumed.
        if not -len(shape) <= axis < len(shape) or shape[axis] % count:
            raise ValueError(f"shape {list(shape)} has no {count} equal parts along axis {axis}")
        size = shape[axis] // count
        return [slice(None)] * (axis % len(shape)) + [slice(number * size, (number + 1) * size)]
    if isinstance(parsed, _Extents):
        text, extents = parsed
        if len(extents) != len(shape) or any(a + n > size for (a, n), size in zip(extents, shape)):
            raise ValueError(f"the slice '{text}' does not fit shape {list(shape)}")
        return [slice(start, None if length < 0 else start + length) for start, length in extents]
    return parsed


def _indices(item: Any, size: int) -> range:
    if isinstance(item, slice):
        indices = range(size)[item]
        # A step that is never taken could be too large for a stride.
        return indices if len(indices) > 1 else lattices.ascending(indices)
    index = operator.index(item)
    if not -size <= index < size:
        raise ValueError(f"index {index} is outside an axis of size {size}")
    return range(index % size, index % size + 1)


def smallest_shape(region: Region, shape: Shape) -> Shape:
    """Return the least shape of which `region` selects a part of `shape`."""
    parsed = parse(region)
    if isinstance(parsed, _Part):
        axis = parsed.axis % max(len(shape), 1)
        return tuple(size * parsed.of if i == axis else size for i, size in enumerate(shape))
    if isinstance(parsed, _Extents):
        return tuple(start + max(n, size) for (start, n), size in zip(parsed.extents, shape))
    indices = sum(item is not Ellipsis and not isinstance(item, slice) for item in parsed)
    sizes, least = iter(shape), []
    for item in _items(region, (1,) * (len(shape) + indices)):
        count = next(sizes) if isinstance(item, slice) else 1
        item = item if isinstance(item, slice) else slice(item, None)
        skips_from_end = item.start is None and (item.step or 1) < -1
        if skips_from_end or min(item.start or 0, item.stop or 0) < 0:
            raise ValueError("a region cannot count from the end of a shape that is not known")
        low, high = _ends(item)
        length = max(0, (count - 1) * abs(item.step or 1) + 1)
        least.append(max(high, low + length))
    return tuple(least)


def stated_bounds(region: Region, rank: int) -> Box:
    """Return where a region starts and stops, with 0 for whatever depends on the shape."""
    parsed = parse(region)
    if isinstance(parsed, _Part):
        return ((0, 0),) * rank
    if isinstance(parsed, _Extents):
        return tuple((start, max(0, start + length)) for start, length in parsed.extents)
    items = _items(region, (1,) * rank)
    return tuple(_ends(i if isinstance(i, slice) else slice(i, i + 1)) for i in items)


def _ends(item: slice) -> tuple[int, int]:
    """Return a slice's lower and upper bound, or 0 for one that is open or counts from the end."""
    if (item.step or 1) > 0:
        return max(0, item.start or 0), max(0, item.stop or 0)
    low, high = (0 if end is None else max(0, end + 1) for end in (item.stop, item.start))
    return low, high
