"""Builds the table that drives `kernels/scatter.cu`, which documents its records."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...core.dtypes import FLOATS, byte_values
from ..base import Move
from ..patterns import Axis, Pattern, continues

THREADS = 256
_UNITS_PER_BLOCK = 4 * THREADS
_TILE = 32
_WORTH_A_TILE = 8  # along a shorter axis, most of a tile's threads would idle
_WIDEST = 16
_CAST, _BY_FOUR = 32, 32  # added to the number of a conversion, to make an operation
_DEQUANTISE = 16  # added to the number of a float, to make a conversion
_COPY = struct.Struct("<QQQQII")


class Layout(NamedTuple):
    """How the kernel walks one copy. Copies of the same pattern and alignment share one."""

    record: bytes
    blocks: int


class Constants(NamedTuple):
    """The device's copies of what a plan's patterns index."""

    rows: int = 0
    scales: int = 0
    first_scales: Sequence[int] = ()  # for each use


class Table(NamedTuple):
    data: bytes
    copies: int
    blocks: int


def _conversion(pattern: Pattern) -> int:
    if pattern.first_scale is not None:
        return _DEQUANTISE + FLOATS.index(pattern.target_type.name)
    return 4 * FLOATS.index(pattern.source_type.name) + FLOATS.index(pattern.target_type.name)


def casts_of(patterns: Iterable[Pattern]) -> int:
    """Return a bit for each conversion that the patterns make."""
    casts = {(p.source_type, p.target_type): p for p in patterns if p.source_type != p.target_type}
    return sum(1 << _conversion(pattern) for pattern in casts.values())


def tables(moves: Sequence[Move], shift: int, constants: Constants, room: int) -> Iterator[Table]:
    """Yield the table for some moves, or several if one would exceed `room` bytes.

    `shift` is added to the addresses of the sources.
    """
    start = _COPY.size * len(moves)
    layouts, records, blocks = bytearray(), [], 0
    places: dict[bytes, int] = {}
    last, pack = None, _COPY.pack
    for pattern, source, target, _, use in moves if start < room else ():
        source += shift
        if (kind := (pattern, source % _WIDEST, target % _WIDEST)) != last:  # neighbours are alike
            last, (record, own_blocks) = kind, layout_of(*kind)
            lookup = constants.rows + 8 * pattern.remap[1] if pattern.remap else 0
            if (place := places.get(record)) is None:
                place = places[record] = start + len(layouts)
                layouts += record
        if pattern.first_scale is not None:
            lookup = constants.scales + 4 * (constants.first_scales[use] + pattern.first_scale)
        records.append(pack(source, target, lookup, use, blocks, place))
        blocks += own_blocks
    if len(moves) == 1 and start + len(layouts) > room:
        raise ValueError("the table's room is too small for one copy")
    if records and start + len(layouts) <= room:
        yield Table(b"".join(records) + layouts, len(moves), blocks)
    else:
        yield from tables(moves[: len(moves) // 2], shift, constants, room)
        yield from tables(moves[len(moves) // 2 :], shift, constants, room)


@lru_cache(maxsize=4096)
def layout_of(pattern: Pattern, source_at: int, target_at: int) -> Layout:
    """`source_at` and `target_at` are the addresses modulo the widest access."""
    axes = pattern.axes()
    outermost = [axes.pop(pattern.remap[0])] if pattern.remap else []
    source_item, target_item = pattern.source_type.itemsize, pattern.target_type.itemsize
    is_cast = pattern.source_type != pattern.target_type
    # The innermost axis is dense on both sides. It counts items for a cast, and else bytes.
    run = Axis(1, source_item, target_item) if is_cast else Axis(source_item, 1, 1)
    run, *axes = _merged(run, axes)
    axes += outermost

    source_steps = math.gcd(source_at, *(axis.source for axis in axes))
    target_steps = math.gcd(target_at, *(axis.target for axis in axes))
    for width in (4, 1) if is_cast else (16, 8, 4, 2, 1):
        unit = Axis(run.size // width, width * run.source, width * run.target)
        if (
            run.size % width == 0
            and source_steps % min(unit.source, _WIDEST) == 0
            and target_steps % min(unit.target, _WIDEST) == 0
        ):
            break
    else:
        raise ValueError(f"a {pattern.target_type} array on a GPU must be aligned to its item size")
    operation = _CAST + _conversion(pattern) + _BY_FOUR * (width == 4) if is_cast else width

    tiled = False
    if unit.size > 1 or not axes:
        axes.insert(0, unit)
    elif width <= (1 if is_cast else 8) and not outermost and pattern.first_scale is None:
        dense = min(range(len(axes)), key=lambda index: abs(axes[index].source))
        is_large = min(axes[0].size, axes[dense].size) >= _WORTH_A_TILE
        tiled = dense > 0 and axes[dense].source != 0 and is_large
        if tiled:
            axes.insert(1, axes.pop(dense))

    sizes = [axis.size for axis in axes]
    units = math.prod(sizes)
    if tiled:
        blocks = -(-sizes[0] // _TILE) * -(-sizes[1] // _TILE) * math.prod(sizes[2:])
    else:
        blocks = -(-units // _UNITS_PER_BLOCK)
    words = [word for axis in axes for word in (axis.size, axis.source, axis.target, axis.scale)]
    record = struct.pack(f"<IIIi{len(words)}q", operation, tiled, len(axes), units, *words)
    if pattern.first_scale is not None:
        record += byte_values(pattern.source_type).tobytes()
    return Layout(record, blocks)


def _merged(run: Axis, axes: list[Axis]) -> list[Axis]:
    """Order axes from the target's innermost outwards, joining those dense on both sides."""
    merged = [run]
    for axis in sorted(axes, key=lambda axis: abs(axis.target)):
        inner = merged[-1]
        if continues(axis, inner):
            merged[-1] = inner._replace(size=inner.size * axis.size)
        else:
            merged.append(axis)
    return merged
