"""Writes the data files and the index of a V2 checkpoint. `v2.py` has the layout."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from ...catalog import encode_name
from ...catalog.sources import Source
from ...core import geometry
from ...core.crc import crc32c, mask
from ...core.geometry import Box
from ...pb import checkpoint_pb2 as pb
from . import slices
from .strings import write_strings
from .table import write_table


class Placed(NamedTuple):
    source: Source
    box: Box
    shard: int
    offset: int
    size: int
    crc: int  # masked


def write_data(out: BinaryIO, shard: int, parts: Sequence[tuple[Source, Box]]) -> list[Placed]:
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
        placed.append(Placed(source, box, shard, offset, size, mask(crc)))
        offset += size
    return placed


def write_index(out: BinaryIO, shards: int, placed: Iterable[Placed]) -> None:
    entries: dict[bytes, pb.BundleEntryProto] = {}
    for source, box, shard, offset, size, crc in placed:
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
