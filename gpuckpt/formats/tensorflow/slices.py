"""What V1 and V2 share: shapes, slices, versions, and the table key of a slice.

    key     U(0) S(name) U(rank), then I(start) I(length) for each axis
    U(n)    a byte count, then n in big-endian order
    S(s)    the bytes, with 00 as 00 ff and ff as ff 00, then 00 01
    I(v)    the fewest k bytes that hold v in 7k bits, big-endian, with the top k bits inverted

A slice is a (start, length) pair for each axis, where (0, -1) is the whole axis. Keys tell that
from an explicit (0, n), so slices are kept as stored until their key is made.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from ...catalog import check_shape
from ...core.errors import CheckpointError
from ...core.geometry import Box, Shape
from ...pb.checkpoint_pb2 import VersionDef
from ...pb.tensor_pb2 import TensorShapeProto, TensorSliceProto
from .wire import parse

Slice: TypeAlias = tuple[tuple[int, int], ...]

FULL = (0, -1)
VERSION = VersionDef(producer=1)
SLICE_KEY = re.compile(rb"\x00(?:[^\x00\xff]++|\x00\xff|\xff\x00)*+\x00\x01")


def check_version(version: VersionDef) -> None:
    if version.producer < 0 or version.min_consumer > 1 or 1 in version.bad_consumers:
        raise CheckpointError(
            f"its format version (producer {version.producer}, min_consumer "
            f"{version.min_consumer}) rules out readers of version 1"
        )


@lru_cache(maxsize=4096)
def parse_shape(stored: bytes) -> Shape:
    return check_shape([dim.size for dim in parse(TensorShapeProto, stored).dim])


def shape_proto(shape: Iterable[int]) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


@lru_cache(maxsize=4096)
def encode_shape(shape: Shape) -> bytes:
    return shape_proto(shape).SerializeToString()


def parse_slice(proto: TensorSliceProto) -> Slice:
    return tuple((e.start, e.length if e.HasField("length") else -1) for e in proto.extent)


def slice_proto(stored: Slice) -> TensorSliceProto:
    extent = TensorSliceProto.Extent
    return TensorSliceProto(
        extent=[extent() if e == FULL else extent(start=e[0], length=e[1]) for e in stored]
    )


def slice_text(stored: Slice) -> str:
    return ":".join("-" if extent == FULL else f"{extent[0]},{extent[1]}" for extent in stored)


@lru_cache(maxsize=4096)
def box_of(stored: Slice, shape: Shape) -> Box:
    """Return the box that a slice selects, or raise if it does not fit `shape`."""
    if len(stored) != len(shape) or not all(
        (start, length) == FULL or 0 <= start < start + length <= size
        for (start, length), size in zip(stored, shape)
    ):
        raise CheckpointError(f"the slice '{slice_text(stored)}' does not fit shape {list(shape)}")
    return tuple((0, size) if e == FULL else (e[0], e[0] + e[1]) for e, size in zip(stored, shape))


@lru_cache(maxsize=4096)
def slice_of(box: Box, shape: Shape) -> Slice:
    return tuple(FULL if (a, b) == (0, size) else (a, b - a) for (a, b), size in zip(box, shape))


def slice_key(name: bytes, stored: Slice) -> bytes:
    return key_head(name) + key_tail(stored)


def key_head(name: bytes) -> bytes:
    if 0x00 in name or 0xFF in name:
        name = b"\xff\x00".join(run.replace(b"\x00", b"\x00\xff") for run in name.split(b"\xff"))
    return b"\x00" + name + b"\x00\x01"


@lru_cache(maxsize=4096)
def key_tail(stored: Slice) -> bytes:
    rank = bytes([1, len(stored)]) if stored else b"\x00"
    return rank + b"".join(_signed(start) + _signed(length) for start, length in stored)


@lru_cache(maxsize=4096)
def _signed(value: int) -> bytes:
    size = max(value, ~value).bit_length() // 7 + 1
    top = (1 << size) - 1 << 7 * size
    return (value % (1 << 8 * size) ^ top).to_bytes(size, "big")
