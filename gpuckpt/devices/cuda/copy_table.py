"""Builds the table that drives `kernels/scatter.cu`, which documents its records."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...core.dtypes import FLOATS
from ..base import Move
from ..patterns import Axis, Pattern

THREADS = 256
_UNITS_PER_BLOCK = 4 * THREADS
_TILE = 32
_WORTH_A_TILE = 8  # along a shorter axis, most of a tile's threads would idle
_WIDEST = 16
_CAST, _BY_FOUR = 32, 16  # added to the number of a pair of types, to make an operation
_COPY = struct.Struct("<QQQQII")


class Layout(NamedTuple):
    """How the kernel walks one copy. Copies of the same pattern and alignment share one."""

    record: bytes
    blocks: int


class Table(NamedTuple):
    data: bytes
    copies: int
    blocks: int


def _pair(pattern: Pattern) -> int:
    return 4 * FLOATS.index(pattern.source_type.name) + FLOATS.index(pattern.target_type.name)


def casts_of(patterns: Iterable[Pattern]) -> int:
    """Return a bit for each pair of types that the patterns cast between."""
    casts = {(p.source_type, p.target_type): p for p in patterns if p.source_type != p.target_type}
    return sum(1 << _pair(pattern) for pattern in casts.values())


def tables(moves: Sequence[Move], shift: int, rows: int, room: int) -> Iterator[Table]:
    """Yield the table for some moves, or several if one would exceed `room` bytes.

    `shift` is added to the addresses of the sources, and `rows` is the address of the plan's rows.
    """
    start = _COPY.size * len(moves)
    layouts, records, blocks = bytearray(), [], 0
    places: dict[bytes, int] = {}
    last, pack = None, _COPY.pack
    for pattern, source, target, _, tensor in moves if start < room else ():
        source += shift
        if (kind := (pattern, source % _WIDEST, target % _WIDEST)) != last:  # neighbours are alike
            last, (record, own_blocks) = kind, layout_of(*kind)
            own_rows = rows + 8 * pattern.remap[1] if pattern.remap else 0
            if (place := places.get(record)) is None:
                place = places[record] = start + len(layouts)
                layouts += record
        records.append(pack(source, target, own_rows, tensor, blocks, place))
        blocks += own_blocks
    if records and start + len(layouts) <= room:
        yield Table(b"".join(records) + layouts, len(moves), blocks)
    else:
        yield from tables(moves[: len(moves) // 2], shift, rows, room)
        yield from tables(moves[len(moves) // 2 :], shift, rows, room)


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
    operation = _CAST + _pair(pattern) + _BY_FOUR * (width == 4) if is_cast else width

    tiled = False
    if unit.size > 1 or not axes:
        axes.insert(0, unit)
    elif width <= (1 if is_cast else 8) and not outermost:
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
    words = [word for axis in axes for word in (axis.size, axis.source, axis.target)]
    record = struct.pack(f"<IIIi{len(words)}q", operation, tiled, len(axes), units, *words)
    return Layout(record, blocks)


def _merged(run: Axis, axes: list[Axis]) -> list[Axis]:
    """Order axes from the target's innermost outwards, joining those dense on both sides."""
    merged = [run]
    for axis in sorted(axes, key=lambda axis: abs(axis.target)):
        inner = merged[-1]
        if axis.source == inner.size * inner.source and axis.target == inner.size * inner.target:
            merged[-1] = Axis(inner.size * axis.size, inner.source, inner.target)
        else:
            merged.append(axis)
    return merged
