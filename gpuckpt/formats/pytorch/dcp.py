"""PyTorch Distributed Checkpoints, read without torch.

.metadata     says where each slice is; with `use_collectives=False`, each rank has its own
__R_N.distcp  one `torch.save` archive after another, each holding a slice or an object; with
              `SerializationFormat.SAFETENSORS`, the objects' and then a whole safetensors file
"""

import hashlib
import itertools
import os
import threading

from ...catalog import (
    RAW,
    UNCHECKED,
    Catalog,
    Extent,
    Kind,
    Piece,
    Pieces,
    SlicewiseCatalog,
    check_shape,
    gather_shards,
)
from ...catalog.base import checksums_prove_equal
from ...core import geometry
from ...core.columns import Column
from ...core.dtypes import DType
from ...core.errors import CheckpointError
from ...core.geometry import Box, Shape
from ...storage.files import PAGE, File
from ...storage.store import Store
from ..names import Location
from ..nibbles import NIBBLES
from ..one_save import same_bytes
from ..safetensors.bounded_json import JsonReader
from ..safetensors.header import Header, read_header
from .dcp_archives import AS_BYTES, slice_in
from .dcp_metadata import BYTES, Metadata, Place, metadata_paths
from .torch_views import FLOAT4

_MANY = 8  # one slice in this many
_OWN_STATE = "if each rank saved its own state under this name, leave it out; else saves are mixed"


class DcpCatalog(SlicewiseCatalog):
    format = "dcp"

    def __init__(self, store: Store, folder: str) -> None:
        paths = metadata_paths(store, folder)
        self.path = paths[0]
        ranks, self.damage = gather_shards(store, self.path, store.map(store.file, paths), Metadata)
        self._ranks = ranks
        self._stamp = hashlib.sha256(b"".join(rank.stamp for rank in ranks)).digest()
        self._listers: dict[str, list[Metadata]] = {}
        for rank in ranks:
            for name in rank.tensors:
                self._listers.setdefault(name, []).append(rank)
        names = sorted({name for rank in ranks for name in rank.data_files})
        self.files = store.files([os.path.join(folder, name) for name in names])
        for rank in ranks:
            rank.file.check_unchanged()
        self._files = dict(zip(names, self.files))
        self._found: dict[tuple[int, int], Piece] = {}
        self.names = dict(zip(sorted(self._listers), itertools.count()))
        self._json, self._lock = JsonReader(), threading.Lock()
        self._headers: dict[File, tuple[Header, dict[str, int]] | CheckpointError] = {}

    @property
    def stamp(self) -> bytes:
        return self._stamp

    def is_pickled(self, name: str) -> bool:
        return self.kind(name).dtype is BYTES

    def key_paths(self) -> dict[str, tuple[str | int, ...]]:
        return {name: path for rank in self._ranks for name, path in rank.key_paths()}

    def kind_of(self, name: str) -> Kind:
        ranks = self._listers[name]
        first, *others = kinds = [rank.kind_of(name) for rank in ranks]
        if not others:
            return first
        for rank, kind in zip(ranks, kinds):
            if (kind.shape, kind.dtype) != (first.shape, first.dtype):
                cause = f"its shape or dtype is not as in {ranks[0].file.path}"
                raise CheckpointError(f"{cause}; {_OWN_STATE}", rank.file.path)
        boxes = dict.fromkeys(box for kind in kinds for box in kind.boxes)
        return Kind(first.shape, first.dtype, tuple(boxes))

    def locate(self, rows: Column, indices: Column) -> Pieces:
        """Each slice has a header of its own, and a cold disk should not seek them one by one."""
        if len(rows) * _MANY >= sum(len(rank.places) for rank in self._ranks):
            edges: dict[str, list[tuple[int, int]]] = {name: [] for name in self._files}
            for rank in self._ranks:
                for place in rank.places.values():
                    if type(place.offset) is int:  # one archive ends where the next begins
                        edges[place.file].append((max(0, place.offset - PAGE), 2 * PAGE))
            for name, ranges in edges.items():
                self._files[name].expect(ranges)
        return super().locate(rows, indices)

    def piece(self, row: int, index: int) -> Piece:
        # Ranks ask twice, for their plan and for their samples, and finding one takes reads.
        if (row, index) not in self._found:
            self._found[row, index] = self._find(row, index)
        return self._found[row, index]

    def _find(self, row: int, index: int) -> Piece:
        name, kind = self.listing[row], self.kind_at(row)
        box = kind.boxes[index]
        corner = None if kind.dtype is BYTES else _corner(_as_saved(box, kind.dtype))
        places = [
            place for rank in self._listers[name] if (place := rank.places.get((name, corner)))
        ]
        if not places:
            raise CheckpointError(f"the slice {geometry.describe(box)} is listed but not stored")
        # Ranks that save alone each write what they all hold.
        first, *copies = (self._stored(name, box, kind.dtype, place) for place in places)
        for copy in copies:
            if not _are_equal(first, copy):
                cause = f"it differs from its copy in {first.extent.file.path}; {_OWN_STATE}"
                raise CheckpointError(cause, copy.extent.file.path)
        if first.extent.checksum == UNCHECKED and kind.dtype is not BYTES:
            self.has_checksums = False
        return first

    def _stored(self, name: str, box: Box, dtype: DType, place: Place) -> Piece:
        if place.is_transformed:
            raise CheckpointError("it was saved through an extension, such as compression")
        file = self._files[place.file]
        (offset,), (size,) = check_shape([place.offset]), check_shape([place.length])
        if offset + size > file.size:
            raise file.too_short(offset + size)
        if dtype is BYTES:
            return Piece(Extent(file, offset, size), 0, size, AS_BYTES)
        saved = _as_saved(box, dtype)
        try:
            # An archive is longer than its values.
            is_bare = size == geometry.volume(saved) * dtype.numpy.itemsize
            if is_bare and file.read(offset + 8, 1) == b"{":
                return self._in_safetensors(name, box, dtype, Extent(file, offset, size))
            return slice_in(file, offset, size, saved, dtype)
        except CheckpointError as error:
            raise error.at(file.path) from None

    def _in_safetensors(self, name: str, box: Box, dtype: DType, said: Extent) -> Piece:
        """The metadata gives a slice's size, but the offset of the header that lists it."""
        header, rows = self._header(said.file, said.offset)
        if (row := rows.get(name)) is not None and header.corners:
            kind, corner = header.kinds[header.kind[row]], tuple(header.corners[row])
            if isinstance(kind, CheckpointError):
                raise kind.copy()
            wanted = dtype, geometry.shape_of(box), _corner(_as_saved(box, dtype)), said.size
            if (kind.dtype, kind.shape, corner, header.size[row]) == wanted:
                extent = Extent(said.file, header.start.item(row), said.size)
                return Piece(extent, 0, said.size, NIBBLES if dtype is FLOAT4 else RAW)
        where = geometry.describe(box)
        raise CheckpointError(f"it lacks the {dtype.name} slice {where}; are two saves mixed?")

    def _header(self, file: File, offset: int) -> tuple[Header, dict[str, int]]:
        with self._lock:
            if file not in self._headers:
                try:
                    header = read_header(self._json, file, offset)
                    self._headers[file] = header, dict(zip(header.names, itertools.count()))
                except CheckpointError as error:
                    self._headers[file] = error.detached()
            found = self._headers[file]
        if isinstance(found, CheckpointError):
            raise found.copy()
        return found


def _corner(box: Box) -> Shape:
    return tuple(start for start, _ in box)


def _as_saved(box: Box, dtype: DType) -> Box:
    """Return a box in torch's units, which for float4 are pairs."""
    return (*box[:-1], (box[-1][0] // 2, box[-1][1] // 2)) if dtype is FLOAT4 else box


def _are_equal(a: Piece, b: Piece) -> bool:
    """Compare two copies of a slice, which the same program wrote in the same way."""
    if checksums_prove_equal(a, b):
        return True
    return a.form == b.form and same_bytes(_range_of(a), _range_of(b))


def _range_of(piece: Piece) -> Extent:
    return Extent(piece.extent.file, piece.extent.offset + piece.offset, piece.size)


def open_catalog(store: Store, location: Location) -> Catalog:
    return DcpCatalog(store, os.path.dirname(location.path))
