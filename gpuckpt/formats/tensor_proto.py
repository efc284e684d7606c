"""The values of a serialised TensorProto, found and decoded without copying it through protobuf.

They lie either in `tensor_content`, as raw items, or in the repeated field of their dtype. That
field is usually one packed run: raw for floats and complex numbers, varints for the integers,
bool, float16 and bfloat16. It may also be several runs, or a record for each value.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..catalog import Decoder, Extent, Piece
from ..dtypes import DType, HostArray
from ..errors import CheckpointError
from ..geometry import Box
from ..stream import STEP, Stream, as_items, raw_items
from . import wire
from .strings import batch_of, joined_strings

CONTENT = 4
# The wire type of one unpacked value, by field. The fields that are not named hold varints.
_KINDS = {5: wire.FIXED32, 9: wire.FIXED32, 6: wire.FIXED64, 12: wire.FIXED64, 18: wire.SIZED}


def is_varint(dtype: DType) -> bool:
    return dtype.field not in _KINDS and not dtype.numpy.hasobject


def locate_values(
    extent: Extent, data: wire.Bytes, start: int, stop: int, dtype: DType, box: Box
) -> Piece:
    """Describe the values of the TensorProto at `data[start:stop]`, where `data` is the extent."""
    decoder: Decoder | None = _records
    for number, kind, first, last in wire.fields(data, start, stop):
        if number == CONTENT and kind == wire.SIZED and first < last:
            start, stop = first, last
            decoder = partial(joined_strings, bundle=False) if dtype.numpy.hasobject else None
            break
        if number == dtype.field:
            if kind == wire.SIZED and last == stop and not dtype.numpy.hasobject:
                start, decoder = first, _varints if is_varint(dtype) else None
            break
    if decoder is None and dtype.bits:
        decoder = raw_items
    return Piece(box, extent, start, stop - start, decoder)


def _varints(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    while stream.left:
        values, used = _decode_varints(stream.peek(STEP), dtype)
        stream.take(used)
        yield values


def _decode_varints(data: bytes, dtype: DType) -> tuple[HostArray, int]:
    if dtype.name == "bool":
        words, used = wire.decode_varints(data, 8)
        return words != 0, used
    words, used = wire.decode_varints(data, dtype.numpy.itemsize)
    return as_items(words, dtype), used


def _values(stream: Stream, dtype: DType) -> Iterator[bytes]:
    """Yield the bytes of each record of the dtype's field. Long numeric runs come in parts."""
    whole = dtype.numpy.hasobject
    kinds = {wire.SIZED} if whole else {wire.SIZED, _KINDS.get(dtype.field, wire.VARINT)}
    while stream.left:
        number, kind, used, size = wire.read_header(stream.peek(2 * wire.MAX_VARINT))
        wanted = number == dtype.field and kind in kinds
        if number == CONTENT and size:
            raise CheckpointError("it has values both in a typed field and in tensor_content")
        if wanted and (whole or size <= STEP):
            yield stream.take(used + size)[used:]
            continue
        stream.take(used)
        for done in range(0, size, STEP):
            part = stream.take(min(STEP, size - done))
            if wanted:
                yield part


def _records(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    """Decode a whole message, however its values are laid out."""
    if dtype.numpy.hasobject:
        yield from batch_of(_values(stream, dtype))
        return
    pending = bytearray()
    for part in _values(stream, dtype):
        pending += part
        if len(pending) >= STEP:
            yield _drain(pending, dtype)
    if pending:
        yield _drain(pending, dtype)
    if pending:
        raise CheckpointError("damaged data: its last value is cut short")


def _drain(pending: bytearray, dtype: DType) -> HostArray:
    """Remove and decode the complete values at the front of `pending`."""
    if is_varint(dtype):
        values, used = _decode_varints(bytes(pending), dtype)
    else:
        used = len(pending) - len(pending) % dtype.numpy.itemsize
        values = as_items(np.frombuffer(pending[:used], np.uint8), dtype)
    del pending[:used]
    return values
