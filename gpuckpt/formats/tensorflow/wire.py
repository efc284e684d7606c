"""Protobuf's wire format, where a payload is too large to go through the protobuf library.

A field is a varint tag (number << 3 | kind) and a value. A varint holds seven bits a byte,
lowest first, and has the top bit set on every byte but its last.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from ...core.dtypes import HostArray
from ...core.errors import CheckpointError
from ...storage.files import Bytes

_M = TypeVar("_M", bound=Message)

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
MAX_VARINT = 10
_WIDTHS = {FIXED64: 8, FIXED32: 4}


def parse(kind: type[_M], data: bytes) -> _M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise CheckpointError(f"damaged metadata: not a valid {kind.__name__}") from None


def read_varint(data: bytes, position: int = 0) -> tuple[int, int]:
    """Return the varint at `position`, and the position after it."""
    value = shift = 0
    for byte in data[position : position + MAX_VARINT]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position + shift // 7
    raise CheckpointError("damaged data: a varint is overlong or cut short")


@lru_cache(maxsize=4096)
def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_header(head: bytes) -> tuple[int, int, int, int]:
    """Return (number, kind, header size, value size) of the field that `head` starts with."""
    tag, used = (head[0], 1) if head and head[0] < 0x80 else read_varint(head)
    kind = tag & 7
    if kind == SIZED:
        size, used = read_varint(head, used)
    elif kind == VARINT:
        size = read_varint(head, used)[1] - used
    elif kind in _WIDTHS:
        size = _WIDTHS[kind]
    else:
        raise CheckpointError(f"damaged data: a field has the unknown wire type {kind}")
    return tag >> 3, kind, used, size


@lru_cache(maxsize=4096)
def sized_header(number: int, size: int) -> bytes:
    return varint(number << 3 | SIZED) + varint(size)


def fields(data: Bytes, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Walk a message without reading its values. Yields (number, kind, value start, value stop)."""
    while start < stop:
        number, kind, used, size = read_header(data[start : start + 2 * MAX_VARINT])
        start += used + size
        if start > stop:
            raise CheckpointError("damaged data: a field runs past the end of its message")
        yield number, kind, start - size, start


def submessage(data: Bytes, start: int, stop: int, number: int) -> tuple[int, int]:
    """Return the range of a field that occurs at most once. It is empty if the field is absent."""
    found = [(a, b) for n, kind, a, b in fields(data, start, stop) if (n, kind) == (number, SIZED)]
    if len(found) > 1:
        raise CheckpointError(f"damaged data: field {number} of a message is repeated")
    return found[0] if found else (stop, stop)


def decode_varints(data: bytes, width: int, most: int | None = None) -> tuple[HostArray, int]:
    """Decode the complete varints in `data`, up to `most`, keeping the low `width` bytes of each.

    Returns them as unsigned integers, with the number of bytes that they took.
    """
    stored, word = np.frombuffer(data, np.uint8), np.dtype(f"u{width}")
    if stored.size and stored[:most].max() < 0x80:
        return stored[:most].astype(word), stored[:most].size
    # An array of positions takes eight bytes a value, so only one is made.
    edges = np.flatnonzero(np.concatenate(([True], stored < 0x80)))
    starts = edges[:-1][:most]
    group = stored.take(starts)
    values = (group & 0x7F).astype(word)
    for index, shift in enumerate(range(7, 8 * width, 7), 1):
        unfinished = group >= 0x80
        if not unfinished.any():
            break
        group = stored[index:].take(starts, mode="clip") * unfinished
        values |= (group & 0x7F).astype(word) << shift
    count = len(starts)
    if not count or (group.max() >= 0x80 and np.diff(edges[: count + 1]).max() > MAX_VARINT):
        raise CheckpointError("damaged data: a varint is overlong or cut short")
    return values, edges.item(count)


class Field(NamedTuple):
    values: HostArray  # for a sized field, its sizes
    stops: HostArray


class Columns(NamedTuple):
    """Many messages, decoded side by side."""

    data: bytes  # all of them, joined
    starts: HostArray
    stops: HostArray
    # Whether each has no other fields, none twice or out of order, and no negative number. Only
    # then do its values mean anything.
    is_regular: HostArray
    fields: list[Field]


def columns(messages: Sequence[bytes], layout: Sequence[tuple[int, int]]) -> Columns:
    """Decode one (number, kind) of `layout` after another, in all messages at once."""
    joined = b"".join([*messages, b"\0"])
    data, sizes = np.frombuffer(joined, np.uint8), np.fromiter(map(len, messages), np.int64)
    stops = np.cumsum(sizes)
    at = starts = stops - sizes
    found = []
    for number, kind in layout:
        is_present = (data.take(at, mode="clip") == number << 3 | kind) & (at < stops)
        read = _fixed32_column if kind == FIXED32 else _varint_column
        values, at = read(data, at + is_present, is_present)
        if kind == SIZED:
            at = at + np.minimum(values, data.size)
        found.append(Field(values, at))
    return Columns(joined, starts, stops, at == stops, found)


def _fixed32_column(data: HostArray, at: HostArray, is_present: HostArray) -> Field:
    stored = data.take(at[:, None] + np.arange(4), mode="clip")
    values = stored.view("<u4").reshape(-1).astype(np.int64)
    return Field(values * is_present, at + 4 * is_present)


def _varint_column(data: HostArray, at: HostArray, is_present: HostArray) -> Field:
    values, unfinished = np.zeros_like(at), is_present
    for shift in range(0, 63, 7):
        if not unfinished.any():
            return Field(values, at)
        byte = data.take(at, mode="clip") * unfinished
        values |= (byte & 0x7F).astype(np.int64) << shift
        at, unfinished = at + unfinished, byte >= 0x80
    # A tenth byte makes the number negative, so the position is sent past every message's end.
    return Field(values, at + unfinished * data.size)


def encode_varints(values: HostArray) -> HostArray:
    """Encode flat integers as bytes. Negative ones take ten bytes each, as in protobuf."""
    rest = values.astype(np.uint64) if values.dtype.kind == "i" else values
    longest = len(varint(int(rest.max(initial=0))))
    groups = np.empty((rest.size, longest), np.uint8)
    used = np.ones(groups.shape, bool)
    for index in range(longest):
        low, rest = rest.astype(np.uint8) & 0x7F, rest >> 7
        more = rest != 0
        groups[:, index] = low | more.view(np.uint8) << 7
        if index + 1 < longest:
            used[:, index + 1] = more
    return groups.reshape(-1).take(np.flatnonzero(used))
