"""Writes one file of a V1 checkpoint. `v1.py` has the layout."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from ...catalog import encode_name
from ...catalog.sources import Source
from ...core.geometry import Box
from ...pb import checkpoint_pb2 as pb
from . import slices, wire
from .table import write_table
from .tensor_proto import typed_field
from .v1 import DATA, VALUES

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
    tensors: dict[str, pb.SavedSliceMeta] = {}
    for source, box in parts:
        name, stored = encode_name(source.name), slices.slice_of(box, source.shape)
        if source.name not in tensors:
            shape, enum = slices.encode_shape(source.shape), source.dtype.enum
            tensors[source.name] = pb.SavedSliceMeta(name=name, shape=shape, type=enum)  # type: ignore[arg-type]
        tensors[source.name].slice.append(slices.slice_proto(stored))
    listing = pb.SavedTensorSliceMeta(tensor=tensors.values(), versions=slices.VERSION)
    meta = pb.SavedTensorSlices(meta=listing).SerializeToString()
    records = ((key_of(*part), *_record(*part)) for part in parts)
    write_table(out, itertools.chain([(b"", len(meta), [meta])], records))


def _record(source: Source, box: Box) -> tuple[int, Iterator[Any]]:
    """Return the size and the parts of a slice's table value."""
    size, values = typed_field(source, box)
    stored = slices.slice_proto(slices.slice_of(box, source.shape))
    label = pb.SavedSlice(name=encode_name(source.name), slice=stored).SerializeToString()
    head = label + wire.sized_header(VALUES, size)
    head = wire.sized_header(DATA, len(head) + size) + head
    if len(head) + size > _MAX_RECORD:
        raise ValueError(
            f"tensor {source.name!r}: a V1 slice holds under 2 GiB, and this one takes "
            f"{size:,} bytes; give it more partitions, or use format='tf'"
        )
    return len(head) + size, itertools.chain([head], values)
