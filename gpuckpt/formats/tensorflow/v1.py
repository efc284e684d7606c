"""TensorFlow's V1 format: one table, or several as shards.

    empty key  SavedTensorSlices{meta}: each tensor's shape, dtype and the slices in this file
    slice key  SavedTensorSlices{data: SavedSlice{data: TensorProto}}: the values of one slice

The only checksum is that of a table block, which small tensors share.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, TypeAlias

from ...catalog import (
    Catalog,
    Kind,
    Piece,
    SlicewiseCatalog,
    decode_name,
    encode_name,
    gather_shards,
)
from ...core import dtypes
from ...core.errors import CheckpointError
from ...core.geometry import describe, volume
from ...pb import checkpoint_pb2 as pb
from ...storage.files import File
from ...storage.store import Store
from ..names import Location
from . import slices, wire
from .table import Found, Table
from .tensor_proto import is_varint, locate_values

DATA, VALUES = 2, 3  # SavedTensorSlices.data and SavedSlice.data


class Shard(Protocol):
    """What is needed of a table."""

    file: File

    def __hash__(self) -> int: ...

    def get(self, key: bytes) -> bytes | None: ...

    def find(self, key: bytes) -> Found | None: ...


_Listing: TypeAlias = tuple[Shard, bytes]  # with a SavedSliceMeta that has no name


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


def _describe(listings: tuple[_Listing, ...]) -> tuple[Kind, list[tuple[Shard, slices.Slice]]]:
    """Return a tensor's kind, and the shard and the spelling of each of its boxes."""
    metas = [(table, wire.parse(pb.SavedSliceMeta, stored)) for table, stored in listings]
    kinds = [(slices.parse_shape(meta.shape), dtypes.from_enum(meta.type)) for _, meta in metas]
    shape, dtype = kinds[0]
    for (table, _), (other_shape, other_dtype) in zip(listings, kinds):
        if (other_shape, other_dtype) != (shape, dtype):
            raise CheckpointError(
                f"it is {other_dtype.name} {list(other_shape)} here, but {dtype.name} "
                f"{list(shape)} in {listings[0][0].file.path}; are two saves mixed?",
                table.file.path,
            )
    stored = [(table, slices.parse_slice(each)) for table, meta in metas for each in meta.slice]
    return Kind(shape, dtype, tuple(slices.box_of(each, shape) for _, each in stored)), stored


class V1Catalog(SlicewiseCatalog):
    format = "tf-v1"

    def __init__(
        self, store: Store, path: str, files: Sequence[File], open_table: Callable[[File], Shard]
    ) -> None:
        def read(file: File) -> tuple[Shard, pb.SavedTensorSliceMeta]:
            table = open_table(file)
            return table, _read_meta(table.get(b""))

        self.path, self.files = path, files
        self._listings: dict[str, list[_Listing]] = {}
        self._slices: dict[str, list[tuple[Shard, slices.Slice]]] = {}
        self._describe = cache(_describe)
        shards, self.damage = gather_shards(store, path, files, read)
        for table, meta in shards:
            for tensor in meta.tensor:
                if tensor.slice:
                    listings = self._listings.setdefault(decode_name(tensor.name), [])
                    tensor.name = b""  # so that tensors of one kind have equal listings
                    listings.append((table, tensor.SerializeToString()))
        self.names = dict(zip(sorted(self._listings), itertools.count()))

    def kind_of(self, name: str) -> Kind:
        kind, self._slices[name] = self._describe(tuple(self._listings[name]))
        return kind

    def stored_slices(self, name: str) -> list[tuple[slices.Slice, str]]:
        """Return each of a sound tensor's boxes as it is spelled in its file, with that file."""
        return [(stored, table.file.path) for table, stored in self._slices[name]]

    def piece(self, row: int, index: int) -> Piece:
        name, kind = self.listing[row], self.kind_at(row)
        (table, stored), box = self._slices[name][index], kind.boxes[index]
        try:
            found = table.find(slices.slice_key(encode_name(name), stored))
            if not found:
                where = describe(box)
                raise CheckpointError(f"damaged data: the slice {where} is listed but not stored")
            start, stop = wire.submessage(found.block, found.start, found.stop, DATA)
            start, stop = wire.submessage(found.block, start, stop, VALUES)
            return locate_values(found.extent, found.block, start, stop, kind.dtype, box)
        except CheckpointError as error:
            raise error.at(table.file.path) from None

    def holders(self, name: str) -> Sequence[File]:
        return [table.file for table, _ in self._listings[name]]


def open_catalog(store: Store, location: Location) -> Catalog:
    return V1Catalog(store, location.path, store.files(location.files), open_shard)
