"""TensorFlow's V2 format, the tensor bundle.

    PREFIX.index                 a table: the empty key holds a BundleHeaderProto, and each
                                 tensor's name a BundleEntryProto
    PREFIX.data-00000-of-00002   bare payloads, at any alignment

The entry of a sliced tensor lists its slices, and each of those has an entry under its slice key.
"""

import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial

import numpy as np

from ...catalog import (
    MAX_METADATA,
    PLAIN,
    RAW,
    Catalog,
    Extent,
    Form,
    Piece,
    Pieces,
    Places,
    Stream,
    Tensors,
    Variable,
    decode_names,
    raw_items,
)
from ...core import geometry
from ...core.columns import Column, filled, numbered
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...pb import checkpoint_pb2 as pb
from ...storage.signatures import LFS_POINTER
from ...storage.store import Store
from ..names import MAX_SHARDS, Location, data_paths
from . import graph, object_graph, slices, wire
from .entries import Entries
from .strings import joined_strings, variants
from .table import Table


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
        keys, values = list(items), list(items.values())
        slices.check_version(header.version)
        if not 0 < header.num_shards <= MAX_SHARDS and (keys or header.num_shards):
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

        # Slice keys start with a zero byte. Their entries move behind those of the tensors.
        low = bisect.bisect_left(keys, b"\1")
        is_slice = list(map(slices.SLICE_KEY.match, keys[:low]))
        named = [row for row, match in enumerate(is_slice) if not match]
        self._keys = [keys[row] for row in named] + keys[low:]
        self._values = [values[row] for row in named] + values[low:]
        self.names = dict(zip(decode_names(self._keys), itertools.count()))
        self._slices = dict(
            zip(itertools.compress(keys, is_slice), itertools.count(len(self._keys)))
        )
        self._values += itertools.compress(values, is_slice)

    @cached_property
    def _entries(self) -> Entries:
        return Entries(self._values)

    def describe(self) -> Tensors:
        entries = self._entries
        kind = entries.kind[: len(self.names)]
        rows = np.isin(kind, list(entries.faults)).nonzero()[0].tolist() if entries.faults else []
        return Tensors(entries.kinds, kind, {row: entries.faults[kind.item(row)] for row in rows})

    def piece(self, row: int, index: int) -> Piece:
        entries = self._entries
        number, shard, offset, size, checksum = entries.table[row].tolist()
        if number in entries.listed:
            number, shard, offset, size, checksum = entries.table[self._slice(row, index)].tolist()
        if not 0 <= shard < len(self.files):
            raise CheckpointError(f"it is said to lie in shard {shard} of {len(self.files)}")
        form = _form(entries.kinds[number].dtype, self._swap)
        return Piece(Extent(self.files[shard], offset, size, checksum), 0, size, form)

    def locate(self, rows: Column, indices: Column) -> Pieces:
        entries, own, faults = self._entries, rows, {}
        if entries.listed:
            own = rows.copy()
            sliced = entries.is_sliced[entries.kind[rows]].nonzero()[0]
            for at, row, index in zip(
                sliced.tolist(), rows[sliced].tolist(), indices[sliced].tolist()
            ):
                try:
                    own[at] = self._slice(row, index)
                except CheckpointError as error:
                    faults[at] = error.detached()
        kind, shard, offset, size, checksum = entries.table[own].T
        if ((shard < 0) | (shard >= len(self.files))).any():
            return super().locate(rows, indices)  # which says of each what is wrong
        forms, form = self._forms
        zero = filled(len(rows))
        places = Places(shard, offset, size, checksum, zero, zero, size, form[kind])
        return Pieces(places, self.files, [PLAIN], forms, faults)

    @cached_property
    def _forms(self) -> tuple[list[Form], Column]:
        forms, form = numbered(
            [RAW, *(_form(kind.dtype, self._swap) for kind in self._entries.kinds)]
        )
        return forms, form[1:]

    def _slice(self, row: int, index: int) -> int:
        """Return the entry of a sliced tensor's slice."""
        entries = self._entries
        number = entries.kind.item(row)
        tail, expected = entries.listed[number][index]
        own = self._slices.get(slices.key_head(self._keys[row]) + tail)
        if own is not None and entries.kind.item(own) == expected:
            return own
        kind = entries.kinds[number]
        where = geometry.describe(kind.boxes[index])
        if own is None:
            raise CheckpointError(f"the slice {where} is listed but not stored")
        if fault := entries.faults.get(entries.kind.item(own)):
            raise fault.copy()
        found = entries.kinds[entries.kind[own]]
        raise CheckpointError(
            f"the {kind.dtype.name} slice {where} is stored as {found.dtype.name} "
            f"{list(found.shape)}"
        )

    @property
    def stamp(self) -> bytes:
        return hashlib.sha256(b"".join([*self._keys, *self._slices, *self._values])).digest()

    def variable(self, name: str) -> Variable:
        return self._variables.get(name) or Variable()

    @cached_property
    def _variables(self) -> dict[str, Variable]:
        # Listing must work without the data files, and `verify` reports a graph that is damaged.
        with contextlib.suppress(CheckpointError, KeyError):
            kind = self.kind_at(row := self.names[object_graph.KEY])
            if (kind.shape, kind.dtype.name) == ((), "string"):
                piece = self.piece(row, 0)
                stream = Stream(piece.extent, verify=True)
                stream.enter(0, max(0, min(piece.size, MAX_METADATA)))
                ((stored,),) = joined_strings(stream, kind.dtype, 1, swap=self._swap)
                stream.finish()
                return object_graph.variables(stored, self.names)
        return {}


@lru_cache(maxsize=128)
def _form(dtype: DType, swap: bool) -> Form:
    if dtype.name == "string":
        return Form(partial(joined_strings, swap=swap))
    if dtype.name == "variant":
        return Form(_swapped_variants if swap else variants)
    return Form(partial(raw_items, swap=swap)) if swap or dtype.bits else RAW


def _swapped_variants(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    raise CheckpointError("variants are not defined for a big-endian bundle")


def open_catalog(store: Store, location: Location) -> Catalog:
    """A SavedModel without variables has no bundle, or one with only its object graph."""
    index = location.path + ".index"
    catalog = V2Catalog(store, location.path) if store.kind(index) else None
    is_bare = catalog is None or catalog.names.keys() <= {object_graph.KEY}
    model = graph.saved_model_of(store, index) if is_bare else None
    if model and (constants := graph.open_without_variables(store, model)):
        return constants
    return catalog or V2Catalog(store, location.path)  # which reports the missing index
