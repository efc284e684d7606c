"""Reads cold files past the page cache, which on a fast disk costs more than the reading does.

Such reads leave nothing cached, so they are kept for the case in which they win: a file's first
load, from a fast disk.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from ..core import pages
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from .files import File, flat_views

_SECTOR = 4096  # offsets and sizes must be multiples of the disk's own
_ADDRESS = 512  # and addresses of this
_IN_PLACE = 1 << 16  # a smaller buffer is quicker to copy into
_PROBES = 5
_ON_TRIAL = 0.05  # seconds, since the first reads of any disk are slow


def is_first_load(file: File) -> bool:
    """Say whether a file is neither cached nor was asked about lately, by any process.

    Asking for a page has the kernel fetch it. So the next load finds the probes cached, reads the
    usual way, and leaves the file warm; and ranks on one host go on sharing the page cache.
    """
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    absent = 0
    try:
        with file.reopen() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # for no read-ahead
            for number in range(_PROBES):
                offset = file.size * (2 * number + 1) // (2 * _PROBES)
                try:
                    os.preadv(opened.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
                except BlockingIOError:
                    absent += 1
        file.read(0, 1)  # the file then has a descriptor of its own, in case it is replaced
    except (OSError, CheckpointError):  # network and user-space file systems often cannot tell
        return False
    return 2 * absent > _PROBES


class Reader:
    """Makes the reads of one run, for all its threads."""

    def __init__(self, cold: Collection[File], fast: int) -> None:
        """`cold` files are read directly while the disk gives `fast` bytes a second."""
        self._cold, self._fast = cold, fast
        self._own, self._lock = threading.local(), threading.Lock()
        self._waiting = 0  # threads
        self._credit = _ON_TRIAL  # seconds by which the disk is ahead of that speed
        self._counted = 0.0  # up to this moment

    def read_into(self, file: File, offset: int, buffers: Sequence[memoryview], size: int) -> None:
        if file in self._cold:
            skipped = offset % _SECTOR
            room = self._room(skipped + size + -(skipped + size) % _SECTOR)
            landings, copies = _landings(room, skipped, flat_views(buffers))
            if self._read_directly(file, offset - skipped, landings) >= skipped + size:
                for target, source in copies:
                    target[:] = source
                return
            self._cold = ()  # the usual read either works or names the cause
        file.read_into(offset, buffers, size)

    def _read_directly(self, file: File, offset: int, landings: Sequence[Any]) -> int:
        count = 0
        self._keep_time(1, 0)
        with contextlib.suppress(OSError, CheckpointError), file.reopen() as opened:
            fcntl.fcntl(opened, fcntl.F_SETFL, os.O_DIRECT)
            count = os.preadv(opened.fileno(), landings, offset)
        self._keep_time(-1, count)
        return count

    def _keep_time(self, waiting: int, delivered: int) -> None:
        """Charge the disk only for the time in which a thread waits for it."""
        with self._lock:
            now = time.monotonic()
            self._credit += delivered / self._fast - (now - self._counted) * (self._waiting > 0)
            self._counted, self._waiting = now, self._waiting + waiting
            if self._credit < 0:
                self._cold = ()

    def _room(self, size: int) -> HostArray:
        """Return this thread's aligned memory. Tensors seldom begin on a sector's edge."""
        if len(getattr(self._own, "room", ())) < size:
            whole = size + -size % pages.HUGE_PAGE  # so that the disk gets few, long transfers
            self._own.room = pages.allocate(whole)[:whole]
        room: HostArray = self._own.room[:size]
        return room


def _landings(
    room: HostArray, start: int, buffers: Sequence[HostArray]
) -> tuple[list[HostArray], list[tuple[HostArray, HostArray]]]:
    """Return where the sectors that `room` could hold go, and the (target, source) copies after.

    `buffers` want the bytes from `start` on. One that is aligned as its bytes are in the file takes
    its whole sectors itself.
    """
    landings: list[HostArray] = []
    copies, taken = [], 0
    for buffer in buffers:
        stop = start + buffer.size
        if buffer.size >= _IN_PLACE and (buffer.ctypes.data - start) % _ADDRESS == 0:
            low, high = start + -start % _SECTOR, stop - stop % _SECTOR
            landings += room[taken:low], buffer[low - start : high - start]
            copies.append((buffer[: low - start], room[start:low]))
            copies.append((buffer[high - start :], room[high:stop]))
            taken = high
        else:
            copies.append((buffer, room[start:stop]))
        start = stop
    return [*landings, room[taken:]], copies
