"""One thread's work: read, checksum, decode, and hand the bytes to each device's lane."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from ..catalog import Decoder, Stream, raw_items
from ..core import geometry, memory
from ..core.columns import Column
from ..core.dtypes import HostArray
from ..core.errors import CheckpointError
from ..devices import HOST, patterns
from ..devices.base import Lane, Move, Session
from ..devices.patterns import Part
from ..storage.direct import Reader
from .checksums import Checksums, blame
from .moves import Moves
from .plan import SLOT, Chunk, Decoding, Job, Plan


class Worker:
    """Its thread enters it for as long as it works. Leaving waits for all that it has started."""

    def __init__(
        self,
        plan: Plan,
        reader: Reader,
        addresses: Column,
        sessions: Sequence[Session],
        checksums: Checksums,
        number: int,
        stopping: Callable[[], object],
    ) -> None:
        self._plan, self._addresses, self._checksums = plan, addresses, checksums
        self._sessions, self._number, self._stopping = sessions, number, stopping
        self._reader, self._devices = reader, plan.draft.devices
        self._lanes: list[Lane] = []
        self._slots: list[HostArray] = []
        self._slot_addresses: list[int] = []
        self._turn = 0
        # Decoded values gather in the slot, so that many small ones travel together.
        self._gathered = 0
        self._pending: list[list[Move]] = [[] for _ in sessions]

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.callback(self._return_slots)
            for session in self._sessions:
                self._lanes.append(session.lane(self._number))
                stack.callback(self._lanes[-1].close)
            self._slot()  # pinning it overlaps with the caller's allocations
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def _return_slots(self) -> None:
        self._devices[0].return_slots(self._slots)
        self._slots = []

    def follow(self) -> None:
        for lane in self._lanes:
            lane.follow()

    def settle(self) -> None:
        """Wait until the targets have all that this worker has read."""
        self._flush()
        for lane in self._lanes:
            lane.settle()

    def faults_in(self, job: Job) -> Iterator[CheckpointError]:
        """Do a job, and yield the damage that it finds."""
        if isinstance(job, Chunk):
            return self._read(job)
        return self._decode(job)

    def _slot(self) -> int:
        """Return the address of this turn's slot, once it can be filled."""
        if not self._plan.slot_bytes:
            return 0
        if self._turn == len(self._slots):
            self._slots.append(self._devices[0].take_slot(self._plan.slot_bytes))
            self._slot_addresses.append(self._slots[-1].ctypes.data)
        else:
            for lane in self._lanes:
                lane.reclaim(self._turn)
        return self._slot_addresses[self._turn]

    def _flush(self) -> None:
        if not any(self._pending):
            return
        for lane, moves in zip(self._lanes, self._pending):
            if moves:
                lane.deliver(moves, self._slot_addresses[self._turn], self._turn)
        self._pending = [[] for _ in self._lanes]
        self._turn, self._gathered = (self._turn + 1) % self._devices[0].slots, 0

    def _read(self, chunk: Chunk) -> Iterator[CheckpointError]:
        self._flush()
        plan, slot = self._plan, self._slot()
        segments, rows = plan.segments, chunk.segments
        address = self._addresses.item
        places = zip(segments.block[rows].tolist(), segments.offset[rows].tolist())
        starts = [(slot if block == SLOT else address(block)) + offset for block, offset in places]
        buffers = memory.buffers(starts, segments.size[rows].tolist())
        file = plan.draft.selection.pieces.files[chunk.file]
        for read in chunk.reads:
            try:
                self._reader.read_into(file, read.position, buffers[read.segments], read.size)
            except CheckpointError as error:
                extent = segments.extent[rows][read.segments.start]
                yield error.at(tensor=plan.draft.names_in(extent)[0]).detached()
                return
        if plan.draft.verify:
            yield from self._checksums.faults_in(chunk, buffers)
        if chunk.moves.start < chunk.moves.stop:
            moves = addressed(plan, self._addresses, plan.moves, chunk.moves, slot)
            if len(self._lanes) == 1:
                self._pending = [moves]
            else:
                for device, move in zip(plan.moves.device[chunk.moves].tolist(), moves):
                    self._pending[device].append(move)
            self._flush()

    def _decode(self, job: Decoding) -> Iterator[CheckpointError]:
        plan, (number,) = self._plan, job.extents
        draft, extent = plan.draft, plan.draft.extent(number)
        try:
            stream = Stream(extent, draft.verify)
            for row, moves in job.pieces:
                piece = draft.selection.pieces.piece(row)
                if piece.offset < stream.position:  # it overlaps the one before
                    stream.finish()
                    stream = Stream(extent, draft.verify)
                stream.enter(piece.offset, piece.size)
                self._decode_piece(stream, row, piece.form.decoder or raw_items, moves)
                if self._stopping():
                    return
            stream.finish()
        except CheckpointError as error:
            yield blame(error.at(extent.file.path), plan.draft.names_in(number))

    def _decode_piece(self, stream: Stream, row: int, decoder: Decoder, rows: slice) -> None:
        plan, selection = self._plan, self._plan.draft.selection
        tensor, box = selection.slice_of(row)
        dtype, count = selection.catalog.kind_at(tensor).dtype, geometry.volume(box)
        listed = addressed(plan, self._addresses, plan.decoded, rows, 0)
        moves = list(zip(plan.decoded.device[rows].tolist(), listed))
        itemsize = dtype.numpy.itemsize
        step, done = plan.draft.limits.chunk // itemsize, 0
        for batch in decoder(stream, dtype, count):
            if self._stopping():
                return
            if done + len(batch) > count:
                raise CheckpointError(f"damaged data: it holds more than its {count:,} values")
            for start in range(0, len(batch), step):
                values = batch[start : start + step]
                self._put(values, done * itemsize, moves)
                done += len(values)
        if done < count:
            raise CheckpointError(f"damaged data: it holds {done:,} of its {count:,} values")

    def _put(self, values: HostArray, start: int, moves: Sequence[tuple[int, Move]]) -> None:
        """Make the moves out of a piece's decoded values, which begin at its byte `start`."""
        values = np.ascontiguousarray(values)
        in_slot = None
        for device, (pattern, source, target, block, use) in moves:
            parts = list(
                patterns.within(Part(source, target, pattern), start, start + values.nbytes)
            )
            if not parts:
                continue
            if self._devices[device] is HOST:
                shift = values.ctypes.data - start
            else:
                in_slot = in_slot or self._gather(values)
                shift = in_slot - start
            own = [(p.pattern, p.source + shift, p.target, block, use) for p in parts]
            if self._devices[device] is HOST:
                self._lanes[device].deliver(own, 0, 0)
            else:
                self._pending[device] += own

    def _gather(self, values: HostArray) -> int:
        """Copy values into the slot, and return their address there."""
        if self._gathered + values.nbytes > self._plan.slot_bytes:
            self._flush()
        at = self._gathered
        slot = self._slot_addresses[self._turn] if at else self._slot()
        self._slots[self._turn][at : at + values.nbytes] = values.view(np.uint8)
        self._gathered += values.nbytes + -values.nbytes % self._plan.draft.limits.alignment
        return slot + at


def addressed(plan: Plan, addresses: Column, moves: Moves, rows: slice, source: int) -> list[Move]:
    """Return some moves as a lane takes them, given the blocks' addresses and the source's."""
    patterns, address = plan.patterns, addresses.item
    columns = moves.pattern, moves.source, moves.block, moves.offset, moves.use
    return [
        (patterns[pattern], source + start, address(block) + offset, block, use)
        for pattern, start, block, offset, use in zip(*[each[rows].tolist() for each in columns])
    ]
