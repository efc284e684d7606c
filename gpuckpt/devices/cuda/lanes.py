"""Gets the moves of a chunk from a pinned slot to their places on a GPU."""

import contextlib
import threading
from collections.abc import Sequence

import cupy
import numpy as np

from ...core import memory
from ...core.dtypes import HostArray
from ...core.errors import DeviceError
from ..base import CastOverflowError, Device, Lane, Move, Session, Work
from . import copy_table
from .kernel import Kernel, Kernels
from .pinned import pin

_FEW = 8  # small copies of one chunk that are quicker made singly than by a launch
_MANY = 256  # small copies of a run that are worth a kernel, if it comes in time
_BYTE = np.dtype(np.uint8)

runtime = cupy.cuda.runtime


class _Channel:
    """A stream and what belongs to it. Making or destroying these needs the device current."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        # An event tells when a slot has been sent. These sleep while they wait, and do not spin.
        self.sent = [cupy.cuda.Event(block=True, disable_timing=True) for _ in range(2)]
        self.earlier = cupy.cuda.Event(disable_timing=True)
        self.notes: HostArray = np.empty(0, np.uint8)  # pinned: two tables and the overflow word


class Channels(list[_Channel]):
    """A device's idle channels."""

    def take(self) -> _Channel:
        try:
            return self.pop()
        except IndexError:
            return _Channel()


class CudaSession(Session):
    """Starts the compiler and takes staging memory, but only if the moves need the kernel."""

    def __init__(
        self, device: Device, index: int, kernels: Kernels, channels: Channels, work: Work
    ) -> None:
        self.index, self.limits, self.channels, self.work = index, device.limits, channels, work
        self.kernel: Kernel | None = None
        self.owner_streams: list[tuple[int, object]] = []
        self.note_stream()
        if not all(pattern.flat for pattern in work.patterns):
            self.kernel = kernels.building(copy_table.casts_of(work.patterns))
            try:
                self._take_staging()
            except MemoryError:
                raise device.shortage(work.lanes * (work.slot_bytes + self.limits.table)) from None
        elif _small_copies(work, self.limits.direct) > _MANY:
            # The kernel only saves calls here, so no load waits for it or fails for its sake.
            with contextlib.suppress(MemoryError, RuntimeError):
                self._take_staging()
                self.kernel = kernels.building(0)

    def note_stream(self) -> None:
        if stream := self.work.allocator.stream():
            # That number means another stream on each worker. The legacy one waits for them all.
            is_per_thread = stream[0] == runtime.streamPerThread
            self.owner_streams.append((runtime.streamLegacy, None) if is_per_thread else stream)

    def _take_staging(self) -> None:
        """Take room for a slot and a table for each lane, and for the plan's rows and scales."""
        work = self.work
        self.table_at = work.slot_bytes + -work.slot_bytes % self.limits.alignment
        sizes = [self.table_at + self.limits.table] * work.lanes
        if work.rows.size or work.scales.size:
            sizes.append(work.rows.nbytes + work.scales.nbytes)
        self._owners, addresses = work.allocator.empty([((size,), _BYTE) for size in sizes])
        self.staging = addresses.tolist()
        rows = self.staging[-1]
        first_scales = work.first_scales.tolist() if work.scales.size else ()
        self.constants = copy_table.Constants(rows, rows + work.rows.nbytes, first_scales)
        self.unsent = [(rows, work.rows), (self.constants.scales, work.scales)]
        self.sending = threading.Lock()

    def lane(self, number: int) -> Lane:
        return _CudaLane(self, number)


def _small_copies(work: Work, direct: int) -> int:
    """Count the moves that cannot be joined into copies that are worth a call each."""
    patterns = work.patterns.items()
    return sum(count for p, count in patterns if p.span < direct and p.slack is None)


class _CudaLane(Lane):
    def __init__(self, session: CudaSession, number: int) -> None:
        self._session, self._number = session, number
        runtime.setDevice(session.index)
        self._channel = session.channels.take()
        self._stream = self._channel.stream
        self._overflow: HostArray | None = None
        self._followed = 0
        self._notes = 0  # set once the lane is ready to launch

    def _activate(self) -> None:
        if self._session.work.devices > 1:  # else the device has been current since the start
            runtime.setDevice(self._session.index)

    def reclaim(self, turn: int) -> None:
        self._channel.sent[turn].synchronize()

    def follow(self) -> None:
        noted = self._session.owner_streams[self._followed :]
        self._followed += max(0, len(noted) - 1)  # the last one's allocation may be under way
        for theirs in dict(noted):
            self._activate()
            runtime.eventRecord(self._channel.earlier.ptr, theirs)
            self._stream.wait_event(self._channel.earlier)

    def deliver(self, moves: Sequence[Move], slot: int, turn: int) -> None:
        session = self._session
        self._activate()
        scattered = [move for move in moves if not move[0].flat]
        if len(scattered) == len(moves):
            self._scatter(scattered, slot, turn)
            return
        copies = _joined([move for move in moves if move[0].flat] if scattered else moves)
        direct = session.limits.direct
        small = [copy for copy in copies if copy.size < direct]
        if scattered or (len(small) > _FEW and session.kernel and session.kernel.is_ready()):
            scattered += [move for copy in small for move in copy.moves]
            copies = [copy for copy in copies if copy.size >= direct]
        for copy in copies:
            self._send(copy.target, copy.source, copy.size)
        if scattered:
            self._scatter(scattered, slot, turn)
        else:
            self._channel.sent[turn].record(self._stream)

    def _scatter(self, moves: list[Move], slot: int, turn: int) -> None:
        # One staging buffer is enough, because the stream runs each launch before the next copy.
        session, channel = self._session, self._channel
        assert session.kernel
        staging, room = session.staging[self._number], session.limits.table
        notes = self._notes or self._prepare_launches()
        start = min([move[1] for move in moves])
        stop = max([move[1] + move[0].span for move in moves])
        self._send(staging + start - slot, start, stop - start)
        pinned, overflow = notes + turn * room, notes + 2 * room
        for count, table in enumerate(
            copy_table.tables(moves, staging - slot, session.constants, room)
        ):
            if count:  # this table takes the place of the last
                channel.sent[turn].synchronize()
            memory.write(pinned, table.data)
            self._send(staging + session.table_at, pinned, len(table.data))
            channel.sent[turn].record(self._stream)
            session.kernel.launch(staging + session.table_at, table, overflow, self._stream)

    def _prepare_launches(self) -> int:
        """Return pinned room for two tables, and the word in which the kernel names an overflow."""
        session, channel = self._session, self._channel
        size = 2 * session.limits.table
        if channel.notes.size < size + 8:
            channel.notes = pin(size + 8)
        # Kernels can write to pinned memory, so no copy has to fetch the word.
        self._overflow = channel.notes[size : size + 8].view(np.int64)
        self._overflow[0] = -1
        with session.sending:  # the first lane to get here sends these for all
            for address, values in session.unsent:
                if values.size:
                    self._send(address, values.ctypes.data, values.nbytes)
                    self._drain()
            session.unsent = []
        self._notes = int(channel.notes.ctypes.data)
        return self._notes

    def _send(self, target: int, source: int, size: int) -> None:
        # What other ranks have sent may be on the GPU already, so CUDA is left to tell.
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def settle(self) -> None:
        self._drain()
        use = -1 if self._overflow is None else int(self._overflow[0])
        if use >= 0 and not self._session.work.allow_overflow:
            raise CastOverflowError(use)

    def close(self) -> None:
        """Wait even through Ctrl-C, since the memory is about to be reused."""
        interrupt = None
        while True:
            try:
                self._drain()
                break
            except KeyboardInterrupt as error:
                interrupt = error
        self._session.channels.append(self._channel)
        if interrupt:
            raise interrupt

    def _drain(self) -> None:
        try:
            self._stream.synchronize()
        except runtime.CUDARuntimeError as error:
            raise DeviceError(f"the GPU failed during the restore: {error}") from None


class _Copy:
    """Flat moves that one call can make."""

    __slots__ = ("block", "moves", "size", "source", "target")

    def __init__(self, source: int, target: int, block: int) -> None:
        self.source, self.target, self.block, self.size = source, target, block, 0
        self.moves: list[Move] = []


def _joined(moves: Sequence[Move]) -> list[_Copy]:
    """Join neighbours that lie alike in the slot and in one block, as a slab's tensors do."""
    copies: list[_Copy] = []
    copy, slack = _Copy(0, 0, -1), 0
    for move in moves:
        pattern, source, target, block, _ = move
        at = source - copy.source
        if block != copy.block or at != target - copy.target or not 0 <= at - copy.size <= slack:
            copy, at = _Copy(source, target, block), 0
            copies.append(copy)
        copy.size, slack = at + pattern.span, pattern.slack or 0
        copy.moves.append(move)
    return copies
