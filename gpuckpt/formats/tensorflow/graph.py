"""Tensors that are whole TensorProtos: the constants of a frozen GraphDef.

    GraphDef{1 node: NodeDef{1 name, 2 op, 5 attr{1 key, 2 AttrValue{8 tensor: TensorProto}}}}

The file is walked in place, so weights are never copied through protobuf. It has no checksums.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property

from ...catalog import Catalog, Extent, Kind, Piece, SlicewiseCatalog, decode_name
from ...core import dtypes
from ...core.errors import CheckpointError
from ...storage.files import Bytes, File, FileView
from ...storage.store import Store
from ..names import Location
from . import slices, wire
from .tensor_proto import locate_values

# One stored value may stand for a tensor of any size, as in an initialiser of zeros.
MAX_FILLED = 1 << 32  # bytes in all, for one file
_MAX_TEXT = 1 << 16  # for a name or a shape
_PAGE = 1 << 14


class ProtoCatalog(SlicewiseCatalog):
    """The TensorProtos at known ranges of a file."""

    format = "tf-graph"
    has_checksums = False

    def __init__(self, file: File, ranges: Mapping[str, tuple[int, int]]) -> None:
        self.path, self.files = file.path, [file]
        self.names = dict(zip(ranges, itertools.count()))
        self._ranges = ranges
        self._data = FileView(file, 0, file.size)

    def kind_of(self, name: str) -> Kind:
        enum, shape = 0, b""
        for number, kind, start, stop in wire.fields(self._data, *self._ranges[name]):
            if (number, kind) == (1, wire.VARINT):
                enum = wire.read_varint(self._data[start:stop])[0]
            elif (number, kind) == (2, wire.SIZED):
                shape += _text(self._data, start, stop)
            elif number > 2 and enum and shape:
                break  # the values follow, perhaps as millions of fields
        return Kind.whole(slices.parse_shape(shape), dtypes.from_enum(enum))

    def piece(self, row: int, index: int) -> Piece:
        file, kind, (start, stop) = (
            self.files[0],
            self.kind_at(row),
            self._ranges[self.listing[row]],
        )
        if self._filled(row) and self._all_filled > MAX_FILLED:
            raise CheckpointError(
                f"the file expands {self._all_filled:,} bytes from repeated values, and the "
                f"limit is {MAX_FILLED:,}"
            )
        extent, data = Extent(file, start, stop - start), FileView(file, start, stop - start)
        return locate_values(extent, data, 0, len(data), kind.dtype, kind.boxes[0], fills=True)

    def _filled(self, row: int) -> int:
        kind, (start, stop) = self.kind_at(row), self._ranges[self.listing[row]]
        count = math.prod(kind.shape)
        return count * kind.dtype.numpy.itemsize if count > stop - start else 0

    @cached_property
    def _all_filled(self) -> int:
        return sum(
            self._filled(row) for row in self.names.values() if row not in self.tensors.faults
        )


def may_be_graph(file: File) -> bool:
    """Say whether a file starts with a node that has a name, then an op."""
    head = file.read(0, min(file.size, 1024)) if file.size else b""
    try:
        number, kind, used, _ = wire.read_header(head)
        inner, inner_kind, inner_used, size = wire.read_header(head[used:])
    except CheckpointError:
        return False
    named = (number, kind) == (inner, inner_kind) == (1, wire.SIZED)
    return named and head[used + inner_used + size :].startswith(b"\x12")


def open_catalog(store: Store, location: Location) -> Catalog:
    (file,) = store.files([location.path])
    ranges = {}
    for name, where in _constants(file):
        if name in ranges:
            raise CheckpointError("two nodes have this name", tensor=name)
        ranges[name] = where
    return ProtoCatalog(file, dict(sorted(ranges.items())))


def _text(data: Bytes, start: int, stop: int) -> bytes:
    if stop - start > _MAX_TEXT:
        raise CheckpointError(f"a name or shape exceeds the limit of {_MAX_TEXT:,} bytes")
    return data[start:stop]


def _constants(file: File) -> Iterator[tuple[str, tuple[int, int]]]:
    data, position = FileView(file, 0, file.size, _PAGE), 0
    while position < file.size:
        number, kind, used, size = wire.read_header(data[position : position + 20])
        position += used + size
        if position > file.size:
            raise file.too_short(position)
        if (number, kind) != (1, wire.SIZED):
            continue
        parts: dict[int, list[tuple[int, int]]] = {}
        for number, kind, start, stop in wire.fields(data, position - size, position):
            if kind == wire.SIZED:
                parts.setdefault(number, []).append((start, stop))
        name, op = (_text(data, *parts.get(number, [(0, 0)])[-1]) for number in (1, 2))
        if op == b"Const":
            value = (0, 0)  # if the attribute is absent, the tensor fails for having no dtype
            for attr in parts.get(5, ()):
                if _text(data, *wire.submessage(data, *attr, 1)) == b"value":
                    value = wire.submessage(data, *wire.submessage(data, *attr, 2), 8)
            yield decode_name(name), value
