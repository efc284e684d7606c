"""The seam to storage: a file has a size and fills buffers from a position."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..core.errors import CheckpointError
from . import signatures

MAX_BUFFERS = 1024  # for one read; this is IOV_MAX
PAGE = 1024  # what a FileView reads at least


class _Descriptor(io.FileIO):
    """Closes with its last reference, so that no read in flight can land on a reused number."""

    # In a finaliser written in Python, Ctrl-C would be swallowed and the file left open.
    __del__ = io.FileIO.close


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class File:
    """A file as it was when the checkpoint was opened. Any thread may read it.

    A file that is missing or unusable has size 0 and a `fault`, which is raised only when
    something needs its bytes.
    """

    request_bytes = 0  # if every read waits for a reply, the size that is worth asking for
    is_recognised = False  # whether its reader has found it to be of the right format

    def __init__(self, path: str, keep_open: bool = False) -> None:
        self.path = path
        self.size = 0
        self.fault: str | None = None
        self._keep_open = keep_open
        self._descriptor: io.FileIO | None = None
        try:
            status = os.stat(path)
        except FileNotFoundError:
            self.fault = "the file is missing; copy or download all of the checkpoint's files"
        except OSError as error:
            self.fault = f"cannot read it: {error.strerror}"
        else:
            self._identity = _identity(status)
            if stat.S_ISREG(status.st_mode):
                self.size = status.st_size
            else:
                self.fault = "it is not a regular file"

    @property
    def remote(self) -> bool:
        return self.request_bytes > 0

    def read_into(self, offset: int, buffers: Sequence[Any], size: int) -> None:
        """Fill contiguous `buffers`, `size` bytes in all, with the bytes at `offset`."""
        try:
            descriptor = self._descriptor or self._open()
            while (count := os.preadv(descriptor.fileno(), buffers, offset)) < size:
                if not count:
                    raise self.changed()
                offset, size, buffers = offset + count, size - count, _after(buffers, count)
        except OSError as error:
            raise CheckpointError(f"cannot read it: {error.strerror}", self.path) from None

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size or self.fault:
            raise self.too_short(offset + size)
        buffer = bytearray(size)
        self.read_into(offset, [buffer], size)
        return bytes(buffer)

    def hole_after(self, offset: int) -> tuple[int, int] | None:
        """Return the first range from `offset` on for which the file system stores nothing."""
        if offset >= self.size or self.remote:
            return None
        start = self.size
        try:
            descriptor = self._descriptor or self._open()
            start = os.lseek(descriptor.fileno(), offset, os.SEEK_HOLE)
            if start >= self.size:
                return None
            return start, os.lseek(descriptor.fileno(), start, os.SEEK_DATA)
        except OSError as error:
            # ENXIO says that no data follows. Some file systems know nothing of holes.
            return (start, self.size) if error.errno == errno.ENXIO and start < self.size else None

    def uncache(self, offset: int) -> None:
        """Ask the kernel to drop its clean pages of the file from `offset` on."""
        self._advise("POSIX_FADV_DONTNEED", [(offset, 0)])

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Have a cold disk fetch some small (offset, size) ranges at once, before they are read."""
        self._advise("POSIX_FADV_WILLNEED", ranges)

    def _advise(self, advice: str, ranges: Iterable[tuple[int, int]]) -> None:
        if self.remote or self.fault or not hasattr(os, advice):  # macOS takes no advice
            return
        with contextlib.suppress(OSError, OverflowError):
            descriptor = self._descriptor or self._open()
            for offset, size in ranges:
                os.posix_fadvise(descriptor.fileno(), offset, size, getattr(os, advice))

    def check_unchanged(self) -> None:
        """Raise if the bytes read so far may come from two versions of the file."""
        descriptor = self._descriptor
        try:
            status = os.stat(descriptor.fileno() if descriptor else self.path)
        except OSError:
            raise self.changed() from None
        if _identity(status) != self._identity:
            raise self.changed()

    @property
    def checker(self) -> object:
        """Files that have the same one can be checked together."""
        return None

    def check_reads(self, files: Sequence["File"]) -> None:
        """Do the same for what was read from several files with this one's `checker`."""
        for file in files:
            file.check_unchanged()

    def too_short(self, needed: int) -> CheckpointError:
        error = self.error(
            f"the file is truncated: expected at least {needed:,} bytes, found {self.size:,}; "
            "copy or download it again, with the rest of the same save"
        )
        error.needed_size = needed
        return error

    def error(self, symptom: str) -> CheckpointError:
        """Return an error that gives the real cause if the file shows it, else `symptom`."""
        return CheckpointError(self.fault or self._impostor() or symptom, self.path)

    def close(self) -> None:
        self._keep_open, self._descriptor = False, None

    def identify(self) -> signatures.Signature | None:
        """Say what kind of file this is, if its first and last bytes show that."""
        head = self.read(0, min(self.size, signatures.HEAD)) if self.size else b""
        tail = min(self.size, signatures.TAIL)
        return signatures.identify(self.path, head, lambda: self.read(self.size - tail, tail))

    def _impostor(self) -> str | None:
        # DCP's data files are runs of torch.save archives.
        found = None if self.is_recognised else self.identify()
        if not found or (found.is_zip and self.path.endswith(".distcp")):
            return None
        return f"this is not checkpoint data but {found.description}"

    def reopen(self) -> io.FileIO:
        """Return a new descriptor of the same version of a local file."""
        descriptor = _Descriptor(self.path)
        if _identity(os.fstat(descriptor.fileno())) != self._identity:
            raise self.changed()
        return descriptor

    def _open(self) -> io.FileIO:
        descriptor = self.reopen()
        if self._keep_open:
            self._descriptor = descriptor
        return descriptor

    def changed(self) -> CheckpointError:
        cause = "the file changed after the checkpoint was opened; open it again once it is written"
        return CheckpointError(cause, self.path)


class MemoryFile(File):
    """Bytes that are already in memory, so that they take the same way as a file's."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self.fault, self._data = path, len(data), None, data
        self._descriptor = None

    def read_into(self, offset: int, buffers: Sequence[Any], size: int) -> None:
        scatter(self._data, offset, buffers)

    def check_unchanged(self) -> None:
        pass

    def reopen(self) -> io.FileIO:
        raise io.UnsupportedOperation


def flat_views(buffers: Sequence[Any]) -> list[Any]:
    return [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def scatter(data: bytes, offset: int, buffers: Sequence[Any]) -> None:
    """Fill buffers in turn from bytes in memory."""
    for flat in flat_views(buffers):
        flat[:] = np.frombuffer(data, np.uint8, flat.size, offset)
        offset += flat.size


def _after(buffers: Sequence[Any], count: int) -> list[Any]:
    """Return what is left of `buffers` when their first `count` bytes are filled."""
    rest = []
    for flat in flat_views(buffers):
        if count < flat.size:
            rest.append(flat[count:])
        count = max(0, count - flat.size)
    return rest


class FileView:
    """A range of a file that slices like `bytes`, and reads only near what is looked at."""

    def __init__(self, file: File, offset: int, size: int, page: int = PAGE) -> None:
        self._file, self._offset, self._size, self._page = file, offset, size, page
        self._cached = (0, b"")

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop = part.start, part.stop if part.stop < self._size else self._size
        base, data = self._cached
        if start < stop and (start < base or stop > base + len(data)):
            size = min(max(stop - start, self._page), self._size - start)
            base, data = self._cached = start, self._file.read(self._offset + start, size)
        return data[start - base : stop - base] if start < stop else b""


Bytes: TypeAlias = bytes | FileView
