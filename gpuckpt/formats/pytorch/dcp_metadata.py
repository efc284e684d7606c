"""Reads DCP's metadata: one `.metadata`, or an `__R.metadata` from each rank that saved alone.

A file is a pickled Metadata, with
    state_dict_metadata  {name: the dtype, shape and chunks, or "bytes"}
    storage_data         {(name, a chunk's corner): (file, offset, length)}
"""

import collections
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...catalog import MAX_METADATA, Kind, check_shape
from ...core import dtypes, geometry
from ...core.errors import CheckpointError
from ...core.geometry import Box, Shape
from ...storage.files import File
from ...storage.store import Store
from ..names import DCP_METADATA, MAX_SHARDS, check_inside
from . import inert_pickle
from .inert_pickle import Made
from .malformed import laid_out_as
from .torch_views import FLOAT4, torch_type

BYTES = dtypes.BY_NAME["string"]
_EXPECTED = "DCP's metadata is"
_MOST_KEYS = 100  # a pickle can refer to one long path many times
_OF_A_RANK = re.compile(r"__([0-9]{1,5})(?:\.metadata|_[0-9]+\.distcp)")


class Place(NamedTuple):
    """Where a slice is stored. Its offset and length are checked when it is read."""

    file: str
    offset: Any
    length: Any
    is_transformed: bool


class Metadata:
    """What one file says."""

    def __init__(self, file: File) -> None:
        self.file = file
        if file.size > MAX_METADATA or file.read(0, 1) != b"\x80":
            raise file.error("it is not the metadata of a DCP checkpoint")
        pickled = file.read(0, file.size)
        self.stamp = hashlib.sha256(pickled).digest()  # it holds an id that is new for each save
        with laid_out_as(_EXPECTED):
            metadata = inert_pickle.loads(pickled).attributes()
            tensors = metadata["state_dict_metadata"].pairs()
            self.tensors = {str.__str__(name): about for name, about in tensors}
            self.places = _places(metadata["storage_data"], file.size)
        self._paths = metadata.get("planner_data")
        self._counts = collections.Counter(name for name, _ in self.places)
        self.data_files = set(map(check_inside, {place.file for place in self.places.values()}))

    def kind_of(self, name: str) -> Kind:
        with laid_out_as(_EXPECTED):
            about = self.tensors[name]
            if about.maker.name == "BytesStorageMetadata":
                return Kind((), BYTES, ((),))
            fields = about.attributes()
            properties = fields["properties"]
            dtype = properties.attributes().get("dtype") or properties.state[0]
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
            if (stored := torch_type(dtype)) is FLOAT4:
                return _unpacked(shape, boxes)
            return Kind(shape, stored, tuple(boxes))

    def key_paths(self) -> Iterator[tuple[str, tuple[str | int, ...]]]:
        """The default planner records these. Another planner may keep anything in their place."""
        for name, path in self._paths.pairs() if type(self._paths) is Made else ():
            is_short = type(path) is tuple and len(path) <= _MOST_KEYS
            if type(name) is str and is_short and all(type(key) in (str, int) for key in path):
                yield name, path


def _unpacked(shape: Shape, boxes: list[Box]) -> Kind:
    """torch counts pairs of float4 values along the last axis."""
    if not shape:
        raise CheckpointError("it is a pair of float4 values without an axis")
    doubled = tuple((*box[:-1], (2 * box[-1][0], 2 * box[-1][1])) for box in boxes)
    return Kind(check_shape((*shape[:-1], 2 * shape[-1])), FLOAT4, doubled)


def metadata_paths(store: Store, folder: str) -> list[str]:
    """Return the one file of a save, which torch also prefers, or else one for each rank."""

    def of_rank(rank: int) -> str:
        return os.path.join(folder, f"__{rank}{DCP_METADATA}")

    shared = os.path.join(folder, DCP_METADATA)
    if store.kind(shared):
        return [shared]
    if not store.can_list:
        found = list(itertools.takewhile(store.kind, map(of_rank, range(MAX_SHARDS))))
        if found:
            store.check_rank_is_known(of_rank(len(found)))
        return found or [shared]
    matches = [match for match in map(_OF_A_RANK.fullmatch, store.names_in(folder)) if match]
    if not any(match[0].endswith(DCP_METADATA) for match in matches):
        return [shared]
    # Data files count too, so that a rank whose metadata is lost is reported.
    return list(map(of_rank, range(1 + max(int(match[1]) for match in matches))))


def _size(value: Any) -> Shape:
    """Return a torch.Size."""
    return check_shape(value.arguments[0] if type(value) is Made else value)


def _places(storage_data: Made, size: int) -> dict[tuple[str, Shape | None], Place]:
    """Return the place of each (name, corner), from a pickle of `size` bytes."""
    places, axes = {}, 0
    for index, stored in storage_data.pairs():
        key, place = index.attributes(), stored.attributes()
        corner = None if key.get("offset") is None else _size(key["offset"])
        # A pickle can refer to one long corner many times, in two bytes each.
        axes += len(corner or ())
        if axes > size // 8:
            raise ValueError("it lists more slices than its size can describe")
        places[str.__str__(key["fqn"]), corner] = Place(
            str.__str__(place["relative_path"]),
            place.get("offset"),
            place.get("length"),
            bool(place.get("transform_descriptors")),
        )
    return places
