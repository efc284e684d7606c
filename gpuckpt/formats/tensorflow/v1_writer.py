"""Writes one file of a V1 checkpoint. `v1.py` has the layout."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, BinaryIO

from ...catalog import encode_name
from ...catalog.sources import Source
from ...core.dtypes import DType
from ...core.geometry import Box, Shape
from ...pb import checkpoint_pb2 as pb
from . import slices, wire
from .table import write_table
from .tensor_proto import typed_field
from .v1 import DATA, VALUES

_NAME = pb.SavedSlice.NAME_FIELD_NUMBER
_MAX_RECORD = (1 << 31) - 1024  # protobuf's limit, less room for the fields around the values
# The types that TensorFlow can restore from this format.
WRITABLE = frozenset(
    "float16 float32 float64 complex64 complex128 bool string "  # noqa: SIM905
    "int8 int16 int32 int64 uint8 uint16 qint8 quint8 qint32".split()
)


def key_of(source: Source, box: Box) -> bytes:
    return slices.slice_key(encode_name(source.name), slices.slice_of(box, source.shape))


def write_shard(out: BinaryIO, parts: Sequence[tuple[Source, Box]]) -> None:
    """Write one V1 file that holds the given boxes, which come in the order of their keys."""
    listing = pb.SavedTensorSliceMeta(versions=slices.VERSION)
    for name, own in itertools.groupby(parts, lambda part: part[0].name):
        tensor = listing.tensor.add(name=encode_name(name))
        for source, box in own:
            tensor.MergeFromString(_listed(source.dtype, source.shape, box))
    meta = pb.SavedTensorSlices(meta=listing).SerializeToString()
    records = ((key_of(*part), *_record(*part)) for part in parts)
    write_table(out, itertools.chain([(b"", len(meta), [meta])], records))


@lru_cache(maxsize=4096)
def _listed(dtype: DType, shape: Shape, box: Box) -> bytes:
    """Return a SavedSliceMeta that lists one box, and has no name."""
    meta = pb.SavedSliceMeta(shape=slices.encode_shape(shape), type=dtype.enum)  # type: ignore[arg-type]
    meta.slice.append(slices.slice_proto(slices.slice_of(box, shape)))
    return meta.SerializeToString()


@lru_cache(maxsize=4096)
def _label(shape: Shape, box: Box) -> bytes:
    """Return a SavedSlice that has no name and no values."""
    return pb.SavedSlice(slice=slices.slice_proto(slices.slice_of(box, shape))).SerializeToString()


def _record(source: Source, box: Box) -> tuple[int, Iterator[Any]]:
    """Return the size and the parts of a slice's table value."""
    size, values = typed_field(source, box)
    name = encode_name(source.name)
    label = wire.sized_header(_NAME, len(name)) + name + _label(source.shape, box)
    head = label + wire.sized_header(VALUES, size)
    head = wire.sized_header(DATA, len(head) + size) + head
    if len(head) + size > _MAX_RECORD:
        raise ValueError(
            f"tensor {source.name!r}: a V1 slice holds under 2 GiB, and this one takes "
            f"{size:,} bytes; give it more partitions, or use format='tf'"
        )
    return len(head) + size, itertools.chain([head], values)
