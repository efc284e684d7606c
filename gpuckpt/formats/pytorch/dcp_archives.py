"""The `torch.save` archives within a DCP data file, of which each holds a slice or an object."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ...catalog import RAW, UNCHECKED, Extent, Form, Piece, Stream
from ...core import geometry
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...core.geometry import Box
from ...storage.files import File, FileView
from ...storage.signatures import ZIP
from ..nibbles import NIBBLES
from . import inert_pickle
from .malformed import MALFORMED
from .torch_archive import CODEC, Archive
from .torch_views import FLOAT4, View, in_bytes, view_of

_MAX_RECORD = 1 << 20  # for the directory and for the pickle of a single tensor


def slice_in(file: File, offset: int, size: int, box: Box, dtype: DType) -> Piece:
    """Find the values of the archive in a range of a file. `box` is in torch's units."""
    extent, view = _find_tensor(file, offset, size)
    start, span, form = _layout(box, dtype, view)
    if start + span > extent.size:
        raise CheckpointError(f"the slice {geometry.describe(box)} reaches past its storage")
    return Piece(extent, start, span, form)


def _find_tensor(file: File, offset: int, size: int) -> tuple[Extent, View]:
    try:
        archive = Archive(FileView(file, offset, size), _MAX_RECORD)
        view = _view(archive.pickled())
        _, length, crc = storage = archive.members["data/" + view.key]
        start = offset + archive.start(storage)
    except MALFORMED as error:
        cause = f"the archive at byte {offset:,} is damaged or comes from another save ({error})"
        raise file.error(cause) from None
    return Extent(file, start, length, crc if archive.has_checksums else UNCHECKED, CODEC), view


@lru_cache(maxsize=256)  # slices of one shape have the same pickle
def _view(pickled: bytes) -> View:
    return view_of(inert_pickle.loads(pickled))


@lru_cache(maxsize=1024)
def _layout(box: Box, dtype: DType, view: View) -> tuple[int, int, Form]:
    """Return a slice's offset, size and form within its storage."""
    shape, itemsize, where = geometry.shape_of(box), dtype.numpy.itemsize, geometry.describe(box)
    if (view.dtype, view.shape) != (dtype, shape):
        raise CheckpointError(
            f"the {dtype.name} slice {where} is stored as {view.dtype.name} {list(view.shape)}; "
            "are two saves mixed?"
        )
    offset = view.offset * itemsize
    size, strides = in_bytes(shape, view.strides, itemsize)
    if not strides:
        return offset, size, NIBBLES if dtype is FLOAT4 else RAW
    if geometry.self_overlapping(shape, strides, itemsize):
        raise CheckpointError(f"elements of the slice {where} share their bytes")
    if dtype is FLOAT4:
        raise CheckpointError(f"the float4 slice {where} was saved as a strided view")
    return offset, size, Form(strides=strides)


def _as_bytes(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    data = stream.take(stream.left)
    # A planner may store an object in a form of its own, which has no checksums.
    if stream.verify and data.startswith(ZIP) and b"/data.pkl" in data[:256]:
        try:
            Archive(data).check()
        except MALFORMED as error:
            raise CheckpointError(f"its archive is damaged ({error})") from None
    yield np.fromiter([data], object)


AS_BYTES = Form(_as_bytes)
