"""PyTorch Distributed Checkpoints, read without torch.

.metadata     a pickled Metadata, with
                state_dict_metadata  {name: the dtype, shape and chunks, or "bytes"}
                storage_data         {(name, a chunk's corner): (file, offset, length)}
__R_N.distcp  one `torch.save` archive after another, each holding a chunk or an object
"""

import collections
import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...catalog import (
    MAX_METADATA,
    RAW,
    UNCHECKED,
    Catalog,
    Extent,
    Form,
    Kind,
    Piece,
    SlicewiseCatalog,
    check_shape,
)
from ...catalog.stream import Stream
from ...core import dtypes, geometry
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...core.geometry import Box, Shape
from ...storage.store import Store
from ..names import Location, check_inside
from . import inert_pickle
from .inert_pickle import Made
from .torch_archive import View, check_members, find_tensor, torch_type

_BYTES = dtypes.BY_NAME["string"]


@contextlib.contextmanager
def _structure() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it is not laid out as DCP's metadata is ({type(error).__name__}: {error})"
        raise CheckpointError(cause) from None


def _size(value: Any) -> Shape:
    """Return a torch.Size."""
    return check_shape(value.arguments[0] if type(value) is Made else value)


class _Place(NamedTuple):
    """Where a slice's archive is. Its offset and length are checked when it is read."""

    file: str
    offset: Any
    length: Any
    is_transformed: bool


def _places(storage_data: Made, size: int) -> dict[tuple[str, Shape | None], _Place]:
    """Return the place of each (name, corner), from a pickle of `size` bytes."""
    places, axes = {}, 0
    for index, stored in storage_data.pairs():
        key, place = index.attributes(), stored.attributes()
        corner = None if key.get("offset") is None else _size(key["offset"])
        # A pickle can refer to one long corner many times, in two bytes each.
        axes += len(corner or ())
        if axes > size // 8:
            raise ValueError("it lists more slices than its size can describe")
        places[str.__str__(key["fqn"]), corner] = _Place(
            str.__str__(place["relative_path"]),
            place.get("offset"),
            place.get("length"),
            bool(place.get("transform_descriptors")),
        )
    return places


class DcpCatalog(SlicewiseCatalog):
    format = "dcp"

    def __init__(self, store: Store, path: str) -> None:
        self.path, file = path, store.file(path)
        if file.size > MAX_METADATA or file.read(0, 1) != b"\x80":
            raise file.error("it is not the metadata of a DCP checkpoint")
        pickled = file.read(0, file.size)
        self._stamp = hashlib.sha256(pickled).digest()  # it holds an id that is new for each save
        with _structure():
            metadata = inert_pickle.loads(pickled).attributes()
            tensors = metadata["state_dict_metadata"].pairs()
            self._tensors = {str.__str__(name): about for name, about in tensors}
            self._places = _places(metadata["storage_data"], file.size)
        self._counts = collections.Counter(name for name, _ in self._places)
        names = sorted(map(check_inside, {place.file for place in self._places.values()}))
        self.files = store.files([os.path.join(os.path.dirname(path), name) for name in names])
        file.check_unchanged()
        self._files = dict(zip(names, self.files))
        self.names = dict(zip(sorted(self._tensors), itertools.count()))

    @property
    def stamp(self) -> bytes:
        return self._stamp

    def kind_of(self, name: str) -> Kind:
        with _structure():
            about = self._tensors[name]
            if about.maker.name == "BytesStorageMetadata":
                return Kind((), _BYTES, ((),))
            fields = about.attributes()
            properties = fields["properties"]
            kind = properties.attributes().get("dtype") or properties.state[0]
            shape, boxes = _size(fields["size"]), []
            for chunk in map(Made.attributes, fields["chunks"]):
                corner, sizes = _size(chunk["offsets"]), _size(chunk["sizes"])
                box = tuple((start, start + size) for start, size in zip(corner, sizes))
                if 0 in sizes:  # of a rank that got no rows
                    continue
                if not len(corner) == len(sizes) == len(shape) or (
                    geometry.intersect(box, geometry.whole(shape)) != box
                ):
                    where = geometry.describe(box)
                    raise CheckpointError(f"the slice {where} does not fit shape {list(shape)}")
                boxes.append(box)
                if len(boxes) > self._counts[name]:
                    raise CheckpointError("more of its slices are listed than are stored")
            return Kind(shape, torch_type(kind), tuple(boxes))

    def piece(self, row: int, index: int) -> Piece:
        kind = self.kind_at(row)
        box = kind.boxes[index]
        corner = None if kind.dtype is _BYTES else tuple(start for start, _ in box)
        if (place := self._places.get((self.listing[row], corner))) is None:
            raise CheckpointError(f"the slice {geometry.describe(box)} is listed but not stored")
        if place.is_transformed:
            raise CheckpointError("it was saved through an extension, such as compression")
        file = self._files[place.file]
        (offset,), (size,) = check_shape([place.offset]), check_shape([place.length])
        if offset + size > file.size:
            raise file.too_short(offset + size)
        if kind.dtype is _BYTES:
            return Piece(Extent(file, offset, size), 0, size, Form(_as_bytes))
        try:
            extent, view = find_tensor(file, offset, size)
            if extent.checksum == UNCHECKED:
                self.has_checksums = False
            offset, size, strides = _layout(box, kind.dtype, view)
            if offset + size > extent.size:
                where = geometry.describe(box)
                raise CheckpointError(f"the slice {where} reaches past its storage")
            return Piece(extent, offset, size, Form(strides=strides) if strides else RAW)
        except CheckpointError as error:
            raise error.at(file.path) from None


@lru_cache(maxsize=1024)
def _layout(box: Box, dtype: DType, view: View) -> tuple[int, int, Shape | None]:
    """Return a slice's offset and size within its storage, and its strides unless row-major."""
    shape, itemsize = geometry.shape_of(box), dtype.numpy.itemsize
    if (view.dtype, view.shape, len(view.strides)) != (dtype, shape, len(shape)):
        raise CheckpointError(
            f"the {dtype.name} slice {geometry.describe(box)} is stored as {view.dtype.name} "
            f"{list(view.shape)}; are two saves mixed?"
        )
    usual = geometry.row_major(shape, itemsize)
    strides = tuple(
        n * itemsize if size > 1 else u for n, size, u in zip(view.strides, shape, usual)
    )
    if geometry.self_overlapping(shape, strides, itemsize):
        raise CheckpointError(f"elements of the slice {geometry.describe(box)} share their bytes")
    size = geometry.span(shape, strides, itemsize)
    return view.offset * itemsize, size, None if strides == usual else strides


def _as_bytes(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    data = stream.take(stream.left)
    if stream.verify:
        check_members(data)
    yield np.fromiter([data], object)


def open_catalog(store: Store, location: Location) -> Catalog:
    return DcpCatalog(store, location.path)
