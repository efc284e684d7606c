"""safetensors: one file, or shards with or without a Hugging Face index.

    file    u64 header size | JSON header | the tensors' bytes, without gaps
    header  {name: {"dtype", "shape", "data_offsets": [start, stop]}, "__metadata__": {...}}

PyTorch DCP writes a variant in which each rank saves its own slices, and `__metadata__` gives
their corners in DCP_SHARDING_INFO. No file has the full shape, so it is inferred from the slices.
The format has no checksums.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...catalog import Catalog, Entry, Extent, Piece, Plains, gather_shards
from ...catalog.stream import STEP, Stream
from ...core import dtypes, geometry
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...core.geometry import Shape
from ...storage.files import File
from ...storage.store import Store
from ..names import RANKED, Location, ranked_name
from ..tensorflow.slices import check_shape
from . import bounded_json, holes
from .bounded_json import JsonReader
from .shard_sets import omitted_shards, read_index, with_all_ranks

MAX_HEADER = bounded_json.MAX_BYTES
METADATA = "__metadata__"
_SHARDING = "DCP_SHARDING_INFO"

_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": "float4_e2m1fn"}
_NAMES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_NAMES |= {
    f"{k[0].upper()}{bits}": f"{k}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_NAMES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_TYPES = {code: dtypes.BY_NAME[name] for code, name in _NAMES.items()}
CODES = {name: code for code, name in _NAMES.items()}


class _Stored(NamedTuple):
    file: File
    offset: int
    size: int
    code: Any
    shape: Any
    corner: Any  # None unless it is a slice


class _Header(NamedTuple):
    file: File
    tensors: dict[str, _Stored]
    metadata: dict[str, Any]


def _read_header(reader: JsonReader, file: File) -> _Header:
    size = int.from_bytes(file.read(0, 8), "little")
    if size > MAX_HEADER:
        raise file.error("it is not a safetensors file: its header would exceed the limit")
    header, base = reader.read(file, 8, size), 8 + size
    try:
        metadata = dict((header.pop(METADATA, None) or {}).items())
        # These describe the file's own layout, so they are not passed on.
        sharding, _ = metadata.pop(_SHARDING, None), metadata.pop("DCP_VERSION", None)
        corners = None if sharding is None else reader.parse(file, sharding.encode())
        tensors = {}
        for name, about in header.items():
            start, stop = about["data_offsets"]
            if type(start) is not int or type(stop) is not int or stop < start:
                raise ValueError(f"offsets of '{name}'")
            corner = None if corners is None else list(corners[name]["saved_offsets"])
            tensors[name] = _Stored(
                file, base + start, stop - start, about["dtype"], about["shape"], corner
            )
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise file.error(f"its header is malformed ({type(error).__name__}: {error})") from None
    # Without checksums, that the tensors fill the file exactly is the only sign of a sound header.
    end = base
    for offset, size in sorted((stored.offset, stored.size) for stored in tensors.values()):
        if offset != end:
            raise file.error(f"its tensors overlap or leave a gap at byte {end:,}")
        end += size
    if end < file.size:
        raise file.error(f"its tensors end at byte {end:,}, but it has {file.size:,}")
    if end == file.size and holes.may_be_unfinished(file, base):
        spans = [_span(name, stored) for name, stored in tensors.items() if stored.size]
        holes.check_written(file, sorted(spans))
    return _Header(file, tensors, metadata)


def _span(name: str, stored: _Stored) -> holes.Span:
    try:
        item, shape = _dtype(stored).numpy.itemsize, check_shape(stored.shape)
    except CheckpointError:  # which is reported when the tensor is asked for
        item, shape = 1, ()
    row = holes.row_length(shape)
    return holes.Span(stored.offset, stored.offset + stored.size, name, item, row)


def _joined_metadata(headers: Sequence[_Header]) -> dict[str, Any]:
    """Merge the shards' metadata. A value that differs from the first is kept as "FILE:KEY"."""
    joined: dict[str, Any] = {}
    for header in headers:
        for key, value in header.metadata.items():
            if joined.setdefault(key, value) != value:
                joined[f"{os.path.basename(header.file.path)}:{key}"] = value
    return joined


class SafetensorsCatalog(Catalog):
    format = "safetensors"
    has_checksums = False

    def __init__(
        self, store: Store, path: str, files: Sequence[File], homes: dict[str, str]
    ) -> None:
        """`homes` gives the file that an index names for each tensor."""
        self.path, self.files, self._homes = path, files, homes
        headers, damage = gather_shards(store, path, files, partial(_read_header, JsonReader()))
        self.metadata = _joined_metadata(headers)
        self._stored: dict[str, list[_Stored]] = {}
        for header in headers:
            for name, stored in header.tensors.items():
                if (
                    stored.corner is not None
                    or homes.get(name, stored.file.path) == stored.file.path
                ):
                    self._stored.setdefault(name, []).append(stored)
        self._ranks = {f: m for f in files if (m := RANKED.fullmatch(os.path.basename(f.path)))}
        self._teams = (
            {self._team(parts) for parts in self._stored.values()} if self._ranks else set()
        )
        omitted = omitted_shards(store, path, set(homes.values()))
        self.damage = [*damage, *self._lost_shards(), *omitted]
        broken = {error.file for error in damage}
        listed = [name for name, home in homes.items() if home not in broken]
        self.names = dict.fromkeys(sorted({*self._stored, *listed}))

    def entry(self, name: str) -> Entry:
        if name not in self._stored:
            raise CheckpointError("the index puts it here, but it is absent", self._homes[name])
        parts = self._stored[name]
        dtype, shapes = _dtype(parts[0]), [check_shape(part.shape) for part in parts]
        if len(parts) == 1 and parts[0].corner is None:
            return Entry(name, shapes[0], dtype, (geometry.whole(shapes[0]),))
        corners = [check_shape(part.corner or [0] * len(s)) for part, s in zip(parts, shapes)]
        for part, shape, corner in zip(parts, shapes, corners):
            if part.code != parts[0].code or not len(shape) == len(corner) == len(shapes[0]):
                cause = f"its dtype or rank is not as in {parts[0].file.path}; are two saves mixed?"
                raise CheckpointError(cause, part.file.path)
        self._check_team(parts)
        boxes = tuple(tuple((a, a + n) for a, n in zip(*pair)) for pair in zip(corners, shapes))
        # An empty slice, of a rank that got no rows, may have its corner beyond the tensor.
        bounds = geometry.bounding([box for box in boxes if geometry.volume(box)] or boxes)
        return Entry(name, check_shape([stop for _, stop in bounds]), dtype, boxes)

    def locate(self, entry: Entry, index: int) -> Piece:
        file, offset, size = self._stored[entry.name][index][:3]
        box, extent = entry.boxes[index], Extent(file, offset, size, None)
        if not entry.dtype.bits:
            return Piece(box, extent, 0, size)
        if geometry.volume(box) != 2 * size:
            raise CheckpointError(f"{size:,} stored bytes cannot be its 4-bit values", file.path)
        return Piece(box, extent, 0, size, _unpack_nibbles, fills=True)

    @cached_property
    def plains(self) -> Plains:
        numbers = {file: number for number, file in enumerate(self.files)}
        rows: dict[str, int] = {}
        kinds: dict[tuple[Shape, DType], int] = {}
        cells: list[int] = []
        for name, parts in self._stored.items():
            try:
                ((file, offset, size, code, shape, corner),) = parts
                dtype, shape = _TYPES[code], check_shape(shape)
            except (CheckpointError, KeyError, TypeError, ValueError):
                continue
            if corner is None and 0 < size == dtype.plain_size(shape) <= file.size - offset:
                rows[name] = len(rows)
                cells += (
                    kinds.setdefault((shape, dtype), len(kinds)),
                    numbers[file],
                    offset,
                    size,
                    -1,
                )
        return Plains(rows, list(kinds), np.array(cells, np.int64).reshape(-1, 5))

    @property
    def stamp(self) -> bytes:
        return hashlib.sha256(ascii(self.metadata).encode()).digest()

    def holders(self, name: str) -> Sequence[File]:
        return [part.file for part in self._stored.get(name, ())]

    def is_inferred(self, name: str) -> bool:
        # A rank's file has slices, but a file that one process wrote has whole tensors.
        parts = self._stored.get(name, ())
        return any(
            p.corner and (any(p.corner) or p.file in self._ranks or not self._homes) for p in parts
        )

    def _team(self, parts: Sequence[_Stored]) -> frozenset[str]:
        return frozenset(self._ranks[part.file][1] for part in parts if part.file in self._ranks)

    def _lost_shards(self) -> Iterator[CheckpointError]:
        matches = self._ranks.values()
        for group, what, last in [(1, "shard-{:05}-*", 1), (2, "shard-*-model-{:05}-of-*", 3)]:
            present = {int(match[group]) for match in matches}
            numbers = range(1, max((int(match[last]) for match in matches), default=0) + 1)
            if lost := next((number for number in numbers if number not in present), None):
                where = os.path.join(os.path.dirname(self.path), what.format(lost))
                yield CheckpointError(
                    "the file is missing; copy all of the checkpoint's files", where
                )

    def _check_team(self, parts: Sequence[_Stored]) -> None:
        """Refuse a tensor that may have had a slice in a lost file, as it would look smaller."""
        if self.damage:
            raise CheckpointError(f"its shape cannot be inferred, because of {self.damage[0]}")
        if not (team := self._team(parts)) or parts[0].file not in self._ranks:
            return
        # Ranks that hold slices of one tensor each write a file for every group of tensors.
        _, number, count = self._ranks[parts[0].file].groups()
        written = {match[1] for match in self._ranks.values() if match[2] == number}
        for lost in (rank for other in self._teams if team < other for rank in other - written):
            name = ranked_name(int(lost), int(number), int(count))
            raise CheckpointError(f"its shape cannot be inferred, because {name} is missing")


def _dtype(stored: _Stored) -> DType:
    if not isinstance(stored.code, str) or stored.code not in _TYPES:
        raise CheckpointError(f"its dtype, {str(stored.code)[:40]}, is not supported")
    return _TYPES[stored.code]


def _unpack_nibbles(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    """Two values share a byte, the first in its low bits."""
    while stream.left:
        packed = np.frombuffer(stream.take(min(stream.left, STEP)), np.uint8)
        yield np.stack([packed & 15, packed >> 4], axis=1).reshape(-1).view(dtype.numpy)


def open_catalog(store: Store, location: Location) -> Catalog:
    if location.files:
        return SafetensorsCatalog(store, location.path, store.files(location.files), {})
    index = store.file(location.path)
    homes = read_index(index)
    files = store.files(with_all_ranks(store, set(homes.values())))
    catalog = SafetensorsCatalog(store, location.path, files, homes)
    index.check_unchanged()
    return catalog
