"""Sequential, checksummed reading of one extent, for bytes that must be decoded on the host."""

from collections.abc import Iterator

import numpy as np

from ..core.dtypes import DType, HostArray
from ..core.errors import CheckpointError
from ..storage.files import FileView
from .extent import UNCHECKED, Extent

STEP = 1 << 18  # bytes decoded at a time; their temporaries then stay in the processor's cache
_REMOTE_STEP = 4 << 20


class Stream:
    """Hands a decoder the bytes of one piece after another, and hashes them on the way."""

    def __init__(self, extent: Extent, verify: bool) -> None:
        self._extent, self.verify = extent, verify
        self._data: bytes | FileView
        if extent.codec.inflate:
            self._data, self._hashing = extent.read(verify), False
        else:
            self._data = FileView(
                extent.file,
                extent.offset,
                extent.size,
                _REMOTE_STEP if extent.file.remote else STEP,
            )
            self._hashing = verify and extent.checksum != UNCHECKED
        self.position = self._crc = 0
        self.left = 0  # bytes of the current piece that are not yet taken

    def enter(self, offset: int, size: int) -> None:
        """Move forward to a piece."""
        self.left = offset - self.position
        while self._hashing and self.left:
            self.take(min(self.left, STEP))
        self.position, self.left = offset, size

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes of the piece, or as many as it has."""
        return self._data[self.position : self.position + min(size, self.left)]

    def take(self, size: int, hashed_as: bytes | None = None) -> bytes:
        """Consume `size` bytes. Some checksums cover a substitute for them, `hashed_as`."""
        if size > self.left:
            raise CheckpointError(f"damaged data: a value needs {size:,} of {self.left:,} bytes")
        data = self.peek(size)
        self.position += size
        self.left -= size
        if self._hashing:
            self._crc = self._extent.codec.crc.update(
                data if hashed_as is None else hashed_as, self._crc
            )
        return data

    def finish(self) -> None:
        """Hash the rest of the extent, and compare."""
        self.enter(len(self._data), 0)
        if self._hashing:
            self._extent.judge(self._crc)


def raw_items(stream: Stream, dtype: DType, count: int, swap: bool = False) -> Iterator[HostArray]:
    """Decode fixed-width items, which are big-endian if `swap` is set."""
    itemsize = dtype.numpy.itemsize
    while stream.left:
        data = stream.take(max(itemsize, min(stream.left - stream.left % itemsize, STEP)))
        word = itemsize // 2 if dtype.numpy.kind == "c" else itemsize
        words = np.frombuffer(data, f"u{word}")
        yield as_items(words.byteswap() if swap else words, dtype)


def as_items(words: HostArray, dtype: DType) -> HostArray:
    """View unsigned integers as `dtype`, clearing the spare bits that writers leave undefined."""
    return (words & (1 << dtype.bits) - 1 if dtype.bits else words).view(dtype.numpy)
