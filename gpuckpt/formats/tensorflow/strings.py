"""Strings and variants, the two types whose elements vary in size.

    strings  varint length ... | u32 masked CRC32C of the lengths | the bytes of every string
    variant  varint length | VariantTensorDataProto | u32 masked running CRC32C, for each element

A bundle's checksum covers a string's length as a u32 and a variant's as a u64, in place of the
stored varint. It also covers the inner checksums, so they need no check of their own. Strings in
`tensor_content` have the same layout without the checksum.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...catalog.stream import STEP, Stream
from ...core.crc import crc32c, mask
from ...core.dtypes import DType, HostArray
from ...core.errors import CheckpointError
from . import wire


def _batches(items: Iterable[bytes]) -> Iterator[HostArray]:
    """Gather elements into object arrays of a bounded size."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item) + 8
        if size >= STEP:
            yield np.fromiter(batch, object, len(batch))
            batch, size = [], 0
    yield np.fromiter(batch, object, len(batch))


def _hashed_lengths(lengths: HostArray, order: str) -> bytes:
    if lengths.max(initial=0) >> 32:
        return b"".join(np.array(n, f"{order}u{8 if n >> 32 else 4}").tobytes() for n in lengths)
    return lengths.astype(f"{order}u4").tobytes()


def joined_strings(
    stream: Stream, dtype: DType, count: int, bundle: bool = True, swap: bool = False
) -> Iterator[HostArray]:
    batches, total = [], 0
    while count:
        lengths, used = wire.decode_varints(stream.peek(STEP), 8, count)
        stream.take(used, _hashed_lengths(lengths, ">" if swap else "<") if bundle else None)
        total += int(lengths.sum(dtype=np.float64))  # integers could wrap around
        count -= len(lengths)
        batches.append(lengths.astype(np.min_scalar_type(lengths.max())))
    stream.take(4 if bundle else 0)
    if total != stream.left:
        raise CheckpointError(f"damaged data: {stream.left:,} bytes hold strings of {total:,}")
    for lengths in batches:
        edges = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
        first = 0
        while first < len(lengths):
            stop = max(first + 1, int(np.searchsorted(edges, edges[first] + STEP, "right")) - 1)
            data = io.BytesIO(stream.take(int(edges[stop] - edges[first])))
            yield np.fromiter(map(data.read, lengths[first:stop].tolist()), object, stop - first)
            first = stop


def variants(stream: Stream, dtype: DType, count: int) -> Iterator[HostArray]:
    def elements() -> Iterator[bytes]:
        while stream.left:
            size, used = wire.read_varint(stream.peek(wire.MAX_VARINT))
            stream.take(used, (size % (1 << 64)).to_bytes(8, "little"))
            yield stream.take(size)
            stream.take(4)

    return _batches(elements())


def write_strings(
    write: Callable[[Any], object], blocks: Iterable[HostArray], again: Iterable[HostArray]
) -> int:
    """Write strings as a bundle does, from two passes over them. Returns their checksum."""
    crc = 0
    for block in blocks:
        lengths = np.fromiter(map(len, block), np.uint64, len(block))
        write(wire.encode_varints(lengths))
        crc = crc32c(_hashed_lengths(lengths, "<"), crc)
    strings = (string for block in again for string in block)
    for data in itertools.chain(
        [mask(crc).to_bytes(4, "little")], map(b"".join, _batches(strings))
    ):
        write(data)
        crc = crc32c(data, crc)
    return crc
