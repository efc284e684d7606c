"""Decodes the BundleEntryProtos of a V2 index into columns.

Nearly all have the same six fields, which are read side by side. Protobuf then sees only each
distinct dtype and shape, and each distinct entry of another form, such as a list of slices.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ...catalog import FAULTY, Kind
from ...core import dtypes, geometry
from ...core.columns import Column, column, numbered
from ...core.crc import unmask
from ...core.errors import CheckpointError
from ...pb.checkpoint_pb2 import BundleEntryProto
from . import slices, wire

# dtype, shape, shard, offset, size and checksum
FIELDS = list(enumerate([wire.VARINT, wire.SIZED, *[wire.VARINT] * 3, wire.FIXED32], 1))
_FEW = 100  # for fewer entries, numpy's fixed costs exceed protobuf's work


class Entries:
    """`table` has each entry's kind, shard, offset, size and unmasked checksum."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self.kinds: list[Kind] = []
        self.faults: dict[int, CheckpointError] = {}  # by kind
        # For each sliced kind: the end of each slice's key, and the kind that its entry must have.
        self.listed: dict[int, list[tuple[bytes, int]]] = {}
        self._whole: dict[tuple[geometry.Shape, dtypes.DType], int] = {}

        self.table = self._parse_each(values) if len(values) < _FEW else self._side_by_side(values)
        self.table[:, 4] = unmask(self.table[:, 4])
        self.kind = self.table[:, 0].copy()
        self.is_sliced = np.array(
            [number in self.listed for number in range(len(self.kinds))], bool
        )

    def _side_by_side(self, values: Sequence[bytes]) -> Column:
        read = wire.columns(values, FIELDS)
        _, shape, *numbers = read.fields
        stops = np.where(read.is_regular, shape.stops, read.stops)
        heads, head = numbered(
            map(read.data.__getitem__, map(slice, read.starts.tolist(), stops.tolist()))
        )
        table: Column = self._parse_each(heads)[head]
        for index, field in enumerate(numbers, 1):
            np.copyto(table[:, index], field.values, where=read.is_regular)
        return table

    def _parse_each(self, messages: Sequence[bytes]) -> Column:
        return column(itertools.chain.from_iterable(map(self._parse, messages))).reshape(-1, 5)

    def _parse(self, message: bytes) -> tuple[int, int, int, int, int]:
        try:
            proto = wire.parse(BundleEntryProto, message)
            shape, dtype = slices.parse_shape(proto.shape), dtypes.from_enum(proto.dtype)
            if not proto.slices:
                kind = self._whole_kind(shape, dtype)
                return kind, proto.shard_id, proto.offset, proto.size, proto.crc32c
            stored = [slices.parse_slice(each) for each in proto.slices]
            boxes = tuple(slices.box_of(each, shape) for each in stored)
        except CheckpointError as error:
            self.faults[len(self.kinds)] = error.detached()
            return self._add(FAULTY), 0, 0, 0, 0
        expected = [self._whole_kind(geometry.shape_of(box), dtype) for box in boxes]
        self.listed[len(self.kinds)] = list(zip(map(slices.key_tail, stored), expected))
        return self._add(Kind(shape, dtype, boxes)), 0, 0, 0, 0

    def _whole_kind(self, shape: geometry.Shape, dtype: dtypes.DType) -> int:
        if (shape, dtype) not in self._whole:
            self._whole[shape, dtype] = self._add(Kind.whole(shape, dtype))
        return self._whole[shape, dtype]

    def _add(self, kind: Kind) -> int:
        self.kinds.append(kind)
        return len(self.kinds) - 1
