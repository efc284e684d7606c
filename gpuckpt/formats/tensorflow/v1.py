"""TensorFlow's V1 format: one table, or several as shards.

    empty key  SavedTensorSlices{meta}: each tensor's shape, dtype and the slices in this file
    slice key  SavedTensorSlices{data: SavedSlice{data: TensorProto}}: the values of one slice

The only checksum is that of a table block, which small tensors share.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol

from ...catalog import Catalog, Entry, Extent, Piece, decode_name, encode_name, gather_shards
from ...catalog.sources import Source
from ...core import dtypes
from ...core.errors import CheckpointError
from ...core.geometry import Box, describe, volume
from ...pb import checkpoint_pb2 as pb
from ...storage.files import File
from ...storage.store import Store
from ..names import Location
from . import slices, wire
from .table import Table, write_table
from .tensor_proto import is_varint, locate_values, typed_field

_DATA, _VALUES = 2, 3  # SavedTensorSlices.data and SavedSlice.data
_MAX_RECORD = (1 << 31) - 1024  # protobuf's limit, less room for the fields around the values
# The types that TensorFlow can restore from this format.
WRITABLE = frozenset(
    "float16 float32 float64 complex64 complex128 bool string "  # noqa: SIM905
    "int8 int16 int32 int64 uint8 uint16 qint8 quint8 qint32".split()
)


class Shard(Protocol):
    """What is needed of a table."""

    file: File

    def get(self, key: bytes) -> bytes | None: ...

    def find(self, key: bytes) -> tuple[Extent, wire.Bytes, int, int] | None: ...


def _read_meta(value: bytes | None) -> pb.SavedTensorSliceMeta:
    """Parse the value of a shard's empty key."""
    record = wire.parse(pb.SavedTensorSlices, value or b"")
    if not record.HasField("meta"):
        raise CheckpointError(
            "the table has no list of tensors; if it is a V2 index, its name must end in .index"
        )
    slices.check_version(record.meta.versions)
    return record.meta


def open_shard(file: File) -> Table:
    return Table(file, _promised)


def _promised(meta: bytes) -> int:
    """Return the fewest bytes that can hold what a shard lists."""
    size = len(meta)
    for tensor in _read_meta(meta).tensor:
        shape, dtype = slices.parse_shape(tensor.shape), dtypes.from_enum(tensor.type)
        count = sum(volume(slices.box_of(slices.parse_slice(s), shape)) for s in tensor.slice)
        size += count * (1 if is_varint(dtype) or dtype.numpy.hasobject else dtype.numpy.itemsize)
    return size


class V1Catalog(Catalog):
    format = "tf-v1"

    def __init__(
        self, store: Store, path: str, files: Sequence[File], open_table: Callable[[File], Shard]
    ) -> None:
        def read(file: File) -> tuple[Shard, pb.SavedTensorSliceMeta]:
            table = open_table(file)
            return table, _read_meta(table.get(b""))

        self.path, self.files = path, files
        self._listings: dict[str, list[tuple[Shard, pb.SavedSliceMeta]]] = {}
        self._slices: dict[str, list[tuple[Shard, slices.Slice]]] = {}
        shards, self.damage = gather_shards(store, path, files, read)
        for table, meta in shards:
            for tensor in meta.tensor:
                if tensor.slice:
                    self._listings.setdefault(decode_name(tensor.name), []).append((table, tensor))
        self.names = dict.fromkeys(sorted(self._listings))

    def entry(self, name: str) -> Entry:
        listings = self._listings[name]
        kinds = [(slices.parse_shape(t.shape), dtypes.from_enum(t.type)) for _, t in listings]
        shape, dtype = kinds[0]
        for (table, _), (other_shape, other_dtype) in zip(listings, kinds):
            if (other_shape, other_dtype) != (shape, dtype):
                raise CheckpointError(
                    f"it is {other_dtype.name} {list(other_shape)} here, but {dtype.name} "
                    f"{list(shape)} in {listings[0][0].file.path}; are two saves mixed?",
                    table.file.path,
                )
        stored = [(table, slices.parse_slice(s)) for table, t in listings for s in t.slice]
        self._slices[name] = stored
        return Entry(name, shape, dtype, tuple(slices.box_of(s, shape) for _, s in stored))

    def holders(self, name: str) -> Sequence[File]:
        return [table.file for table, _ in self._listings[name]]

    def stored_slices(self, entry: Entry) -> list[tuple[slices.Slice, str]]:
        """Return each of an entry's boxes as it is spelled in its file, with that file."""
        return [(stored, table.file.path) for table, stored in self._slices[entry.name]]

    def locate(self, entry: Entry, index: int) -> Piece:
        table, stored = self._slices[entry.name][index]
        try:
            found = table.find(slices.slice_key(encode_name(entry.name), stored))
            if not found:
                where = describe(entry.boxes[index])
                raise CheckpointError(f"damaged data: the slice {where} is listed but not stored")
            extent, block, start, stop = found
            start, stop = wire.submessage(block, start, stop, _DATA)
            start, stop = wire.submessage(block, start, stop, _VALUES)
            return locate_values(extent, block, start, stop, entry.dtype, entry.boxes[index])
        except CheckpointError as error:
            raise error.at(table.file.path) from None


def open_catalog(store: Store, location: Location) -> Catalog:
    return V1Catalog(store, location.path, store.files(location.files), open_shard)


def write_shard(out: BinaryIO, parts: Sequence[tuple[Source, Box]]) -> None:
    """Write one V1 file that holds the given boxes."""
    tensors: dict[str, pb.SavedSliceMeta] = {}
    keyed = {}
    for source, box in parts:
        name, stored = encode_name(source.name), slices.slice_of(box, source.shape)
        if source.name not in tensors:
            shape, enum = slices.encode_shape(source.shape), source.dtype.enum
            tensors[source.name] = pb.SavedSliceMeta(name=name, shape=shape, type=enum)  # type: ignore[arg-type]
        tensors[source.name].slice.append(slices.slice_proto(stored))
        keyed[slices.slice_key(name, stored)] = source, box
    listing = pb.SavedTensorSliceMeta(tensor=tensors.values(), versions=slices.VERSION)
    meta = pb.SavedTensorSlices(meta=listing).SerializeToString()
    records = ((key, *_record(*keyed[key])) for key in sorted(keyed))
    write_table(out, itertools.chain([(b"", len(meta), [meta])], records))


def _record(source: Source, box: Box) -> tuple[int, Iterator[Any]]:
    """Return the size and the parts of a slice's table value."""
    size, values = typed_field(source, box)
    stored = slices.slice_proto(slices.slice_of(box, source.shape))
    label = pb.SavedSlice(name=encode_name(source.name), slice=stored).SerializeToString()
    head = label + wire.sized_header(_VALUES, size)
    head = wire.sized_header(_DATA, len(head) + size) + head
    if len(head) + size > _MAX_RECORD:
        raise ValueError(
            f"tensor {source.name!r}: a V1 slice holds under 2 GiB, and this one takes "
            f"{size:,} bytes; give it more partitions, or use format='tf'"
        )
    return len(head) + size, itertools.chain([head], values)
