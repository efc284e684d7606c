"""The values of a serialised TensorProto, found and decoded without holding all of it in memory.

They lie either in `tensor_content`, as raw items, or in the repeated field of their dtype. That
field is usually one packed run: raw for floats and complex numbers, varints for the integers,
bool, float16 and bfloat16. It may also be several runs, or a record for each value.
"""

import contextlib
import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ...catalog import RAW, Decoder, Extent, Form, Piece
from ...catalog.sources import Source
from ...catalog.stream import STEP, Stream, as_items, raw_items
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from ...core.geometry import Box, volume
from ...pb.tensor_pb2 import TensorProto
from ...storage.files import Bytes
from . import wire
from .strings import joined_strings

CONTENT = 4
_WINDOW = 1 << 16
_GUESSES = 8
_STRING_TAG = TensorProto.STRING_VAL_FIELD_NUMBER << 3 | wire.SIZED
# The wire type of one unpacked value, by field. The fields that are not named hold varints.
_KINDS = {5: wire.FIXED32, 9: wire.FIXED32, 6: wire.FIXED64, 12: wire.FIXED64, 18: wire.SIZED}


def is_varint(dtype: DType) -> bool:
    return dtype.field not in _KINDS and not dtype.numpy.hasobject


def locate_values(
    extent: Extent,
    data: Bytes,
    start: int,
    stop: int,
    dtype: DType,
    box: Box,
    fills: bool = False,
) -> Piece:
    """Describe the values of the TensorProto at `data[start:stop]`, where `data` is the extent.

    With `fills`, the typed field follows the rule for graphs: its last value repeats to the end
    of the tensor, spare values are dropped, and no values mean zeros.
    """
    decoder: Decoder = _records
    for number, kind, first, last in wire.fields(data, start, stop):
        if number == CONTENT and kind == wire.SIZED and first < last:
            return Piece(extent, first, last - first, _content_form(dtype))
        if number == dtype.field:
            if kind == wire.SIZED and last == stop and not dtype.numpy.hasobject:
                start, decoder = first, _varints if is_varint(dtype) else raw_items
            break
    size = stop - start
    as_it_lies = decoder is raw_items and not dtype.bits
    if as_it_lies and (not fills or size == volume(box) * dtype.numpy.itemsize):
        return Piece(extent, start, size)
    return Piece(extent, start, size, _typed_form(decoder, fills))


@cache
def _typed_form(decoder: Decoder, fills: bool) -> Form:
    return Form(partial(_filled, decoder) if fills else decoder, fills)


@cache
def _content_form(dtype: DType) -> Form:
    if dtype.numpy.hasobject:
        return Form(partial(joined_strings, bundle=False))
    if dtype.name == "bool":
        return Form(_bools)
    return Form(raw_items) if dtype.bits else RAW


def _bools(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    for batch in raw_items(stream, dtype, count):
        if batch.view(np.uint8).max() > 1:
            raise CheckpointError("damaged data: a bool is neither 0 nor 1")
        yield batch


def _filled(decoder: Decoder, stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    last = np.array([b""], object) if dtype.numpy.hasobject else np.zeros(1, dtype.numpy)
    for batch in decoder(stream, dtype, count):
        if len(batch := batch[:count]):
            count, last = count - len(batch), batch[-1:]
            yield batch
    repeated = np.repeat(last, min(count, STEP))
    for done in range(0, count, STEP):
        yield repeated[: count - done]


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


def _record(stream: Stream, dtype: DType) -> Iterator[bytes]:
    """Take one record, and yield its bytes if it holds values. Long numeric runs come in parts."""
    whole = dtype.numpy.hasobject
    number, kind, used, size = wire.read_header(stream.peek(2 * wire.MAX_VARINT))
    unpacked = wire.SIZED if whole else _KINDS.get(dtype.field, wire.VARINT)
    wanted = number == dtype.field and kind in (wire.SIZED, unpacked)
    if number == CONTENT and size:
        raise CheckpointError("it has values both in a typed field and in tensor_content")
    if wanted and (whole or size <= STEP):
        yield stream.take(used + size)[used:]
        return
    stream.take(used)
    for done in range(0, size, STEP):
        part = stream.take(min(STEP, size - done))
        if wanted:
            yield part


def _strings(stream: Stream, dtype: DType) -> list[bytes]:
    """Take about a window of records, and return their values."""
    window, found = stream.peek(_WINDOW), list[bytes]()
    if dtype.name == "string" and (parsed := _whole_records(window)):
        message, size = parsed
        if not message.tensor_content:
            stream.take(size)
            return message.string_val[:]
    stop = stream.position + len(window)
    while stream.position < stop:
        found += _record(stream, dtype)
    return found


def _whole_records(window: bytes) -> tuple[TensorProto, int] | None:
    """Parse a window up to its last string, which may be cut short. Returns the size parsed too.

    Any byte may look like a string's tag, but protobuf accepts only a cut between two records.
    """
    size = len(window)
    for _ in range(_GUESSES):
        with contextlib.suppress(CheckpointError):
            return wire.parse(TensorProto, window[:size]), size
        if (size := window.rfind(_STRING_TAG, 0, size)) <= 0:
            break
    return None


def _records(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    """Decode a whole message, however its values are laid out."""
    pending = bytearray()
    while stream.left:
        if dtype.numpy.hasobject:
            yield np.fromiter(_strings(stream, dtype), object)
            continue
        for part in _record(stream, dtype):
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


def typed_field(source: Source, box: Box) -> tuple[int, Iterator[Any]]:
    """Encode a box as the typed field of a TensorProto. Returns its size, and its parts."""
    dtype = source.dtype
    if is_varint(dtype) or dtype.numpy.hasobject:
        size = sum(len(part) for part in _encoded(source.quietly(), box))
    else:
        size = volume(box) * dtype.numpy.itemsize
    head = wire.sized_header(dtype.field, size) if size and not dtype.numpy.hasobject else b""
    return len(head) + size, itertools.chain([head], _encoded(source, box))


def _encoded(source: Source, box: Box) -> Iterator[Any]:
    dtype = source.dtype
    if dtype.numpy.hasobject:
        for block in source.blocks(box):
            yield from (wire.sized_header(dtype.field, len(string)) + string for string in block)
    elif is_varint(dtype):
        word = f"{'i' if dtype.numpy.kind == 'i' else 'u'}{dtype.numpy.itemsize}"
        # Encoding takes up to a hundred bytes a value, so it works on short blocks.
        for block in source.blocks(box, dtype.numpy.itemsize << 17):
            yield wire.encode_varints(block.astype(np.int8) if dtype.bits else block.view(word))
    else:
        yield from (block.view(np.uint8) for block in source.blocks(box))
