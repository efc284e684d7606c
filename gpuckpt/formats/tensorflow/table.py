"""The sorted table that holds a V1 checkpoint or a V2 index.

    file    data block ... | metaindex block | index block | footer
    block   entry ... | u32 restart offset ... | u32 restart count | trailer
    trailer u8 type (0 raw, 1 Snappy) | u32 masked CRC32C of the stored block and the type
    entry   varint shared | varint unshared | varint value size | key suffix | value
    footer  metaindex handle | index handle | zeros up to 40 bytes | magic
    handle  varint offset | varint stored size, without the trailer

A key is the first `shared` bytes of the key before it, then its suffix. At a restart it shares
nothing, so each run of entries from one restart to the next can be read alone. The index block has
an entry for each data block: a key that is at least the block's last, and the block's handle.
"""

import bisect
import contextlib
import itertools
import operator
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from ...catalog import MAX_METADATA, PLAIN, Codec, Extent
from ...core.crc import crc32c, mask, unmask
from ...core.errors import CheckpointError
from ...storage.files import PAGE, Bytes, File, FileView
from .wire import read_varint, varint

MAGIC = bytes.fromhex("57fb808b247547db")
SEEK_BYTES = 8 << 10  # about what one seek walks in TensorFlow's tables
_FOOTER = 48
_TRAILER = struct.Struct("<BI")
_BLOCK = 1 << 18
_RESTART_INTERVAL = 16
_AHEAD = 64  # blocks
_EDGE_BYTES = 40  # of an int in a list
_SNAPPY_RATIO = 22  # its densest element makes 64 bytes from 3
_KEY_RATIO = 64  # restarts keep real keys under 16 times the bytes that store them


def is_table(file: File) -> bool:
    return file.size >= _FOOTER and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC


def _inflate(stored: bytes) -> bytes:
    import cramjam

    body = memoryview(stored)[:-1]
    declared = read_varint(stored)[0]
    if declared > min(_SNAPPY_RATIO * len(body), 1 << 31):
        raise CheckpointError(f"a Snappy block of {len(body):,} bytes claims to hold {declared:,}")
    try:
        return bytes(cramjam.snappy.decompress_raw(body))
    except cramjam.DecompressionError as error:
        raise CheckpointError(f"a Snappy block is damaged ({error})") from None


def _contents(extent: Extent) -> bytes:
    data = extent.read()
    return data if extent.codec.inflate else data[:-1]


def _unverified(extent: Extent) -> Bytes:
    """Return a raw block. It is read whole only if it has many entries, which must be small."""
    size = extent.size - 1
    view = FileView(extent.file, extent.offset, size)
    return view[0:size] if size <= 2 * _BLOCK and len(_run_edges(view)) > 2 else view


class _Entries(NamedTuple):
    """Keys, and the range of each one's value in the block."""

    keys: list[bytes]
    starts: list[int]
    stops: list[int]

    def values(self, block: bytes) -> Iterator[bytes]:
        return map(block.__getitem__, map(slice, self.starts, self.stops))


def _run_edges(block: Bytes) -> list[int]:
    """Return where each run of a block starts, and then where the last one ends."""
    size = len(block)
    count = int.from_bytes(block[max(size - 4, 0) : size], "little")
    if (end := size - 4 - 4 * count) < 0:
        raise CheckpointError("damaged table: a block is shorter than its restart array")
    _check_metadata_size(_EDGE_BYTES * count)
    return [0, *memoryview(block[end + 4 : size - 4]).cast("I"), end]


def _entries(block: Bytes, edges: list[int] | None = None) -> _Entries:
    """Walk a block, or the runs between some of its edges, without touching the values."""
    keys, starts, stops = found = _Entries([], [], [])
    size = len(block)
    budget = min(_KEY_RATIO * size, MAX_METADATA)
    for position, end in itertools.pairwise(edges or _run_edges(block)):
        if not position <= end <= size - 4:
            raise CheckpointError("damaged table: a block's restart array is not valid")
        key = b""
        while position < end:
            start = position + 3
            shared, unshared, length = block[position:start]
            if shared | unshared | length > 0x7F:
                head = block[position : position + 30]
                shared, used = read_varint(head)
                unshared, used = read_varint(head, used)
                length, used = read_varint(head, used)
                start = position + used
            value = start + unshared
            position = value + length
            budget -= shared + unshared
            if position > end or shared > len(key) or budget < 0:
                raise CheckpointError("damaged table: an entry does not fit its block")
            key = key[:shared] + block[start:value]
            keys.append(key)
            starts.append(value)
            stops.append(position)
    _check_order(keys)
    return found


def _check_order(keys: list[bytes]) -> None:
    if not all(map(operator.lt, keys, keys[1:])):
        raise CheckpointError("damaged table: its keys are out of order")


class Blocks:
    """All of a table's data blocks, verified and in memory. They are parsed only as far as asked.

    A walk of the whole checks every restart. So wherever it succeeds, it also has what `get` finds.
    """

    def __init__(self, last_keys: list[bytes], blocks: list[bytes]) -> None:
        self._last_keys, self.blocks = last_keys, blocks
        self.size = sum(map(len, blocks))
        # The bytes that seeks may still walk, before one walk of the whole would have cost less.
        self.credit = self.size + SEEK_BYTES
        for before, after in itertools.pairwise(blocks):
            last = _entries(before, _run_edges(before)[-2:]).keys[-1:]
            _check_order(last + _entries(after, _run_edges(after)[:2]).keys[:1])

    def get(self, key: bytes) -> bytes | None:
        """Seek a key. This trusts the table's order, so only `items` can show a key's absence."""
        number = bisect.bisect_left(self._last_keys, key)
        if number == len(self.blocks):
            return None
        block = self.blocks[number]
        edges = _run_edges(block)
        self.credit -= 4 * len(edges)

        def run(index: int) -> _Entries:
            start, end = edges[index : index + 2]
            self.credit -= end - start
            return _entries(block, [start, end])

        # The first run needs no look, as a key that is before all others can only be there.
        later = range(1, len(edges) - 1) if key else ()
        found = run(bisect.bisect(later, [key], key=lambda index: run(index).keys[:1]))
        return dict(zip(found.keys, found.values(block))).get(key)

    def items(self) -> tuple[list[bytes], list[bytes]]:
        """Return all keys, and their values."""
        keys: list[bytes] = []
        values: list[bytes] = []
        size, self.credit = self.size, 0
        for block in self.blocks:
            found = _entries(block)
            _check_order(keys[-1:] + found.keys[:1])
            _check_metadata_size(size := size + sum(map(len, found.keys)))
            keys += found.keys
            values += found.values(block)
        return keys, values


class Found(NamedTuple):
    """A key's block, as an extent and as bytes, and the range of its value there."""

    extent: Extent
    block: Bytes
    start: int
    stop: int


class Table:
    """Reads a table. Opening reads only the footer and the index block."""

    def __init__(self, file: File, promised: Callable[[bytes], int] = len) -> None:
        """`promised` gives the least size of a table from the value of its empty key."""
        if not is_table(file):
            raise _not_a_table(file, promised)
        self.file = file
        footer = file.read(file.size - _FOOTER, _FOOTER - len(MAGIC))
        after_metaindex = read_varint(footer, read_varint(footer)[1])[1]
        index = self._metadata(self._extent(*self._handle(footer[after_metaindex:])))
        entries = _entries(index)
        self._last_keys = entries.keys
        self._handles = list(map(self._handle, entries.values(index)))
        for (offset, size), (following, _) in itertools.pairwise(self._handles):
            if following < offset + size + _TRAILER.size:
                raise CheckpointError("damaged table: its blocks overlap")
        self._walked: dict[int, tuple[Extent, dict[bytes, tuple[int, int]]]] = {}
        self._latest: tuple[int, Bytes] = (-1, b"")
        self._expected = 0  # the disk has been told of the blocks before this one

    def read_all(self) -> Blocks:
        blocks, size = [], 0
        for handle in self._handles:
            blocks.append(self._metadata(self._extent(*handle)))
            _check_metadata_size(size := size + len(blocks[-1]))
        return Blocks(self._last_keys, blocks)

    def get(self, key: bytes) -> bytes | None:
        """Return a key's value, verified."""
        found = self.find(key)
        return found and self._metadata(found.extent)[found.start : found.stop]

    def find(self, key: bytes) -> Found | None:
        """Nothing is verified yet: the extent's checksum covers all that was read on the way."""
        number = bisect.bisect_left(self._last_keys, key)
        if number == len(self._handles):
            return None
        walked = self._walked.get(number)
        if not walked and number >= self._expected and len(self._walked) >= _AHEAD // 8:
            # Many blocks are wanted, and a cold disk should not seek their edges one by one.
            self._expected = number + _AHEAD
            ends = map(sum, self._handles[number : self._expected])
            self.file.expect((max(0, end - PAGE), 2 * PAGE) for end in ends)
        extent = walked[0] if walked else self._extent(*self._handles[number])
        latest, block = self._latest
        if latest != number:
            block = _contents(extent) if extent.codec.inflate else _unverified(extent)
            self._latest = number, block
        if not walked:
            keys, starts, stops = _entries(block)
            ranges = dict(zip(keys, zip(starts, stops)))
            walked = self._walked.setdefault(number, (extent, ranges))
        extent, ranges = walked
        return Found(extent, block, *ranges[key]) if key in ranges else None

    def _handle(self, data: bytes) -> tuple[int, int]:
        offset, used = read_varint(data)
        size = read_varint(data, used)[0]
        if offset + size + _TRAILER.size > self.file.size - _FOOTER:
            raise CheckpointError("damaged table: a block lies past the end of the file")
        return offset, size

    def _extent(self, offset: int, size: int) -> Extent:
        kind, stored = _TRAILER.unpack(self.file.read(offset + size, _TRAILER.size))
        if kind > 1:
            raise CheckpointError(f"damaged table: the block at byte {offset:,} has type {kind}")
        return Extent(
            self.file, offset, size + 1, unmask(stored), Codec(inflate=_inflate) if kind else PLAIN
        )

    def _metadata(self, extent: Extent) -> bytes:
        _check_metadata_size(extent.size)
        return _contents(extent)


def _not_a_table(file: File, promised: Callable[[bytes], int]) -> CheckpointError:
    head = file.read(0, min(file.size, 16))
    if file.size > _FOOTER and not any(head):
        return file.error("it starts with zeros, as an unfinished download does; fetch it again")
    if not b"\0\0".startswith(head[:2]):  # the empty key comes first, unless it is compressed
        return file.error("it is not a TensorFlow checkpoint, or is one that has lost its end")
    least = file.size + 1
    with contextlib.suppress(CheckpointError):
        size, start = read_varint(head, 2)
        least = max(least, start + size + _FOOTER)
        _check_metadata_size(size)
        least = max(least, promised(file.read(start, size)) + _FOOTER)
    return file.too_short(least)


def _check_metadata_size(size: int) -> None:
    if size > MAX_METADATA:
        raise CheckpointError(f"its metadata exceeds the limit of {MAX_METADATA:,} bytes")


def _shared(first: bytes, second: bytes) -> int:
    """Count the bytes that two keys start with alike."""
    size = min(len(first), len(second))
    differences = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return size - (differences.bit_length() + 7) // 8


class _BlockWriter:
    """Writes one block straight to the file, so that a value need not fit in memory."""

    def __init__(self, out: BinaryIO, restart_interval: int) -> None:
        self._out, self._interval = out, restart_interval
        self._offset = out.tell()
        self._restarts = [0]
        self._crc = self._count = self.size = 0
        self.key = b""

    def add(self, key: bytes, size: int, value: Iterable[Any]) -> None:
        shared = 0
        if self._count % self._interval:
            shared = _shared(self.key, key)
        elif self._count:
            self._restarts.append(self.size)
        self._write(varint(shared) + varint(len(key) - shared) + varint(size) + key[shared:])
        end = self.size + size
        for part in value:
            self._write(part)
        if self.size != end:
            raise RuntimeError("an array changed while it was being saved")
        self._count, self.key = self._count + 1, key

    def finish(self) -> bytes:
        """Write the block's end, and return its handle."""
        count = len(self._restarts)
        self._write(struct.pack(f"<{count + 1}I", *self._restarts, count))
        self._out.write(_TRAILER.pack(0, mask(crc32c(b"\0", self._crc))))
        return varint(self._offset) + varint(self.size)

    def _write(self, data: Any) -> None:
        self._crc = crc32c(data, self._crc)
        self.size += self._out.write(data)


def write_table(out: BinaryIO, items: Iterable[tuple[bytes, int, Iterable[Any]]]) -> None:
    """Write (key, value size, the value's parts) for ascending keys."""
    handles = []
    block = _BlockWriter(out, _RESTART_INTERVAL)
    for key, size, value in items:
        # A large value sits alone, so that reading its neighbours does not mean hashing it.
        if block.size >= _BLOCK or (block.size and size >= 2 * _BLOCK):
            handles.append((block.key, block.finish()))
            block = _BlockWriter(out, _RESTART_INTERVAL)
        block.add(key, size, value)
    handles.append((block.key, block.finish()))
    metaindex = _BlockWriter(out, 1).finish()
    index = _BlockWriter(out, 1)
    for key, handle in handles:
        index.add(key, len(handle), [handle])
    out.write((metaindex + index.finish()).ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC)
