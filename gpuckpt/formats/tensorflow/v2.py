"""TensorFlow's V2 format, the tensor bundle.

    PREFIX.index                 a table: the empty key holds a BundleHeaderProto, and each
                                 tensor's name a BundleEntryProto
    PREFIX.data-00000-of-00002   bare payloads, at any alignment

The entry of a sliced tensor lists its slices, and each of those has an entry under its slice key.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import BinaryIO

import numpy as np

from ...catalog import (
    Catalog,
    Decoder,
    Entry,
    Extent,
    Piece,
    Plains,
    Variable,
    decode_name,
    encode_name,
)
from ...catalog.sources import Source
from ...catalog.stream import Stream, raw_items
from ...core import dtypes, geometry
from ...core.crc import crc32c, mask, unmask
from ...core.errors import CheckpointError
from ...core.geometry import Box
from ...pb import checkpoint_pb2 as pb
from ...storage.files import LFS_POINTER
from ...storage.store import Store
from ..names import MAX_SHARDS, Location, data_paths
from . import object_graph, slices, wire
from .strings import joined_strings, variants, write_strings
from .table import MAX_METADATA, Table, write_table

_Stored = tuple[int, int, int, int]  # shard, offset, size, masked checksum
_Described = tuple[geometry.Shape, dtypes.DType, tuple[Box, ...]]
# Of an entry without slices: dtype, shape, shard, offset, size and checksum.
_PLAIN_FIELDS = list(enumerate([wire.VARINT, wire.SIZED, *[wire.VARINT] * 3, wire.FIXED32], 1))


class V2Catalog(Catalog):
    format = "tf"
    stamp_covers_data = True

    def __init__(self, store: Store, prefix: str) -> None:
        self.path = prefix + ".index"
        (index,) = store.files([self.path])
        try:
            items = Table(index).read_all()
        finally:
            index.close()
        header = wire.parse(pb.BundleHeaderProto, items.pop(b"", b""))
        slices.check_version(header.version)
        if not 0 < header.num_shards <= MAX_SHARDS and (items or header.num_shards):
            raise CheckpointError(f"it is not a V2 index: it counts {header.num_shards} shards")
        if header.endianness not in (header.LITTLE, header.BIG):
            raise CheckpointError(f"its byte order, {header.endianness}, is unknown")
        self._swap = header.endianness == header.BIG
        self.files = store.files(data_paths(prefix, header.num_shards))
        index.check_unchanged()  # else the data files may be those of a later save
        for file in self.files:
            # A pointer can be longer than the few bytes that it stands for.
            if 100 < file.size < 200 and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
                file.fault, file.size = file.error("").cause, 0
        self._items, self._values, is_slice = items, list(items.values()), slices.SLICE_KEY.match
        self._rows = {
            decode_name(key): row for row, key in enumerate(items) if key[0] or not is_slice(key)
        }
        self._stored: dict[str, _Stored | list[slices.Slice]] = {}
        # A model's layers are cut alike, and so have the same entries.
        self._sliced: dict[bytes, tuple[list[slices.Slice], _Described]] = {}
        self.names = self._rows.keys()

    def entry(self, name: str) -> Entry:
        value = self._values[self._rows[name]]
        if not (parsed := self._sliced.get(value)):
            proto = wire.parse(pb.BundleEntryProto, value)
            shape, dtype = slices.parse_shape(proto.shape), dtypes.from_enum(proto.dtype)
            if not proto.slices:
                self._stored[name] = proto.shard_id, proto.offset, proto.size, proto.crc32c
                return Entry(name, shape, dtype, (geometry.whole(shape),))
            stored = [slices.parse_slice(s) for s in proto.slices]
            boxes = tuple(slices.box_of(s, shape) for s in stored)
            parsed = self._sliced[value] = stored, (shape, dtype, boxes)
        self._stored[name] = parsed[0]
        return Entry(name, *parsed[1])

    def locate(self, entry: Entry, index: int) -> Piece:
        stored, box = self._stored[entry.name], entry.boxes[index]
        if isinstance(stored, list):
            stored = self._slice_entry(entry, stored[index], box)
        shard, offset, size, checksum = stored
        if not 0 <= shard < len(self.files):
            raise CheckpointError(f"it is said to lie in shard {shard} of {len(self.files)}")
        decoder = self._decoder(entry.dtype)
        return Piece(
            box, Extent(self.files[shard], offset, size, unmask(checksum)), 0, size, decoder
        )

    @cached_property
    def plains(self) -> Plains:
        if self._swap or not self._values:
            return super().plains
        data, starts, regular, fields = wire.columns(self._values, _PLAIN_FIELDS)
        _, (_, after_shape), *numbers = fields
        shards, offsets, sizes, checksums = (values for values, _ in numbers)
        # Few tensors differ in the bytes that give their dtype and shape.
        stops = np.where(regular, after_shape, starts)
        heads = list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))
        distinct = {head: index for index, head in enumerate(dict.fromkeys(heads))}
        indices = np.fromiter(map(distinct.__getitem__, heads), np.int64, len(heads))
        kinds = list(map(_kind, distinct))
        expected = np.array([dtype.plain_size(shape) for shape, dtype in kinds], np.int64)
        limits = np.array([*(file.size for file in self.files), 0]).take(shards, mode="clip")
        sizes *= regular & (sizes == expected[indices]) & (offsets <= limits - sizes)
        return Plains(self._rows, kinds, np.stack([indices, shards, offsets, sizes, checksums], 1))

    @property
    def stamp(self) -> bytes:
        return hashlib.sha256(b"".join([*self._items, *self._values])).digest()

    def variable(self, name: str) -> Variable:
        return self._variables.get(name) or Variable()

    @cached_property
    def _variables(self) -> dict[str, Variable]:
        # Listing must work without the data files, and `verify` reports a graph that is damaged.
        with contextlib.suppress(CheckpointError, KeyError):
            entry = self.entry(object_graph.KEY)
            if (entry.shape, entry.dtype.name) == ((), "string"):
                piece = self.locate(entry, 0)
                stream = Stream(piece.extent, verify=True)
                stream.enter(0, max(0, min(piece.size, MAX_METADATA)))
                ((stored,),) = joined_strings(stream, entry.dtype, 1, swap=self._swap)
                stream.finish()
                return object_graph.variables(stored, self.names)
        return {}

    def _slice_entry(self, entry: Entry, stored: slices.Slice, box: Box) -> _Stored:
        value = self._items.get(slices.slice_key(encode_name(entry.name), stored))
        if value is None:
            raise CheckpointError(f"the slice {geometry.describe(box)} is listed but not stored")
        proto = wire.parse(pb.BundleEntryProto, value)
        shape, dtype = slices.parse_shape(proto.shape), dtypes.from_enum(proto.dtype)
        if (shape, dtype) != (geometry.shape_of(box), entry.dtype):
            raise CheckpointError(
                f"the {entry.dtype.name} slice {geometry.describe(box)} is stored as "
                f"{dtype.name} {list(shape)}"
            )
        return proto.shard_id, proto.offset, proto.size, proto.crc32c

    def _decoder(self, dtype: dtypes.DType) -> Decoder | None:
        if dtype.name == "string":
            return partial(joined_strings, swap=self._swap)
        if dtype.name == "variant":
            if self._swap:
                raise CheckpointError("variants are not defined for a big-endian bundle")
            return variants
        return partial(raw_items, swap=self._swap) if self._swap or dtype.bits else None


def _kind(head: bytes) -> tuple[geometry.Shape, dtypes.DType]:
    try:
        proto = wire.parse(pb.BundleEntryProto, head)
        return slices.parse_shape(proto.shape), dtypes.from_enum(proto.dtype)
    except CheckpointError:
        return (0,), dtypes.BY_NAME["uint8"]  # it has no bytes, and so is not plain


def open_catalog(store: Store, location: Location) -> Catalog:
    return V2Catalog(store, location.path)


def write_data(
    out: BinaryIO, shard: int, parts: Sequence[tuple[Source, Box]]
) -> list[tuple[Source, Box, _Stored]]:
    """Write one data file, and return where each box went."""
    placed = []
    offset = 0
    for source, box in parts:
        if source.dtype.name == "string":
            crc = write_strings(out.write, source.quietly().blocks(box), source.blocks(box))
            size = out.tell() - offset
        else:
            crc = size = 0
            for block in source.blocks(box):
                crc = crc32c(block, crc)
                size += out.write(block.view(np.uint8).data)
        placed.append((source, box, (shard, offset, size, mask(crc))))
        offset += size
    return placed


def write_index(out: BinaryIO, shards: int, placed: Iterable[tuple[Source, Box, _Stored]]) -> None:
    entries: dict[bytes, pb.BundleEntryProto] = {}
    for source, box, (shard, offset, size, crc) in placed:
        key = name = encode_name(source.name)
        if box != geometry.whole(source.shape):
            stored = slices.slice_of(box, source.shape)
            key = slices.slice_key(name, stored)
            if name not in entries:
                entries[name] = _entry(source, source.shape)
            entries[name].slices.append(slices.slice_proto(stored))
        entries[key] = entry = _entry(source, geometry.shape_of(box))
        entry.shard_id, entry.offset, entry.size, entry.crc32c = shard, offset, size, crc
    header = pb.BundleHeaderProto(num_shards=shards, version=slices.VERSION)
    values = {key: proto.SerializeToString() for key, proto in [(b"", header), *entries.items()]}
    write_table(out, ((key, len(values[key]), [values[key]]) for key in sorted(values)))


def _entry(source: Source, shape: geometry.Shape) -> pb.BundleEntryProto:
    enum = source.dtype.enum
    return pb.BundleEntryProto(dtype=enum, shape=slices.encode_shape(shape))  # type: ignore[arg-type]
