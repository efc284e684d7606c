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
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from ...catalog import (
    MAX_METADATA,
    PLAIN,
    RAW,
    UNDESCRIBED,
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
    encode_name,
    raw_items,
)
from ...core import geometry
from ...core.columns import Column, filled, numbered
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...pb import checkpoint_pb2 as pb
from ...storage.files import File
from ...storage.signatures import LFS_POINTER
from ...storage.store import Store
from ..names import MAX_SHARDS, Location, data_paths
from . import graph, object_graph, slices, wire
from .entries import Entries
from .strings import joined_strings, variants
from .table import SEEK_BYTES, Table


class _Listed(NamedTuple):
    """Some or all of an index. The entries of slices come behind those of the tensors."""

    names: dict[str, int]
    slices: dict[bytes, int]
    values: list[bytes]

    @classmethod
    def of(cls, keys: list[bytes], values: list[bytes]) -> "_Listed":
        # The header's key is empty, and those of slices start with a zero byte.
        first, low = bisect.bisect(keys, b""), bisect.bisect_left(keys, b"\1")
        named: list[int] = []
        sliced: list[int] = []
        for row in range(first, low):
            (sliced if slices.SLICE_KEY.match(keys[row]) else named).append(row)
        own_keys = [keys[row] for row in named] + keys[low:]
        return cls(
            dict(zip(decode_names(own_keys), itertools.count())),
            dict(zip([keys[row] for row in sliced], itertools.count(len(own_keys)))),
            [values[row] for row in named] + values[low:] + [values[row] for row in sliced],
        )


class _Bundle(Catalog):
    """Finds the data of the tensors that `_listed` has."""

    format = "tf"
    _listed: _Listed

    def __init__(self, path: str, files: Sequence[File], swap: bool) -> None:
        self.path, self.files, self._swap = path, files, swap

    @cached_property
    def names(self) -> dict[str, int]:  # type: ignore[override]
        return self._listed.names

    @cached_property
    def _entries(self) -> Entries:
        return Entries(self._listed.values)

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
        own = self._listed.slices.get(slices.key_head(encode_name(self.listing[row])) + tail)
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


class V2Catalog(_Bundle):
    """Opening verifies every checksum of the index, but parses only its header."""

    stamp_covers_data = True

    def __init__(self, store: Store, prefix: str) -> None:
        self.path = prefix + ".index"
        (index,) = store.files([self.path])
        try:
            self._index = Table(index).read_all()
        finally:
            index.close()
        header = wire.parse(pb.BundleHeaderProto, self._index.get(b"") or b"")
        slices.check_version(header.version)
        if not 0 < header.num_shards <= MAX_SHARDS and (header.num_shards or self._listed.values):
            raise CheckpointError(f"it is not a V2 index: it counts {header.num_shards} shards")
        if header.endianness not in (header.LITTLE, header.BIG):
            raise CheckpointError(f"its byte order, {header.endianness}, is unknown")
        files = store.files(data_paths(prefix, header.num_shards))
        index.check_unchanged()  # else the data files may be those of a later save
        for file in files:
            # A pointer can be longer than the few bytes that it stands for.
            if 100 < file.size < 200 and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
                file.fault, file.size = file.error("").cause, 0
        super().__init__(self.path, files, swap=header.endianness == header.BIG)

    @cached_property
    def _listed(self) -> _Listed:  # type: ignore[override]
        try:
            return _Listed.of(*self._index.items())
        except CheckpointError as error:
            raise error.at(self.path) from None

    def narrowed(self, names: Collection[str]) -> Catalog:
        """Seek the tensors, until seeks have cost as much as parsing the whole index would."""
        if (len(names) - 1) * SEEK_BYTES >= self._index.credit:
            return self
        # The listing decides what is absent or damaged, and has the words for it.
        with contextlib.suppress(CheckpointError, LookupError, TypeError, UnicodeError):
            found = dict(sorted(item for name in names for item in self._entries_of(name)))
            part = _Bundle(self.path, self.files, self._swap)
            part.store, part._listed = self.store, _Listed.of(list(found), list(found.values()))
            if all(name in part.names for name in names):
                return part
        return self

    def _entries_of(self, name: str) -> Iterator[tuple[bytes, bytes]]:
        """Yield the key and value of a tensor, and those of its slices."""
        key = encode_name(name)
        value = self._seek(key)
        yield key, value
        for each in wire.parse(pb.BundleEntryProto, value).slices:
            own = slices.slice_key(key, slices.parse_slice(each))
            yield own, self._seek(own)

    def _seek(self, key: bytes) -> bytes:
        if self._index.credit <= 0 or (value := self._index.get(key)) is None:
            raise LookupError
        return value

    @property
    def is_bare(self) -> bool:
        """Whether it holds nothing but an object graph. A large index is not parsed to tell."""
        return self._index.size < SEEK_BYTES and self.names.keys() <= {object_graph.KEY}

    @property
    def stamp(self) -> bytes:
        return hashlib.sha256(b"".join(self._index.blocks)).digest()

    def variable(self, name: str) -> Variable:
        return self._variables.get(name) or UNDESCRIBED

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
    model = graph.saved_model_of(store, index)
    is_bare = model and (catalog is None or catalog.is_bare)
    if model and is_bare and (constants := graph.open_without_variables(store, model)):
        return constants
    return catalog or V2Catalog(store, location.path)  # which reports the missing index
