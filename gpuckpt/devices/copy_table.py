"""Builds the table that drives `kernels/scatter.cu`, which documents its records."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ..core.dtypes import FLOATS, Array, NumpyDType
from ..core.geometry import Shape, row_major
from ..engine.plan import Remapped

THREADS = 256
_UNITS_PER_BLOCK = 4 * THREADS
_TILE = 32
_WORTH_A_TILE = 8  # along a shorter axis, most of a tile's threads would idle
_WIDEST = 16
_COPY = struct.Struct("<QQQII")

_Axis: TypeAlias = tuple[int, int, int]  # size, source stride, target stride


class Layout(NamedTuple):
    """How the kernel walks one copy. Copies of the same shape and alignment share one."""

    record: bytes
    blocks: int
    flat_bytes: int  # the copy's size if it is a plain memcpy, else 0


# The addresses of the source, of the target and of a remapped axis's rows (or 0), and the layout.
Transfer: TypeAlias = tuple[int, int, int, Layout]
_Side: TypeAlias = tuple[NumpyDType, Shape, int]  # dtype, strides, address modulo 16


class Table(NamedTuple):
    data: bytes
    copies: int
    blocks: int


def transfer(source: int, dtype: NumpyDType, strides: Shape | None, target: Array) -> Transfer:
    """Describe a copy from items at a device address into a destination that is not empty."""
    shape, remapped, rows = target.shape, None, 0
    if isinstance(target, Remapped):
        target, remapped, rows = target.array, target.axis, target.rows.data.ptr
    address = target.data.ptr
    strides = row_major(shape, dtype.itemsize) if strides is None else strides
    sides = (dtype, strides, source % _WIDEST), (target.dtype, target.strides, address % _WIDEST)
    return source, address, rows, _layout(shape, *sides, remapped)


@lru_cache(maxsize=4096)
def _layout(shape: Shape, source: _Side, target: _Side, remapped: int | None) -> Layout:
    source_type, source_strides, source_at = source
    target_type, target_strides, target_at = target
    axes = list(zip(shape, source_strides, target_strides))
    outermost = [] if remapped is None else [axes.pop(remapped)]
    cast = source_type != target_type
    # The innermost axis is dense on both sides. It counts items for a cast, and else bytes.
    run = (1, source_type.itemsize, target_type.itemsize) if cast else (source_type.itemsize, 1, 1)
    (length, source_item, target_item), *axes = _merge(run, axes)
    axes += outermost
    flat_bytes = 0 if cast or axes else length

    source_steps = math.gcd(source_at, *(axis[1] for axis in axes))
    target_steps = math.gcd(target_at, *(axis[2] for axis in axes))
    for width in (4, 1) if cast else (16, 8, 4, 2, 1):
        source_unit, target_unit = width * source_item, width * target_item
        if not (
            length % width
            or source_steps % min(source_unit, _WIDEST)
            or target_steps % min(target_unit, _WIDEST)
        ):
            break
    else:
        raise ValueError(f"a {target_type} array on a GPU must be aligned to its item size")
    operation = width
    if cast:
        pair = 4 * FLOATS.index(source_type.name) + FLOATS.index(target_type.name)
        operation = 32 + pair + (16 if width == 4 else 0)

    tiled = False
    if length > width or not axes:
        axes.insert(0, (length // width, source_unit, target_unit))
    elif width <= (1 if cast else 8) and not outermost:
        dense = min(range(len(axes)), key=lambda index: abs(axes[index][1]))
        tiled = (
            dense > 0 and axes[dense][1] != 0 and min(axes[0][0], axes[dense][0]) >= _WORTH_A_TILE
        )
        if tiled:
            axes.insert(1, axes.pop(dense))

    sizes = [axis[0] for axis in axes]
    units = math.prod(sizes)
    if tiled:
        blocks = -(-sizes[0] // _TILE) * -(-sizes[1] // _TILE) * math.prod(sizes[2:])
    else:
        blocks = -(-units // _UNITS_PER_BLOCK)
    words = [word for axis in axes for word in axis]
    record = struct.pack(f"<IIIi{len(words)}q", operation, tiled, len(axes), units, *words)
    return Layout(record, blocks, flat_bytes)


def _merge(run: _Axis, axes: list[_Axis]) -> list[_Axis]:
    """Order axes from the target's innermost outwards, joining those dense on both sides."""
    merged = [run]
    for axis in sorted(axes, key=lambda axis: abs(axis[2])):
        size, source_stride, target_stride = merged[-1]
        if axis[1:] == (size * source_stride, size * target_stride):
            merged[-1] = size * axis[0], source_stride, target_stride
        elif axis[0] > 1:
            merged.append(axis)
    return merged


def tables(transfers: Sequence[Transfer], room: int) -> Iterator[Table]:
    """Yield the table for some transfers, or several if one would exceed `room` bytes."""
    start = _COPY.size * len(transfers)
    layouts, places, records, blocks = bytearray(), dict[bytes, int](), [], 0
    for source, target, rows, (record, count, _) in transfers:
        if record not in places:
            places[record] = start + len(layouts)
            layouts += record
        records.append(_COPY.pack(source, target, rows, blocks, places[record]))
        blocks += count
    if start + len(layouts) <= room:
        yield Table(b"".join(records) + layouts, len(transfers), blocks)
    else:
        yield from tables(transfers[: len(transfers) // 2], room)
        yield from tables(transfers[len(transfers) // 2 :], room)
